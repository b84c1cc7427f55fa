"""From progress at a few sampled steps to a reward at every step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

REDUCTIONS = ("last", "mean", "min")
ROUNDING_NOISE = 1e-6


def sample_steps(length: int, count: int) -> NDArray[np.int64]:
    """Up to `count` evenly spaced step indices that include the last and, from two on, the first."""
    return np.linspace(length - 1, 0, min(count, length)).round().astype(np.int64)[::-1]


def interpolate(length: int, sampled: ArrayLike, progress: ArrayLike) -> NDArray[np.float64]:
    return np.interp(np.arange(length), np.asarray(sampled, dtype=float), np.asarray(progress, dtype=float))


def standardize(rewards: ArrayLike) -> NDArray[np.float64]:
    """Centre on zero with unit deviation; a spread that is only rounding noise gives zeros."""
    values = np.asarray(rewards, dtype=float)
    deviation = values.std()
    return (values - values.mean()) / deviation if deviation > ROUNDING_NOISE else np.zeros_like(values)


def reduce_progress(progress: NDArray[np.float64], steps: Sequence[str], reduction: str) -> float:
    """One number for a text's step scores. None is above the last, which the text would get uncut.

    A plain mean would pay for cutting up or repeating the best part. So a step counts by its length, for no more
    than any later score, and a line only the first time that it is written.
    """
    if reduction != "mean":
        return float(progress[-1] if reduction == "last" else progress.min())
    kept = np.minimum.accumulate(progress[::-1])[::-1]
    first = {line.strip(): index for index, step in reversed(list(enumerate(steps))) for line in step.splitlines()}
    weights = np.bincount([0, *first.values()], [0, *map(len, first)], minlength=len(steps))
    return float(np.average(kept, weights=weights)) if weights.any() else float(kept[0])


def step_advantages(
    changes: Sequence[NDArray[np.float64]], sizes: Sequence[Sequence[int]], scaled: bool
) -> list[NDArray[np.float64]]:
    """For each completion of a group, the advantage of each step's tokens, from its change and its token count.

    It is the completion's lead over the group plus the step's lead over its completion. The second sums to zero
    over a completion's tokens, so cutting or repeating moves credit about but adds none. `scaled` divides each by
    its deviation in the group, and never magnifies the second more than the first.
    """
    totals = np.array([change.sum() for change in changes])
    leads = standardize(totals) if scaled else totals - totals.mean()
    within = [
        change - np.average(change, weights=size if any(size) else None)
        for change, size in zip(changes, sizes, strict=True)
    ]
    spread = max(totals.std(), np.sqrt(np.mean(np.concatenate(within) ** 2))) if scaled else 1.0
    divisor = spread if spread > ROUNDING_NOISE else np.inf
    return [lead + step / divisor for lead, step in zip(leads, within, strict=True)]
