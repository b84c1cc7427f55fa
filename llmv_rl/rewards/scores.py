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
    source: Scores | TournamentResult | None = field(default=None, repr=False, compare=False)

    @classmethod
    def unscored(cls, group: Group, error: str | None = None) -> "GroupScores":
        zeros = [np.zeros(len(trajectory.steps)) for trajectory in group]
        return cls(np.full(len(group), np.nan), zeros, [None] * len(group), [None] * len(group), error=error)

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
