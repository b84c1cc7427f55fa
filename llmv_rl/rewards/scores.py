"""A group's scores, and whatever gives them: `RewardModel` here, or the client of a remote one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..trajectory import Trajectory
from ..usage import Usage
from ..verifier import Explanation, Scores, TournamentResult

Group = Sequence[Trajectory]
Array = NDArray[np.float64]


@dataclass(frozen=True)
class RefereeScores:
    """What the referee made of a group: NaN if it failed, and then `error` says why.

    `scores` is the lower of its score on the criteria and `overall`, its score with no criteria.
    """

    scores: Array
    overall: Array
    usage: Usage = field(default_factory=Usage)
    error: str | None = None


@dataclass(frozen=True)
class GroupScores:
    """What the judge made of a group, before any weight. Each list has one member for each trajectory.

    Attributes:
        scores: the trajectory's score, preference or last progress, or NaN if it was not scored.
        step_scores: what each step earns. Outside the process mode, the last step earns the whole score.
        progress: in the process mode, the score after each step.
        explanations: what lies behind the last score.
        level: the mean raw score, which unlike a preference can be compared across groups.
        slot_bias: in a tournament, how much more a candidate scores in slot A than in slot B.
        error: why the group could not be scored.
        weight: what the scores are to be multiplied by.
        referee: what a guard's referee made of the group, if it was asked.
        source: the verifier's own result, which the audit reads. It stays in the process that scored the group.
    """

    scores: Array
    step_scores: list[Array]
    progress: list[Array | None]
    explanations: list[Explanation | None]
    level: float | None = None
    slot_bias: float | None = None
    usage: Usage = field(default_factory=Usage)
    error: str | None = None
    weight: float = 1.0
    referee: RefereeScores | None = None
    source: Scores | TournamentResult | None = field(default=None, repr=False, compare=False)

    @classmethod
    def unscored(cls, group: Group, error: str | None = None) -> "GroupScores":
        zeros = [np.zeros(len(trajectory.steps)) for trajectory in group]
        return cls(np.full(len(group), np.nan), zeros, [None] * len(group), [None] * len(group), error=error)

    @classmethod
    def join(cls, parts: Sequence["GroupScores"]) -> "GroupScores":
        """One group's scores, from those of its consecutive parts. If a part failed, the whole has no scores."""
        step_scores = [steps for part in parts for steps in part.step_scores]
        usage = sum((part.usage for part in parts), Usage())
        if error := next((part.error for part in parts if part.error), None):
            zeros, count = [np.zeros(len(steps)) for steps in step_scores], len(step_scores)
            return cls(np.full(count, np.nan), zeros, [None] * count, [None] * count, usage=usage, error=error)
        levels = [part.level for part in parts for _ in part.scores if part.level is not None]
        return cls(
            scores=np.concatenate([part.scores for part in parts]),
            step_scores=step_scores,
            progress=[curve for part in parts for curve in part.progress],
            explanations=[explanation for part in parts for explanation in part.explanations],
            level=float(np.mean(levels)) if levels else None,
            usage=usage,
            weight=parts[0].weight,
        )

    @property
    def scored(self) -> bool:
        return not np.isnan(self.scores).all()

    @property
    def rewards(self) -> list[Array]:
        """Each step's score, with the weight."""
        return [self.weight * steps for steps in self.step_scores]


@runtime_checkable
class RewardSource(Protocol):
    """All that `VerifierReward` needs of whatever scores its groups."""

    mode: str

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]: ...

    def metrics(self, results: Sequence[GroupScores]) -> dict[str, float]: ...
