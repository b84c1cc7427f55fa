"""Statistics over seeds, each with a 95% interval.

The interquartile mean and the probability of improvement follow Agarwal et al. (2021), arXiv:2108.13264.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Array = NDArray[np.float64]

RESAMPLES = 2000
RATIO_RESAMPLES = 10_000
SIGNIFICANCE = 0.05
POWER = 0.8
# Up to this many seeds in two arms together, the rank test tries every permutation.
FEW_SEEDS = 12


class Estimate(TypedDict):
    """A figure and its interval. With a `bound`, the true figure lies on one side, and the interval is open there."""

    value: float
    low: float | None
    high: float | None
    bound: NotRequired[Literal["lower", "upper"] | None]
    seeds: NotRequired[int]


class Improvement(Estimate):
    """`more_seeds` is how many more of each arm should decide it. It is `None` if it is decided, or the arms tie."""

    decided: bool
    more_seeds: int | None


class MeanCost(TypedDict):
    value: float
    bound: Literal["lower"] | None
    by_seed: list[float | None]


class Cost(NamedTuple):
    """What one seed spent to reach a target or, if it never did, up to its last evaluation."""

    spent: float
    reached: bool


def cost_to_reach(target: float, spent: Array, values: Array) -> Cost:
    """Find a curve's first crossing of `target`, on a straight line between the evaluations on either side."""
    above = np.flatnonzero(values >= target)
    if not above.size:
        return Cost(float(spent[-1]), reached=False)
    around = slice(max(above[0] - 1, 0), above[0] + 1)
    return Cost(float(np.interp(target, values[around], spent[around])), reached=True)


def mean_cost(costs: Sequence[Cost]) -> MeanCost:
    """Average the seeds' costs. A seed that never arrived would have needed more, so it makes this a lower bound."""
    return {
        "value": float(np.mean([cost.spent for cost in costs])),
        "bound": None if all(cost.reached for cost in costs) else "lower",
        "by_seed": [cost.spent if cost.reached else None for cost in costs],
    }


def speed_up(baseline: Sequence[Cost], arm: Sequence[Cost]) -> Estimate | None:
    """Divide the baseline's mean cost by the arm's. Above 1, the arm is cheaper.

    If one side has a seed that never arrived, the ratio is a bound. If both have, or one met the target before any
    training, nothing can be said.
    """
    baseline_missed = not all(cost.reached for cost in baseline)
    arm_missed = not all(cost.reached for cost in arm)
    baseline_spent = np.array([cost.spent for cost in baseline])
    arm_spent = np.array([cost.spent for cost in arm])
    if (baseline_missed and arm_missed) or not baseline_spent.any() or not arm_spent.any():
        return None

    value = float(baseline_spent.mean() / arm_spent.mean())
    low, high = _ratio_interval(baseline_spent, arm_spent)
    if baseline_missed:
        return {"value": value, "bound": "lower", "low": low, "high": None}
    if arm_missed:
        return {"value": value, "bound": "upper", "low": None, "high": high}
    return {"value": value, "bound": None, "low": low, "high": high}


def _ratio_interval(top: Array, bottom: Array) -> tuple[float | None, float | None]:
    """Bootstrap the ratio of two means. A few seeds understate their spread, so widen it as in Welch's t interval."""
    counts = np.array([len(top), len(bottom)])
    if counts.min() < 2 or not (top.all() and bottom.all()):
        return None, None
    rng = np.random.default_rng(0)
    log_errors = []
    for side, count in zip((top, bottom), counts, strict=True):
        means = stats.bootstrap([side], np.mean, n_resamples=RATIO_RESAMPLES, method="percentile", rng=rng)
        log_errors.append(np.log(means.bootstrap_distribution / side.mean()) * math.sqrt(count / (count - 1)))

    variances = np.var(log_errors, axis=1) + 1e-30  # Equal seeds have none.
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    widening = stats.t.ppf(0.975, degrees_of_freedom) / stats.norm.ppf(0.975)
    ends = np.percentile((log_errors[0] - log_errors[1]) * widening, [2.5, 97.5])
    low, high = top.mean() / bottom.mean() * np.exp(ends)
    return float(low), float(high)


def mean_over_seeds(values: Sequence[float], is_rate: bool = False) -> Estimate | None:
    """Average the seeds, with Student's interval. A rate's is cut off at 0 and 1."""
    if not values:
        return None
    mean, count = float(np.mean(values)), len(values)
    if count == 1:
        return {"value": mean, "low": None, "high": None, "seeds": 1}
    margin = float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / math.sqrt(count))
    low, high = mean - margin, mean + margin
    if is_rate:
        low, high = max(low, 0.0), min(high, 1.0)
    return {"value": mean, "low": low, "high": high, "seeds": count}


def interquartile_mean(values: ArrayLike) -> Estimate | None:
    """Average the middle half of the seeds."""
    seeds = np.asarray(values, dtype=float)
    if not len(seeds):
        return None
    return _bootstrap(lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis), seeds)


def improvement(arm: Array, other: Array) -> Improvement | None:
    """Estimate how often a seed of `arm` beats one of `other`, and whether that is beyond chance.

    With few seeds the bootstrap is too sure, so Mann and Whitney's test decides. The seeds that it would need follow
    from Noether's formula.
    """
    seeds = min(len(arm), len(other))
    if not seeds:
        return None
    chance = _bootstrap(_share_of_pairs_won, arm, other)
    lead = chance["value"] - 0.5

    decided = False
    if lead and seeds > 1:
        # With ties, SciPy would approximate however few the seeds are.
        method = stats.PermutationMethod() if len(arm) + len(other) <= FEW_SEEDS else "auto"
        decided = bool(stats.mannwhitneyu(arm, other, method=method).pvalue < SIGNIFICANCE)

    more_seeds = None
    if lead and not decided:
        z = stats.norm.ppf(1 - SIGNIFICANCE / 2) + stats.norm.ppf(POWER)
        more_seeds = max(1, math.ceil(z**2 / (6 * lead**2)) - seeds)
    return {**chance, "decided": decided, "more_seeds": more_seeds}


def _share_of_pairs_won(arm: Array, other: Array, axis: int) -> Array:
    """A tie counts half. Ranks give this without a table of all pairs. Seeds lie along the last axis."""
    count, other_count = arm.shape[axis], other.shape[axis]
    ranks = stats.rankdata(np.concatenate([arm, other], axis=axis), axis=axis)
    wins = ranks[..., :count].sum(axis=axis) - count * (count + 1) / 2
    return wins / (count * other_count)


def _bootstrap(statistic: Callable[..., Array], *arms: Array) -> Estimate:
    """Compute a statistic, and its interval by resampling each arm's seeds. One seed gives no interval."""
    value = float(statistic(*arms, axis=-1))
    if min(map(len, arms)) < 2:
        return {"value": value, "low": None, "high": None}
    rng = np.random.default_rng(0)
    resampled = stats.bootstrap(arms, statistic, n_resamples=RESAMPLES, method="percentile", rng=rng)
    low, high = resampled.confidence_interval
    return {"value": value, "low": float(low), "high": float(high)}
