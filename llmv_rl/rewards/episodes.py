"""Rewards for episodes of frames: the judge scores a few frames, and every step gets a bonus."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import VerifierError, check_choice, check_count
from ..trajectory import Attempt, Trajectory, as_step
from ..usage import Usage
from ..verifier import Explanation, Scores, Verifier
from .shaping import interpolate, sample_steps

logger = logging.getLogger(__name__)

SHAPINGS = ("absorbing", "additive", "potential")
Array = NDArray[np.float64]


@dataclass(eq=False)
class Recording:
    """An episode so far: what the environment said of each step, and the frames that were kept of some."""

    task: str = ""
    # Whether each step was a success, or None where the environment did not say.
    verdicts: list[bool | None] = field(default_factory=list)
    # Whether it reached a final state, as opposed to running on or being cut off.
    terminated: bool = False
    env_return: float = 0.0
    frames: dict[int, Any] = field(default_factory=dict)
    # The steps that the judge is to score now. It sees each with all the frames before it.
    to_score: list[int] = field(default_factory=list)
    earlier_scores: dict[int, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.verdicts)

    @property
    def success(self) -> bool | None:
        """Whether any step was a success, or None if the environment gave no verdict."""
        if all(verdict is None for verdict in self.verdicts):
            return None
        return any(self.verdicts)

    @property
    def ended_in_success(self) -> bool:
        return self.terminated and bool(self.verdicts[-1])

    def paid_in_full(self) -> NDArray[np.bool_]:
        """The steps that absorbing shaping pays 1, whatever the judge says: successes, and the way to a final one."""
        if self.ended_in_success:
            return np.ones(len(self), dtype=bool)
        return np.array([bool(verdict) for verdict in self.verdicts])


@dataclass(frozen=True)
class EpisodeResult:
    """An episode's bonus, and what lies behind it."""

    # What each step earns, before the weight.
    step_bonus: Array
    # What an ending in success earns on top, before the weight, for the steps that it forgoes.
    success_bonus: float = 0.0
    weight: float = 1.0
    # The judge's score after each step that it was asked about, and the curve through those scores.
    scores: dict[int, float] = field(default_factory=dict)
    progress: Array | None = None
    usage: Usage = field(default_factory=Usage)
    explanation: Explanation | None = None
    error: str | None = None

    @property
    def unweighted(self) -> Array:
        rewards = self.step_bonus.copy()
        rewards[-1] += self.success_bonus
        return rewards

    @property
    def rewards(self) -> Array:
        return self.weight * self.unweighted

    def paid(self, step_weight: float, success_weight: float) -> Array:
        """The rewards, when only these shares of the two parts of the bonus are paid."""
        rewards = step_weight * self.step_bonus
        rewards[-1] += success_weight * self.success_bonus
        return self.weight * rewards


@dataclass(frozen=True)
class EpisodeRewards:
    """Turns the judge's estimates of progress into a bonus for each step of an episode.

    Args:
        weight: multiplies every bonus; the paper's lambda.
        frames: how many evenly spaced frames are scored. The steps between them are interpolated.
        shaping: "absorbing" pays the progress of a failure. It pays a success 1 a step, and one that ends its episode
            as if that went on for ever, so no delay and no failure can earn more. "additive" is the paper's form, and
            pays the progress itself. "potential" pays `gamma * progress[t] - progress[t - 1]`.
        gamma: the agent's discount.
        successful_only: a failed episode gets no bonus, and is not scored.
        on_error: "raise", or "skip" to leave an episode that cannot be scored without the judge's bonus.
    """

    verifier: Verifier
    weight: float = 1.0
    frames: int = 10
    shaping: str = "absorbing"
    gamma: float = 0.99
    successful_only: bool = False
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if not isinstance(self.verifier, Verifier):
            raise ValueError(f"verifier must be a Verifier, not {self.verifier!r}")
        if self.shaping == "difference":
            raise ValueError('shaping="difference" starts from an empty text; for frames, use "absorbing"')
        check_choice("shaping", self.shaping, SHAPINGS)
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_count("frames", self.frames, minimum=2)
        if not math.isfinite(self.weight):
            raise ValueError(f"weight must be finite, not {self.weight!r}")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma!r}")
        if self.shaping == "absorbing" and self.gamma == 1:
            raise ValueError("absorbing shaping pays a success for ever, so it needs a discount: give gamma < 1")
        if self.shaping == "absorbing" and self.successful_only:
            raise ValueError('absorbing shaping learns from failures; successful_only goes with shaping="additive"')

    @classmethod
    def with_defaults(
        cls, verifier: Verifier, *, shaping: str | None, successful_only: bool | None, **settings: Any
    ) -> "EpisodeRewards":
        """Fills in what is None. The paper's form can be named by either of its halves, and is absorbing otherwise."""
        if shaping is None:
            shaping = "additive" if successful_only else "absorbing"
        if successful_only is None:
            successful_only = shaping == "additive"
        return cls(verifier, shaping=shaping, successful_only=successful_only, **settings)

    @property
    def largest_return(self) -> float:
        """About the most that the bonus can add to a discounted return."""
        steps = 1.0 if self.shaping == "potential" else 1 / (1 - min(self.gamma, 0.9999))
        return abs(self.weight) * steps

    def steps_to_score(self, recording: Recording, sampled: Sequence[int]) -> list[int]:
        """Those of the `sampled` steps on whose scores the bonus depends."""
        if self.successful_only and recording.success is False:
            return []
        if self.shaping != "absorbing":
            return list(sampled)
        full = recording.paid_in_full()
        return [step for step in sampled if not full[step]]

    def evaluate(self, trajectories: Sequence[Trajectory]) -> list[EpisodeResult]:
        """Scores whole trajectories in one batch. A score that cannot be read raises, whatever `on_error` says."""
        return self._score([self._recording_of(trajectory) for trajectory in trajectories], trajectories)

    def score(self, recordings: Sequence[Recording]) -> list[EpisodeResult]:
        """Scores the recordings' `to_score` steps in one batch, and follows `on_error`."""
        try:
            return self._score(recordings, [Trajectory(recording.task, ()) for recording in recordings])
        except VerifierError as error:
            if self.on_error == "raise":
                raise
            if len(recordings) == 1:
                logger.warning("the verifier failed, so an episode gets no bonus from it: %s", error)
                step_bonus, success_bonus = self._bonus(recordings[0], None)
                return [EpisodeResult(step_bonus, success_bonus, self.weight, error=str(error))]
        # One episode's failure must not cost the others their bonus.
        return [self.score([recording])[0] for recording in recordings]

    def _recording_of(self, trajectory: Trajectory) -> Recording:
        success = None if trajectory.success is None else bool(trajectory.success)
        terminated = bool(success if trajectory.terminated is None else trajectory.terminated)
        recording = Recording(verdicts=[success] * len(trajectory.steps), terminated=terminated)
        recording.to_score = self.steps_to_score(recording, sample_steps(len(recording), self.frames).tolist())
        for index, step in enumerate(trajectory.steps):
            # Frames between the samples are left out, but text is not: a later step makes no sense without it.
            if index in recording.to_score or isinstance(step, str):
                recording.frames[index] = step
        return recording

    def _score(self, recordings: Sequence[Recording], sources: Sequence[Trajectory]) -> list[EpisodeResult]:
        questions = [_prefixes(recording, source) for recording, source in zip(recordings, sources, strict=True)]
        asked = [prefixes for prefixes in questions if prefixes]
        answers = iter(self.verifier.score_groups(asked, "progress") if asked else ())
        return [self._result(recording, next(answers) if recording.to_score else None) for recording in recordings]

    def _result(self, recording: Recording, answer: Scores | None) -> EpisodeResult:
        scores = dict(recording.earlier_scores)
        if answer is not None:
            scores.update(zip(recording.to_score, answer.values.tolist(), strict=True))
        progress = self._progress(recording, scores) if scores else None
        step_bonus, success_bonus = self._bonus(recording, progress)
        if answer is None:
            return EpisodeResult(step_bonus, success_bonus, self.weight, scores, progress)
        explanation = answer.explanations[-1]
        return EpisodeResult(step_bonus, success_bonus, self.weight, scores, progress, answer.usage, explanation)

    def _progress(self, recording: Recording, scores: dict[int, float]) -> Array:
        known = dict(scores)
        if self.shaping == "absorbing":
            known.update({step: 1.0 for step, verdict in enumerate(recording.verdicts) if verdict})
        steps = sorted(known)
        return interpolate(len(recording), steps, [known[step] for step in steps])

    def _bonus(self, recording: Recording, progress: Array | None) -> tuple[Array, float]:
        """What each step earns, and what the ending earns on top."""
        if progress is None:
            progress = np.zeros(len(recording))
        if self.shaping == "additive":
            return progress, 0.0
        if self.shaping == "potential":
            return potential_rewards(progress, self.gamma, recording.terminated), 0.0
        forgone_steps = self.gamma / (1 - self.gamma) if recording.ended_in_success else 0.0
        return np.where(recording.paid_in_full(), 1.0, progress), forgone_steps


def potential_rewards(progress: ArrayLike, gamma: float, terminated: bool) -> Array:
    """`gamma * progress[t] - progress[t - 1]`, from zero progress before the first step.

    A terminal state has no future, so its potential is zero. A state at which the episode was merely cut off
    keeps its potential, because the learner bootstraps from it.
    """
    after = np.array(progress, dtype=float)
    before = np.concatenate([[0.0], after[:-1]])
    if terminated:
        after[-1] = 0.0
    return gamma * after - before


def _prefixes(recording: Recording, source: Trajectory) -> list[Attempt]:
    """What the judge is shown for each step that it scores. `source` gives the task, criteria and evidence."""
    if not recording.to_score:
        return []
    shown = {step: as_step(recording.frames[step]) for step in sorted(recording.frames)}
    return [Attempt.of(source, [shown[step] for step in shown if step <= end]) for end in recording.to_score]
