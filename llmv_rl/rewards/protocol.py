"""What a trainer's adapter asks of a reward model, ours or any other, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..trajectory import Trajectory
from ..usage import Usage
from ..verifier import Explanation
from .shaping import reduce_progress, standardize, step_advantages

Group = Sequence[Trajectory]
Array = NDArray[np.float64]


@dataclass(frozen=True)
class GroupResult:
    """A group's rewards, and what lies behind them.

    `scores` has one number a trajectory before any weight: its score, preference or last progress, or NaN if it
    was not scored. `level` is the mean raw score, which unlike a preference can be compared across groups.
    `error` says why the group could not be scored. Where steps are paid their difference, `starts` has the
    progress before the first. Where steps are paid at all, `rewards` is `weight` times `unweighted`.
    `explanations` has what lies behind each trajectory's last score, without the prompts.
    """

    rewards: list[Array]
    scores: Array
    progress: list[Array | None]
    level: float | None = None
    slot_bias: float | None = None
    usage: Usage = field(default_factory=Usage)
    error: str | None = None
    starts: list[float | None] = field(default_factory=list)
    weight: float = 1.0
    unweighted: list[Array] = field(default_factory=list)
    explanations: list[Explanation | None] = field(default_factory=list)

    @classmethod
    def unscored(cls, group: Group, error: str | None = None) -> "GroupResult":
        zeros = [np.zeros(len(trajectory.steps)) for trajectory in group]
        return cls(zeros, np.full(len(group), np.nan), [None] * len(group), error=error)

    @property
    def scored(self) -> bool:
        return not np.isnan(self.scores).all()

    def reduced(self, group: Group, reduce: str) -> Array:
        """One score for each trajectory, before any weight."""
        rows = zip(group, self.scores, self.progress, strict=True)
        return np.array(
            [score if curve is None else reduce_progress(curve, t.steps, reduce) for t, score, curve in rows]
        )

    def totals(self, group: Group, reduce: str, standardized: bool) -> Array:
        """One reward for each trajectory."""
        if not self.scored:
            return np.zeros(len(group))
        scores = self.reduced(group, reduce)
        return self.weight * (standardize(scores) if standardized else scores)

    def advantages(self, sizes: Sequence[Sequence[int]], standardized: bool) -> list[Array]:
        """One advantage for each step, given how many tokens each has."""
        return [self.weight * each for each in step_advantages(self._changes(sizes), sizes, standardized)]

    def step_leads(self, sizes: Sequence[Sequence[int]]) -> list[Array]:
        """Each step's lead over its own trajectory, before any weight. It sums to zero over the tokens."""
        return [
            step_advantages([each], [size], False)[0] for each, size in zip(self._changes(sizes), sizes, strict=True)
        ]

    def _changes(self, sizes: Sequence[Sequence[int]]) -> list[Array]:
        if not self.scored:
            return [np.zeros(len(size)) for size in sizes]
        return list(self.scores[:, None]) if self.progress[0] is None else self.unweighted or self.rewards


@runtime_checkable
class RewardSource(Protocol):
    """What `VerifierReward` needs. `RewardModel` is one, and a client of a remote one can be another."""

    mode: str

    def evaluate(self, groups: Sequence[Group]) -> list[GroupResult]: ...

    def metrics(self, results: Sequence[GroupResult]) -> dict[str, float]: ...
