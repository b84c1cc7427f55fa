"""`RewardModel`: groups of trajectories in, scores and one reward a step out, for any trainer."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..errors import VerifierError, VerifierWarning, check_choice, check_count
from ..trajectory import Attempt, SplitText, Trajectory
from ..usage import Usage
from ..verifier import Explanation, Scores, TournamentRules, Verifier
from .episodes import SHAPINGS, EpisodeRewards, potential_rewards
from .monitor import mean_or_none, summarize
from .scores import Array, Group, GroupScores
from .shaping import interpolate, sample_steps

logger = logging.getLogger(__name__)

MODES = ("outcome", "tournament", "process")
# Among the steps that are scored, this stands for the empty attempt.
START = -1


class RewardModel:
    """Turns a verifier's scores into an array of rewards for each trajectory, one a step.

    Args:
        mode: "outcome" pays each trajectory's own score on its last step, and "tournament" its preference within
            its group. "process" pays every step from the progress so far.
        weight: multiplies every reward; the paper's lambda.
        on_error: "raise", or "skip" to give a group that cannot be scored zeros throughout.
        schedule, pivots, budget, aggregation, seed: the tournament's rules, as in `Verifier.rank`.
        frames: how many evenly spaced steps the process mode scores; the others are interpolated.
        shaping: "absorbing" is the default for frames: it pays the progress of a failure, and a success as if it had
            been complete for ever. "difference" is the default for text, whose author chooses how many steps there
            are: it pays the change in progress, from the score of an empty attempt on. "additive" is the paper's form,
            and pays the progress itself. "potential" pays `gamma * progress[t] - progress[t - 1]`.
        gamma: the agent's discount, which "potential" and "absorbing" need.
        successful_only: the process mode gives zeros, at no cost, to a trajectory whose `success` is false.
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
        if mode == "process" and verifier.view not in (None, "whole"):
            raise ValueError(f"the process mode credits every step, and view={verifier.view!r} hides some; use 'whole'")
        if not math.isfinite(weight):
            raise ValueError(f"weight must be finite, not {weight!r}")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma!r}")
        rules = TournamentRules.of(schedule, pivots, aggregation, budget, seed)
        if (mode, rules.schedule, rules.aggregation) == ("tournament", "pivot", "wins") and verifier.repeats % 2:
            warnings.warn(
                'with aggregation="wins" the pivots sit in slot B and take all of the slot bias, so the best '
                'candidates can get the lowest rewards; use an even number of repeats, or "least_squares"',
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
        self.rules = rules
        self.frames = frames
        self.shaping = shaping
        self.gamma = gamma
        self.successful_only = successful_only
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

    def __call__(self, groups: Sequence[Group]) -> list[list[Array]]:
        _check_groups(groups)
        if self.mode == "tournament" and groups and all(len(group) == 1 for group in groups):
            raise ValueError('a tournament has nothing to compare in groups of one; use mode="outcome"')
        return [scores.rewards for scores in self.evaluate(groups)]

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        """Score each group. Beside its `rewards`, a result has the scores, their cost and any failure."""
        _check_groups(groups)
        try:
            return [replace(scores, weight=self.weight) for scores in self._score(groups)]
        except VerifierError as error:
            if self.on_error == "raise":
                raise
            if len(groups) == 1:
                logger.warning("the verifier failed, so a group of %d gets no reward: %s", len(groups[0]), error)
                return [GroupScores.unscored(groups[0], str(error))]
        # One group's failure must not cost the others their rewards.
        return [self.evaluate([group])[0] for group in groups]

    @staticmethod
    def metrics(results: Sequence[GroupScores]) -> dict[str, float]:
        """What to log about `results`. A mean over nothing is left out."""
        return summarize(results)

    def _score(self, groups: Sequence[Group]) -> list[GroupScores]:
        if self.mode == "outcome":
            return score_outcomes(self.verifier, groups)
        if self.mode == "tournament":
            return score_tournaments(self.verifier, groups, self.rules)
        is_text = {trajectory.is_text for group in groups for trajectory in group}
        if len(is_text) > 1:
            raise ValueError("the process mode pays text and frames differently, so give them in separate calls")
        return self._score_episodes(groups) if False in is_text else self._score_text_steps(groups)

    def _score_episodes(self, groups: Sequence[Group]) -> list[GroupScores]:
        results = iter(self.episodes.evaluate([trajectory for group in groups for trajectory in group]))
        scored = []
        for group in groups:
            episodes = [next(results) for _ in group]
            scored.append(
                GroupScores(
                    scores=_last_scores([episode.progress for episode in episodes]),
                    step_scores=[episode.unweighted for episode in episodes],
                    progress=[episode.progress for episode in episodes],
                    explanations=[episode.explanation for episode in episodes],
                    level=mean_or_none([score for episode in episodes for score in episode.scores.values()]),
                    usage=sum((episode.usage for episode in episodes), Usage()),
                )
            )
        return scored

    def _score_text_steps(self, groups: Sequence[Group]) -> list[GroupScores]:
        if self.shaping == "absorbing":
            raise ValueError('shaping="absorbing" is for frames; for text, use "difference"')
        prefixes = [
            [_prefix(trajectory, step) for trajectory in group for step in self._steps_to_score(trajectory)]
            for group in groups
        ]
        scored = self.verifier.score_groups(prefixes, "progress")
        return [self._shape_text(group, scores) for group, scores in zip(groups, scored, strict=True)]

    @property
    def pays_differences(self) -> bool:
        """Whether a text's step earns the change in progress that it brought."""
        return self.shaping in (None, "difference")

    def _steps_to_score(self, trajectory: Trajectory) -> list[int]:
        successful_only = self.shaping == "additive" if self.successful_only is None else self.successful_only
        if successful_only and trajectory.success is not None and not trajectory.success:
            return []
        length = len(trajectory.steps)
        steps = sample_steps(length, length if isinstance(trajectory, SplitText) else self.frames).tolist()
        return [START, *steps] if self.pays_differences else steps

    def _shape_text(self, group: Group, scored: Scores) -> GroupScores:
        curves: list[Array | None] = []
        explanations: list[Explanation | None] = []
        step_scores, paid_for = [], []
        end = 0
        for trajectory in group:
            steps = self._steps_to_score(trajectory)
            if not steps:
                curves.append(None)
                explanations.append(None)
                step_scores.append(np.zeros(len(trajectory.steps)))
                continue
            end += len(steps)
            values, explanation = scored.values[end - len(steps) : end].copy(), scored.explanations[end - 1]
            if self.verifier.is_blank(Attempt.of(trajectory), "progress"):
                values[np.array(steps) != START] = 0.0
                explanation = replace(explanation, score=0.0, unjudged="blank")
            progress = interpolate(len(trajectory.steps), steps, values)
            curves.append(progress)
            explanations.append(explanation)
            step_scores.append(self._step_scores(trajectory, progress, start=values[0]))
            # Differences add up to the last score, so that is the level that a policy can raise.
            paid_for += values[-1:].tolist() if self.pays_differences else values.tolist()
        level = mean_or_none(paid_for)
        return GroupScores(
            _last_scores(curves), step_scores, curves, explanations, level, usage=scored.usage, source=scored
        )

    def _step_scores(self, trajectory: Trajectory, progress: Array, start: float) -> Array:
        if self.pays_differences:
            return np.diff(progress, prepend=start)
        if self.shaping == "additive":
            return progress
        terminated = trajectory.success if trajectory.terminated is None else trajectory.terminated
        return potential_rewards(progress, self.gamma, bool(terminated))


def score_outcomes(verifier: Verifier, groups: Sequence[Group]) -> list[GroupScores]:
    """Score each trajectory by itself."""
    results = verifier.score_groups([[Attempt.of(trajectory) for trajectory in group] for group in groups])
    return [
        GroupScores(
            scores=result.values,
            step_scores=on_last_steps(group, result.values),
            progress=[None] * len(group),
            explanations=list(result.explanations),
            level=float(result.values.mean()),
            usage=result.usage,
            source=result,
        )
        for group, result in zip(groups, results, strict=True)
    ]


def score_tournaments(verifier: Verifier, groups: Sequence[Group], rules: TournamentRules) -> list[GroupScores]:
    """Score each trajectory by how it fares against the rest of its group."""
    results = verifier.rank_groups([[Attempt.of(trajectory) for trajectory in group] for group in groups], rules)
    return [
        GroupScores(
            scores=result.ranking.scores,
            step_scores=on_last_steps(group, result.ranking.scores),
            progress=[None] * len(group),
            explanations=result.explanations,
            level=result.level,
            slot_bias=result.slot_bias,
            usage=result.usage,
            source=result,
        )
        for group, result in zip(groups, results, strict=True)
    ]


def on_last_steps(group: Group, scores: Array) -> list[Array]:
    return [np.append(np.zeros(len(each.steps) - 1), score) for each, score in zip(group, scores, strict=True)]


def _check_groups(groups: Sequence[Group]) -> None:
    for group in groups:
        if not isinstance(group, Sequence) or not group or not all(isinstance(each, Trajectory) for each in group):
            raise ValueError("RewardModel takes a list of groups, each a non-empty list of Trajectory")
        if any(len(trajectory.steps) == 0 for trajectory in group):
            raise ValueError("a trajectory needs at least one step to be paid on")


def _prefix(trajectory: Trajectory, step: int) -> Attempt:
    """What the verifier is shown of a text after `step`."""
    if step == START:
        return Attempt.of(trajectory, [""])
    if isinstance(trajectory, SplitText):
        return Attempt.of(trajectory, trajectory.prefixes[step])
    return Attempt.of(trajectory, trajectory.steps[: step + 1])


def _last_scores(curves: Sequence[Array | None]) -> Array:
    return np.array([np.nan if curve is None else curve[-1] for curve in curves])
