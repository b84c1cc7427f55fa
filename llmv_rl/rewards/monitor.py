"""Watching a run: what is logged about its scores, and the signs that its policy is gaming the judge."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from ..errors import RewardHackingWarning
from ..usage import Usage, merge
from .scores import Array, GroupScores

TIE = 1e-9
WINDOWS = (5, 10, 20, 50)
SMALLEST_RISE = 0.02
# In standard errors. The first is strict because every step tests again.
RISE_ERRORS = 4.0
FALL_ERRORS = 2.0
QUIET_UPDATES = 50

_COUNTS = {*Usage().metrics(), "failures", "episodes"} - {"mass"}


def summarize(results: Sequence[GroupScores]) -> dict[str, float]:
    """The metrics of a batch's scores and their cost."""
    scored = [result.scores[~np.isnan(result.scores)] for result in results if result.scored]
    values = {
        "mean": mean_or_none([result.level for result in results]),
        "group_std": mean_or_none([scores.std() for scores in scored]),
        "slot_bias": mean_or_none([result.slot_bias for result in results]),
        "failures": sum(result.error is not None for result in results),
        **sum((result.usage for result in results), Usage()).metrics(),
    }
    return {f"verifier/{name}": float(value) for name, value in values.items() if value is not None}


def merge_logged(name: str, values: Sequence[float], add_counts: bool) -> float:
    """Make one value of several batches'. Stable-Baselines3 logs counts as totals, and TRL as means a batch."""
    kind = name.rpartition("/")[2]
    return merge(kind, values, sum if add_counts and kind in _COUNTS else fmean)


def mean_or_none(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None


def pair_wins(scores: ArrayLike, outcomes: ArrayLike) -> Array:
    """For each pair of a group whose outcomes differ: 1 if the better one scores higher, 0.5 for a tie, and else 0."""
    scores, outcomes = np.asarray(scores, dtype=float), np.asarray(outcomes, dtype=float)
    margins = np.subtract.outer(scores, scores)[np.greater.outer(outcomes, outcomes)]
    return np.where(np.abs(margins) > TIE, margins > 0, 0.5)


def pairwise_accuracy(scores: Sequence[Array], outcomes: Sequence[Array]) -> float | None:
    """How often a better answer scores above a worse one of its group, over several groups."""
    wins = [win for group in zip(scores, outcomes, strict=True) for win in pair_wins(*group)]
    return mean_or_none(wins)


def correlation_within_groups(first: Sequence[Array], second: Sequence[Array]) -> float | None:
    """Pearson's r after centring each group, since only differences within a group become gradients."""
    if not first:
        return None
    x = np.concatenate([group - group.mean() for group in first])
    y = np.concatenate([group - group.mean() for group in second])
    spread = np.linalg.norm(x) * np.linalg.norm(y)
    return float(x @ y / spread) if spread > 1e-9 else None


@dataclass(frozen=True)
class Change:
    """A series over two stretches of a run, of equal length."""

    before: Array
    after: Array

    def __str__(self) -> str:
        return f"from {self.before.mean():.2f} to {self.after.mean():.2f}"

    def __sub__(self, other: "Change") -> "Change":
        return Change(self.before - other.before, self.after - other.after)

    @property
    def size(self) -> float:
        return float(self.after.mean() - self.before.mean())

    @property
    def standard_error(self) -> float:
        return float(np.sqrt((self.before.var(ddof=1) + self.after.var(ddof=1)) / len(self.after)))

    def rose(self, standard_errors: float = RISE_ERRORS) -> bool:
        return self.size > max(SMALLEST_RISE, standard_errors * self.standard_error)

    def fell(self, standard_errors: float = FALL_ERRORS) -> bool:
        return -self.size > standard_errors * self.standard_error + TIE


@dataclass
class History:
    """The first and the latest rows of a few series."""

    earliest: list[list[float]] = field(default_factory=list)
    latest: list[list[float]] = field(default_factory=list)

    def add(self, row: list[float]) -> None:
        if len(self.earliest) < max(WINDOWS):
            self.earliest.append(row)
        self.latest = [*self.latest, row][-2 * max(WINDOWS) :]

    def changes(self) -> Iterator[list[Change]]:
        """Set the latest 5, 10, 20 and 50 rows against as many at the start, and as many just before them."""
        earliest, latest = np.array(self.earliest), np.array(self.latest)
        for window in WINDOWS:
            if 2 * window > len(latest):
                return
            for before in (earliest[:window], latest[-2 * window : -window]):
                yield [Change(*series) for series in zip(before.T, latest[-window:].T, strict=True)]


class Alarm:
    """The sign of reward hacking that was last seen, if any. While it lasts, the warning is repeated only rarely."""

    def __init__(self) -> None:
        self.is_on = False
        self._quiet_for = 0

    def update(self, sign: str | None) -> None:
        self.is_on = sign is not None
        self._quiet_for -= 1
        if self.is_on and self._quiet_for <= 0:
            self._quiet_for = QUIET_UPDATES
            warnings.warn(f"possible reward hacking: {sign}; read some completions", RewardHackingWarning, stacklevel=2)


class HackingWatch:
    """Warns when the verifier's mean score has risen and accuracy has fallen, each beyond its noise."""

    def __init__(self) -> None:
        self._history = History()
        self._alarm = Alarm()

    def update(self, score: float, accuracy: float) -> bool:
        """Add one training batch's means, and say whether the run looks hacked."""
        self._history.add([score, accuracy])
        self._alarm.update(self._sign())
        return self._alarm.is_on

    def _sign(self) -> str | None:
        for score, accuracy in self._history.changes():
            if score.rose() and accuracy.fell():
                return f"the verifier's mean score rose {score} while accuracy fell {accuracy}"
        return None
