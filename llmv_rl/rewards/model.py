"""`RewardModel`: groups of trajectories in, one reward a step out, for any trainer."""

import logging
import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import VerifierError, VerifierWarning, check_choice, check_count
from ..trajectory import Attempt, Step, Trajectory
from ..usage import Usage
from ..verifier import Scores, TournamentRules, Verifier
from .episodes import SHAPINGS, EpisodeResult, EpisodeRewards, potential_rewards
from .metrics import mean_or_none, summarize
from .protocol import Group, GroupResult
from .shaping import interpolate, sample_steps
from .steps import SplitText

logger = logging.getLogger(__name__)

MODES = ("outcome", "tournament", "process")


class RewardModel:
    """Turns a verifier's scores into an array of rewards for each trajectory, one a step.

    Args:
        mode: "outcome" pays each trajectory's own score on its last step, and "tournament" its preference within
            its group. "process" pays every step from the progress so far.
        weight: multiplies every reward; the paper's lambda.
        on_error: "raise", or "skip" to give a group that cannot be scored zeros throughout.
        schedule, pivots, budget, aggregation, seed: the tournament's rules, as in `Verifier.rank`.
        frames: how many evenly spaced steps the process kind scores; the others are interpolated.
        shaping: "absorbing" is the default for frames: it pays the progress of a failure, and a success as if it had
            been complete for ever. "difference" is the default for text, whose author chooses how many steps there
            are: it pays the change in progress, from the score of an empty attempt on. "additive" is the paper's form,
            and pays the progress itself. "potential" pays `gamma * progress[t] - progress[t - 1]`.
        gamma: the agent's discount, which "potential" and "absorbing" need.
        successful_only: the process kind gives zeros, at no cost, to a trajectory whose `success` is false.
            The default is true for additive shaping, as in the paper, and false for the others.

    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.4 * prompt.text.count("=")), criteria="answer")
    >>> [[rewards]] = RewardModel(verifier, mode="process")([[Trajectory("17 + 25?", ["7 + 5 = 12", "Hmm.", "= 42"])]])
    >>> rewards.round(2).tolist()
    [0.4, 0.0, 0.4]
    """

    def __init__(
        self,
        verifier: Verifier,
        mode: str = "outcome",
        *,
        weight: float = 1.0,
        on_error: str = "raise",
        schedule: str | None = None,
        pivots: int | None = None,
        budget: float | None = None,
        aggregation: str | None = None,
        seed: int = 0,
        frames: int = 10,
        shaping: str | None = None,
        gamma: float = 0.99,
        successful_only: bool | None = None,
    ) -> None:
        if not isinstance(verifier, Verifier):
            raise ValueError(f"verifier must be a Verifier, not {verifier!r}")
        check_choice("mode", mode, MODES)
        check_choice("on_error", on_error, ("raise", "skip"))
        check_choice("shaping", shaping, (*SHAPINGS, "difference", None))
        check_count("frames", frames, minimum=2)
        if mode == "process" and verifier.view in ("reply", "answer"):
            raise ValueError(f"the process mode credits every step, and view={verifier.view!r} hides some; use 'whole'")
        if not math.isfinite(weight):
            raise ValueError(f"weight must be finite, not {weight!r}")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma!r}")
        self.rules = TournamentRules.of(schedule, pivots, aggregation, budget, seed)
        if (mode, self.rules.schedule, aggregation) == ("tournament", "pivot", "wins") and verifier.repeats % 2:
            warnings.warn(
                'with aggregation="wins" the pivots sit in slot B and take all of the slot bias, so the best '
                'candidates can get the lowest rewards; use an even number of repeats or "least_squares"',
                VerifierWarning,
                stacklevel=2,
            )
        if successful_only and shaping == "potential":
            warnings.warn(
                "shaping only successes gives a state two potentials, and charges the step that succeeds",
                VerifierWarning,
                stacklevel=2,
            )
        self.verifier = verifier
        self.mode = mode
        self.weight = weight
        self.on_error = on_error
        self.frames = frames
        self.shaping = shaping
        self.text_shaping = shaping or "difference"
        self.gamma = gamma
        self.successful_only = successful_only
        self._successful_text_only = self.text_shaping == "additive" if successful_only is None else successful_only
        if shaping == "absorbing":
            _ = self.episodes  # Only frames can be meant, so their settings are checked now.

    @cached_property
    def episodes(self) -> EpisodeRewards:
        """What pays for frames in the process mode."""
        return EpisodeRewards.with_defaults(
            self.verifier,
            weight=self.weight,
            frames=self.frames,
            shaping=self.shaping,
            gamma=self.gamma,
            successful_only=self.successful_only,
            on_error=self.on_error,
        )

    @property
    def reads_thinking(self) -> bool:
        """Whether text should come with its think tags."""
        return self.verifier.view is not None

    def __call__(self, groups: Sequence[Group]) -> list[list[NDArray[np.float64]]]:
        results = self.evaluate(groups)
        if self.mode == "tournament" and (alone := sum(len(group) == 1 for group in groups)):
            message = f"{alone} trajectories are alone in their group, with nothing to compare, and get a constant"
            warnings.warn(message, VerifierWarning, stacklevel=2)
        return [result.rewards for result in results]

    def evaluate(self, groups: Sequence[Group]) -> list[GroupResult]:
        """The rewards of `__call__` with their scores, cost and failures."""
        for group in groups:
            if not isinstance(group, Sequence) or not group or not all(isinstance(t, Trajectory) for t in group):
                raise ValueError("RewardModel takes a list of groups, each a non-empty list of Trajectory")
            if any(len(trajectory.steps) == 0 for trajectory in group):
                raise ValueError("a trajectory needs at least one step to be paid on")
        evaluate = {"outcome": self._outcomes, "tournament": self._tournaments, "process": self._processes}[self.mode]
        try:
            return evaluate(groups)
        except VerifierError as error:
            if self.on_error == "raise":
                raise
            if len(groups) == 1:
                logger.warning("the verifier failed, so a group of %d gets no reward: %s", len(groups[0]), error)
                return [GroupResult.unscored(groups[0], str(error))]
        # One group's failure must not cost the others their rewards.
        return [self.evaluate([group])[0] for group in groups]

    @staticmethod
    def metrics(results: Sequence[GroupResult]) -> dict[str, float]:
        """What to log about `results`. A mean over nothing is left out."""
        return summarize(results)

    def _outcomes(self, groups: Sequence[Group]) -> list[GroupResult]:
        scored = self.verifier.score_groups([list(map(Attempt.of, group)) for group in groups])
        return [
            self._paid_at_the_end(
                group, each.values, level=float(each.values.mean()), usage=each.usage, explanations=each.explanations
            )
            for group, each in zip(groups, scored, strict=True)
        ]

    def _tournaments(self, groups: Sequence[Group]) -> list[GroupResult]:
        held = self.verifier.rank_groups([list(map(Attempt.of, group)) for group in groups], self.rules)
        return [
            self._paid_at_the_end(
                group,
                t.ranking.scores,
                level=t.level,
                slot_bias=t.slot_bias,
                usage=t.usage,
                explanations=t.explanations,
            )
            for group, t in zip(groups, held, strict=True)
        ]

    def _paid_at_the_end(self, group: Group, scores: NDArray[np.float64], **details: Any) -> GroupResult:
        rewards = [np.zeros(len(trajectory.steps)) for trajectory in group]
        for reward, score in zip(rewards, scores, strict=True):
            reward[-1] = self.weight * score
        return GroupResult(rewards, scores, [None] * len(group), weight=self.weight, **details)

    def _processes(self, groups: Sequence[Group]) -> list[GroupResult]:
        if not all(_is_text(trajectory) for group in groups for trajectory in group):
            return self._episodes(groups)
        if self.shaping == "absorbing":
            raise ValueError('shaping="absorbing" is for frames; for text, use "difference"')
        prefixes = [
            [prefix for each in group for prefix in _prefixes(each, self._sampled(each), self.reads_thinking)]
            for group in groups
        ]
        scored = self.verifier.score_groups(prefixes, "progress")
        return [self._shaped(group, each) for group, each in zip(groups, scored, strict=True)]

    def _episodes(self, groups: Sequence[Group]) -> list[GroupResult]:
        trajectories = [trajectory for group in groups for trajectory in group]
        if any(_is_text(trajectory) for trajectory in trajectories):
            raise ValueError("the process mode pays text and frames differently, so give them in separate calls")
        results = iter(self.episodes.evaluate(trajectories))
        return [_group_of_episodes([next(results) for _ in group], self.weight) for group in groups]

    def _sampled(self, trajectory: Trajectory) -> list[int]:
        """The steps after which progress is scored; -1 is the start."""
        if self._successful_text_only and _failed(trajectory.success):
            return []
        return [-1] * (self.text_shaping == "difference") + sample_steps(len(trajectory.steps), self.frames).tolist()

    def _shaped(self, group: Group, scored: Scores) -> GroupResult:
        samples = [self._sampled(trajectory) for trajectory in group]
        ends = np.cumsum([len(sampled) for sampled in samples])
        shares = np.split(scored.values, ends[:-1])
        curves = [
            interpolate(len(trajectory.steps), sampled, share) if sampled else None
            for trajectory, sampled, share in zip(group, samples, shares, strict=True)
        ]
        starts = [float(share[0]) if -1 in sampled else None for sampled, share in zip(samples, shares, strict=True)]
        unweighted = [self._step_rewards(*each) for each in zip(group, curves, starts, strict=True)]
        last = np.array([np.nan if curve is None else curve[-1] for curve in curves])
        # Differences add up to the last score, so that is the level that a policy can raise.
        paid_for = [share if start is None else share[-1:] for share, start in zip(shares, starts, strict=True)]
        level = mean_or_none(np.concatenate(paid_for).tolist())
        rewards = [self.weight * each for each in unweighted]
        why = [scored.explanations[end - 1] if sampled else None for end, sampled in zip(ends, samples, strict=True)]
        details: dict[str, Any] = {"starts": starts, "unweighted": unweighted, "explanations": why}
        return GroupResult(rewards, last, curves, level, usage=scored.usage, weight=self.weight, **details)

    def _step_rewards(
        self, trajectory: Trajectory, progress: NDArray[np.float64] | None, start: float | None
    ) -> NDArray[np.float64]:
        if progress is None:
            return np.zeros(len(trajectory.steps))
        if start is not None:
            return np.diff(progress, prepend=start)
        if self.text_shaping == "additive":
            return progress
        return potential_rewards(progress, self.gamma, _terminated(trajectory))


def _group_of_episodes(episodes: Sequence[EpisodeResult], weight: float) -> GroupResult:
    return GroupResult(
        rewards=[episode.rewards for episode in episodes],
        scores=np.array([np.nan if episode.progress is None else episode.progress[-1] for episode in episodes]),
        progress=[episode.progress for episode in episodes],
        level=mean_or_none([score for episode in episodes for score in episode.scores.values()]),
        usage=sum((episode.usage for episode in episodes), Usage()),
        starts=[None] * len(episodes),
        weight=weight,
        unweighted=[episode.unweighted for episode in episodes],
        explanations=[episode.explanation for episode in episodes],
    )


def _failed(success: bool | None) -> bool:
    return success is not None and not success


def _terminated(trajectory: Trajectory) -> bool:
    return bool(trajectory.success if trajectory.terminated is None else trajectory.terminated)


def _is_text(trajectory: Trajectory) -> bool:
    return all(isinstance(step, str) for step in trajectory.steps)


def _prefixes(trajectory: Trajectory, sampled: Sequence[int], keep_thinking: bool) -> list[Attempt]:
    """What the verifier is shown of the trajectory after each sampled step."""
    prefixes: list[tuple[Step, ...]] = []
    if isinstance(trajectory, SplitText):
        prefixes = [trajectory.shown(index + 1, keep_thinking) for index in sampled]
    elif sampled:
        prefixes = [tuple(trajectory.steps[: index + 1]) or ("",) for index in sampled]
    return [Attempt.of(trajectory, prefix) for prefix in prefixes]
