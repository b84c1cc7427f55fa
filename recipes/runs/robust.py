"""Statistics that exist even when a seed never reaches a target, after Agarwal et al. (2021), arXiv:2108.13264."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from .runs import Array, Run

RESAMPLES, FEW_SEEDS = 2000, 12
LEVEL, POWER = 0.05, 0.8


def areas(runs: Sequence[Run], end: float) -> Array:
    """Each run's mean value up to `end`, which is the area under its curve over the width. Shorter runs have none."""
    found = []
    for run in (run for run in runs if run.samples[0] < end <= run.samples[-1]):
        at = np.append(run.samples[run.samples < end], end)
        values = np.interp(at, run.samples, run.values)
        found.append(np.average((values[1:] + values[:-1]) / 2, weights=np.diff(at)))
    return np.array(found)


def interquartile_mean(values: ArrayLike) -> dict[str, Any] | None:
    """The mean of the middle half of the seeds, with a 95% bootstrap interval."""
    seeds = np.asarray(values, dtype=float)
    if not len(seeds):
        return None
    resampled = stats.trim_mean(np.random.default_rng(0).choice(seeds, (RESAMPLES, len(seeds))), 0.25, axis=1)
    return {"value": float(stats.trim_mean(seeds, 0.25)), **_interval(resampled, len(seeds))}


def improvement(arm: Array, other: Array) -> dict[str, Any] | None:
    """How often a seed of `arm` beats one of `other`, whether that is beyond chance, and if not what would tell.

    The bootstrap is stratified: each arm's seeds are resampled among themselves. With few seeds it is too sure,
    so Mann and Whitney's test decides. The seeds that it would need follow from Noether's formula.
    """
    if not (len(arm) and len(other)):
        return None
    wins, rng = (np.sign(np.subtract.outer(arm, other)) + 1) / 2, np.random.default_rng(0)
    rows, columns = (rng.multinomial(count, np.full(count, 1 / count), RESAMPLES) / count for count in wins.shape)
    chance, seeds = float(wins.mean()), min(wins.shape)
    # With ties, SciPy would approximate however few the seeds are.
    method = stats.PermutationMethod() if sum(wins.shape) <= FEW_SEEDS and seeds > 1 else "auto"
    decided = chance != 0.5 and seeds > 1 and bool(stats.mannwhitneyu(arm, other, method=method).pvalue < LEVEL)
    more = None
    if not decided and chance != 0.5:
        needed = stats.norm.ppf([1 - LEVEL / 2, POWER]).sum() ** 2 / (6 * (chance - 0.5) ** 2)
        more = max(1, math.ceil(needed) - seeds)
    resampled = ((rows @ wins) * columns).sum(axis=1)
    return {"value": chance, **_interval(resampled, seeds), "decided": decided, "more_seeds": more}


def _interval(resampled: Array, seeds: int) -> dict[str, float | None]:
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist() if seeds > 1 else (None, None)
    return {"low": low, "high": high}
