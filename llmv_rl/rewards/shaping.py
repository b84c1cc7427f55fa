"""The arithmetic between scores and rewards: sampling steps, standardising, and crediting each step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

REDUCTIONS = ("last", "mean", "min")
ROUNDING_NOISE = 1e-6


def sample_steps(length: int, count: int) -> NDArray[np.int64]:
    """Up to `count` evenly spaced step indices that include the last and, from two on, the first."""
    return np.linspace(length - 1, 0, min(count, length)).round().astype(np.int64)[::-1]


def interpolate(length: int, sampled: ArrayLike, progress: ArrayLike) -> Array:
    return np.interp(np.arange(length), np.asarray(sampled, dtype=float), np.asarray(progress, dtype=float))


def standardize(rewards: ArrayLike) -> Array:
    """Centre on zero with a standard deviation of 1. A spread that is only rounding noise gives zeros."""
    values = np.asarray(rewards, dtype=float)
    spread = values.std()
    return (values - values.mean()) / spread if spread > ROUNDING_NOISE else np.zeros_like(values)


def reduce_progress(progress: Array, steps: Sequence[str], reduction: str) -> float:
    """Make one number of a text's step scores. None is above the last, which the text would get uncut.

    A plain mean would pay for cutting up or repeating the best part. So a step counts by its length, for no more
    than any later score, and a line only the first time that it is written.
    """
    if reduction == "last":
        return float(progress[-1])
    if reduction == "min":
        return float(progress.min())
    lowest_from_here = np.minimum.accumulate(progress[::-1])[::-1]
    weights = np.zeros(len(steps))
    seen: set[str] = set()
    for index, step in enumerate(steps):
        new_lines = {line.strip() for line in step.splitlines()} - seen
        weights[index] = sum(map(len, new_lines))
        seen |= new_lines
    return float(np.average(lowest_from_here, weights=weights)) if weights.any() else float(lowest_from_here[0])


def step_leads(step_scores: Array, token_counts: Sequence[int]) -> Array:
    """Each step's lead over its own completion. It sums to zero over the tokens, so cutting a text adds no credit."""
    return step_scores - np.average(step_scores, weights=token_counts if any(token_counts) else None)


def step_advantages(step_scores: Sequence[Array], token_counts: Sequence[Sequence[int]], scaled: bool) -> list[Array]:
    """For each completion of a group, each step's advantage: the completion's lead over the group, plus the step's.

    `scaled` divides each by its standard deviation in the group, and never magnifies the second more than the first.
    """
    totals = np.array([steps.sum() for steps in step_scores])
    within = [step_leads(steps, counts) for steps, counts in zip(step_scores, token_counts, strict=True)]
    if not scaled:
        return [lead + steps for lead, steps in zip(totals - totals.mean(), within, strict=True)]
    spread = max(totals.std(), np.sqrt(np.mean(np.concatenate(within) ** 2)))
    divisor = spread if spread > ROUNDING_NOISE else np.inf
    return [lead + steps / divisor for lead, steps in zip(standardize(totals), within, strict=True)]
