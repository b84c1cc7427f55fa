"""Watching a run: what is logged about its scores, and the signs that its policy is gaming the judge."""

import warnings
from collections import deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from ..errors import RewardHackingWarning
from ..usage import Usage, merge
from .scores import Array, GroupScores

TIE = 1e-9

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


class HackingWatch:
    """Warns when the verifier's mean score has risen and accuracy has fallen, each beyond its noise.

    The latest 5, 10, 20 and 50 batches are each set against as many before them and as many at the start.
    """

    WINDOWS = (5, 10, 20, 50)
    MIN_RISE = 0.02
    # In standard errors. The first is strict because every step tests again.
    SCORE_ERRORS = 4.0
    ACCURACY_ERRORS = 2.0

    def __init__(self) -> None:
        self._earliest: list[tuple[float, float]] = []
        self._latest: deque[tuple[float, float]] = deque(maxlen=2 * max(self.WINDOWS))
        self._quiet_for = 0

    def update(self, score: float, accuracy: float) -> bool:
        """Add one training batch's means, and say whether the run looks hacked."""
        if len(self._earliest) < max(self.WINDOWS):
            self._earliest.append((score, accuracy))
        self._latest.append((score, accuracy))
        self._quiet_for -= 1
        earliest, latest = np.array(self._earliest), np.array(self._latest)
        for window in self.WINDOWS:
            if 2 * window > len(latest):
                break
            for before in (earliest[:window], latest[-2 * window : -window]):
                if self._diverged(before, latest[-window:]):
                    self._warn(before.mean(axis=0), latest[-window:].mean(axis=0))
                    return True
        return False

    def _diverged(self, before: Array, after: Array) -> bool:
        score_change, accuracy_change = after.mean(axis=0) - before.mean(axis=0)
        score_error, accuracy_error = np.sqrt((before.var(axis=0, ddof=1) + after.var(axis=0, ddof=1)) / len(after))
        score_rose = score_change > max(self.MIN_RISE, self.SCORE_ERRORS * score_error)
        accuracy_fell = -accuracy_change > self.ACCURACY_ERRORS * accuracy_error + TIE
        return bool(score_rose and accuracy_fell)

    def _warn(self, before: Array, after: Array) -> None:
        if self._quiet_for <= 0:
            self._quiet_for = max(self.WINDOWS)
            warnings.warn(
                f"possible reward hacking: the verifier's mean score rose from {before[0]:.2f} to {after[0]:.2f} "
                f"while accuracy fell from {before[1]:.2f} to {after[1]:.2f}; read some completions",
                RewardHackingWarning,
                stacklevel=2,
            )
