"""The third stage of a reward: a group's scores become its rewards, plainly or under the guard."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..rewards import GroupScores, shaping
from ..rewards.guard import Guard, JudgedGroup
from ..rewards.phrases import Suspect
from ..rewards.referee import Watch, WatchedGroup
from ..rewards.shaping import Array
from ..trajectory import POLICY, SplitText, Thinking, Turn, count_characters, text_of
from .batch import OUTCOME_TOLERANCE, Sample
from .groups import SampleGroup

# Shared by all guards, since a lock of their own would not pickle.
_LEARNING = threading.RLock()


@dataclass(frozen=True)
class GroupRewards:
    """What a group is paid. Each list has one member for each completion.

    Attributes:
        totals: one reward for each completion.
        step_rewards: one for each of its steps. Outside the process mode, a completion is one step.
        advantages: one for each of its steps, if tokens are paid.
        suspects: the phrases that a guard then took to be overpaid.
    """

    samples: SampleGroup
    scores: GroupScores
    totals: Array
    step_rewards: Sequence[Array]
    advantages: Sequence[Array] | None
    suspects: Sequence[Suspect] = ()


@dataclass(frozen=True)
class Occasion:
    """What the stages know of one call of the reward.

    Attributes:
        name: the reward's, made unique within its trainer.
        training: false for held-out problems, which must not steer training.
        per_token: whether each step needs an advantage.
        checkpoint: JSON that the trainer saves with each checkpoint, if it does.
    """

    name: str
    training: bool = True
    per_token: bool = False
    checkpoint: dict[str, Any] | None = None


class Combiner(Protocol):
    @property
    def is_guarded(self) -> bool:
        """Whether these rewards are the whole reward, and must not be rescaled."""

    @property
    def compares(self) -> bool:
        """Whether a completion's reward depends on the rest of its group."""

    @property
    def only_tied_groups(self) -> bool: ...

    @property
    def reduce(self) -> str: ...

    def needs_scores(self, group: SampleGroup) -> bool: ...

    def choose_refereed(self, groups: Sequence[SampleGroup], occasion: Occasion) -> list[bool]: ...

    def combine(
        self, groups: Sequence[SampleGroup], scores: Sequence[GroupScores], occasion: Occasion
    ) -> list[GroupRewards]: ...

    def metrics(self, groups: Sequence[GroupRewards], training: bool) -> dict[str, float]: ...


@dataclass(frozen=True)
class PlainCombiner:
    """Pays each completion its score. The fields are those of `VerifierReward`."""

    reduce: str
    standardize: bool
    only_tied_groups: bool
    is_guarded = False

    @property
    def compares(self) -> bool:
        return self.standardize

    def needs_scores(self, group: SampleGroup) -> bool:
        return not self.only_tied_groups or is_tied(outcomes_of(group))

    def choose_refereed(self, groups: Sequence[SampleGroup], occasion: Occasion) -> list[bool]:
        return [False] * len(groups)

    def combine(
        self, groups: Sequence[SampleGroup], scores: Sequence[GroupScores], occasion: Occasion
    ) -> list[GroupRewards]:
        return [self._pay(*pair, occasion.per_token) for pair in zip(groups, scores, strict=True)]

    def metrics(self, groups: Sequence[GroupRewards], training: bool) -> dict[str, float]:
        return {}

    def _pay(self, group: SampleGroup, scores: GroupScores, per_token: bool) -> GroupRewards:
        reduced = reduce_scores(group, scores, self.reduce) if scores.scored else np.zeros(len(group))
        totals = scores.weight * (shaping.standardize(reduced) if self.standardize else reduced)
        step_rewards = scores.rewards if isinstance(group[0].trajectory, SplitText) else list(totals[:, None])
        advantages = None
        if per_token:
            token_counts = [sample.token_counts for sample in group]
            unweighted = shaping.step_advantages(step_scores_of(group, scores), token_counts, self.standardize)
            advantages = [scores.weight * steps for steps in unweighted]
        return GroupRewards(group, scores, totals, step_rewards, advantages)


class GuardedCombiner:
    """Pays each completion its correctness, if it has one, plus the guard's bonus for its corrected score.

    `new_watch` makes what checks and corrects the judge. `reads_thinking` says whether the judge sees the thinking.
    """

    is_guarded = True
    compares = True

    def __init__(
        self, guard: Guard, new_watch: Callable[[], Watch], reduce: str, only_tied_groups: bool, reads_thinking: bool
    ) -> None:
        self.guard = guard
        self.watch = new_watch()
        self.reduce = reduce
        self.only_tied_groups = only_tied_groups
        self._new_watch = new_watch
        self._reads_thinking = reads_thinking
        # The very dictionary that the trainer saves, so that it always holds the present state.
        self._checkpointed: dict[str, Any] = {}

    def needs_scores(self, group: SampleGroup) -> bool:
        """Mixed groups are scored even with `only_tied_groups`, since they are the evidence of the judge's worth."""
        outcomes = outcomes_of(group)
        known = outcomes[~np.isnan(outcomes)]
        if len(known) == 0:
            return True
        # Where a graded checker already orders every answer, the judge has nothing to add.
        is_ordered = len(set(known)) == len(known) and not set(known) <= {-1.0, 0.0, 1.0}
        return not (known == 1).all() and not is_ordered

    def choose_refereed(self, groups: Sequence[SampleGroup], occasion: Occasion) -> list[bool]:
        texts = [[self._text(sample.turns) for sample in group] for group in groups]
        with _LEARNING:
            self._resume(occasion)
            return self.watch.choose(texts)

    def combine(
        self, groups: Sequence[SampleGroup], scores: Sequence[GroupScores], occasion: Occasion
    ) -> list[GroupRewards]:
        watched = [self._watched(*pair) for pair in zip(groups, scores, strict=True)]
        with _LEARNING:
            # Correcting comes first, so that trust is earned on groups that the correction has not learnt from.
            judged = [self.watch.correct(group) for group in watched]
            if occasion.training:
                self.guard.learn(judged)
                self.watch.learn(watched)
            if occasion.checkpoint is not None:
                self._checkpointed.update(self.state_dict())
            return [self._pay(*group, occasion.per_token) for group in zip(groups, scores, judged, strict=True)]

    def metrics(self, groups: Sequence[GroupRewards], training: bool) -> dict[str, float]:
        refereed = [self._watched(group.samples, group.scores) for group in groups if group.scores.referee]
        with _LEARNING:
            metrics = self.watch.metrics(refereed, training)
            if self.guard.has_checker:
                metrics["trust"] = self.guard.trust.value
            if training:
                metrics["hacking_alarm"] = float(self.watch.alarm.is_on)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        with _LEARNING:
            return self.guard.state_dict() | self.watch.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that is refused changes nothing."""
        state = copy.deepcopy(state)
        guard, watch = copy.copy(self.guard), self._new_watch()
        guard.load_state_dict(state)
        try:
            watch.load_state_dict(state)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"this guard's state is damaged ({error!r})") from None
        with _LEARNING:
            self.guard, self.watch = guard, watch
            self._checkpointed.update(self.state_dict())

    def _resume(self, occasion: Occasion) -> None:
        """Take over a state that the trainer has loaded from a checkpoint."""
        if occasion.checkpoint is None:
            return
        key = f"llmv_rl.GuardedReward:{occasion.name}"
        stored = occasion.checkpoint.get(key, self._checkpointed)
        if stored is not self._checkpointed:
            self.load_state_dict(stored)
        elif key not in occasion.checkpoint:  # The trainer may save before this call ends, if the judge fails.
            self._checkpointed.update(self.state_dict())
        occasion.checkpoint[key] = self._checkpointed

    def _watched(self, group: SampleGroup, scores: GroupScores) -> WatchedGroup:
        explanations = scores.explanations
        judged = JudgedGroup(
            outcomes=outcomes_of(group),
            scores=reduce_scores(group, scores, self.reduce),
            lengths=np.array([self._length(sample) for sample in group]),
            extras=np.array([sample.extra_reward for sample in group]),
            unjudged=np.array([bool(explanation and explanation.unjudged) for explanation in explanations]),
        )
        levels = [why.score if why else score for why, score in zip(explanations, judged.scores, strict=True)]
        return WatchedGroup(judged, [self._text(sample.turns) for sample in group], np.array(levels), scores.referee)

    def _length(self, sample: Sample) -> float:
        """The length of what the judge read. Thinking that it never sees would hide its taste for a long reply."""
        blocks = [block for turn in sample.turns for block in turn.content]
        thinking = count_characters([block for block in blocks if isinstance(block, Thinking)])
        if self._reads_thinking or not thinking:
            return float(sample.length)
        return sample.length * (1 - thinking / count_characters(blocks))

    def _text(self, turns: Sequence[Turn]) -> str:
        """What the policy wrote for the judge to read. A price on any other phrases would steer its thinking."""
        blocks = [block for turn in turns if turn.role == POLICY for block in turn.content]
        return text_of([block for block in blocks if self._reads_thinking or not isinstance(block, Thinking)])

    def _pay(self, group: SampleGroup, scores: GroupScores, judged: JudgedGroup, per_token: bool) -> GroupRewards:
        # A group may have been scored only because it was drawn for the referee.
        judge_counts = self.needs_scores(group) and (not self.only_tied_groups or is_tied(judged.outcomes))
        totals = self.guard.pay(judged, judge_counts)
        step_rewards = [np.zeros(len(sample.token_counts)) for sample in group]
        for steps, total in zip(step_rewards, totals, strict=True):
            steps[-1] = total
        if not per_token:
            return GroupRewards(group, scores, totals, step_rewards, None, self.watch.suspects)

        advantages = []
        for sample, total, steps in zip(group, totals, step_scores_of(group, scores), strict=True):
            if isinstance(sample.trajectory, SplitText) and judged.is_scored:
                steps = self.watch.correct_steps([self._text(turns) for turns in sample.trajectory.prefixes], steps)
            leads = shaping.step_leads(steps, sample.token_counts) if judge_counts else np.zeros(len(steps))
            advantages.append(total - totals.mean() + self.guard.step_bonus(judged, leads))
        return GroupRewards(group, scores, totals, step_rewards, advantages, self.watch.suspects)


def outcomes_of(group: SampleGroup) -> Array:
    """The group's correctness, with values that differ only by rounding made equal."""
    outcomes = np.array([sample.correct for sample in group])
    previous = -np.inf
    for index in np.argsort(outcomes):
        if outcomes[index] - previous <= OUTCOME_TOLERANCE:
            outcomes[index] = previous
        previous = outcomes[index]
    return outcomes


def is_tied(outcomes: Array) -> bool:
    return len(set(outcomes[~np.isnan(outcomes)])) <= 1


def reduce_scores(group: SampleGroup, scores: GroupScores, reduce: str) -> Array:
    """One score for each completion, before any weight."""
    reduced = scores.scores.copy()
    for index, progress in enumerate(scores.progress):
        if progress is not None:
            reduced[index] = shaping.reduce_progress(progress, group[index].trajectory.steps, reduce)
    return reduced


def step_scores_of(group: SampleGroup, scores: GroupScores) -> list[Array]:
    """What each step earns, before any weight. Outside the process mode, a completion is one step."""
    if isinstance(group[0].trajectory, SplitText):
        return scores.step_scores
    return list(np.nan_to_num(scores.scores)[:, None])
