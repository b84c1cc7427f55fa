"""What it costs to reach a target, and how two arms compare, with 95% intervals over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from .runs import Array

RESAMPLES = 10_000


@dataclass(frozen=True)
class Cost:
    """What one seed spent to reach a target or, if it never did, up to its last evaluation."""

    spent: float
    reached: bool


def cost_to_reach(target: float, spent: Array, values: Array) -> Cost:
    """The first crossing, on a straight line between the evaluations on either side."""
    if not (above := np.flatnonzero(values >= target)).size:
        return Cost(float(spent[-1]), reached=False)
    around = slice(max(above[0] - 1, 0), above[0] + 1)
    return Cost(float(np.interp(target, values[around], spent[around])), reached=True)


def mean_cost(costs: Sequence[Cost]) -> dict[str, Any]:
    """A seed that never arrived would have needed more than it spent, so with one the mean is a lower bound."""
    return {
        "value": float(np.mean([cost.spent for cost in costs])),
        "bound": None if all(cost.reached for cost in costs) else "lower",
        "by_seed": [cost.spent if cost.reached else None for cost in costs],
    }


def cost_ratio(baseline: Sequence[Cost], arm: Sequence[Cost]) -> dict[str, Any] | None:
    """The baseline's mean cost over the arm's; above 1, the arm is cheaper.

    If one side has a seed that never arrived, the ratio is a bound and its interval is open at one end. If both
    have, or one met the target before any training, nothing can be said.
    """
    more, less = (not all(cost.reached for cost in side) for side in (baseline, arm))
    sides = [np.array([cost.spent for cost in side]) for side in (baseline, arm)]
    if (more and less) or not all(side.any() for side in sides):
        return None
    low, high = _bootstrap_ratio(*sides)
    return {
        "value": float(sides[0].mean() / sides[1].mean()),
        "bound": "lower" if more else "upper" if less else None,
        "low": None if less else low,
        "high": None if more else high,
    }


def mean_over_seeds(values: Sequence[float], is_rate: bool = False) -> dict[str, Any] | None:
    """With Student's interval, which one seed does not have. A rate's is cut off at 0 and 1."""
    if not values:
        return None
    mean, count = float(np.mean(values)), len(values)
    if count == 1:
        return {"value": mean, "low": None, "high": None, "seeds": 1}
    margin = float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / np.sqrt(count))
    low, high = (max(mean - margin, 0.0), min(mean + margin, 1.0)) if is_rate else (mean - margin, mean + margin)
    return {"value": mean, "low": low, "high": high, "seeds": count}


def _bootstrap_ratio(baseline: Array, arm: Array) -> tuple[float | None, float | None]:
    """Resamples each side's seeds. A few seeds understate their spread, so it is widened as in Welch's t interval."""
    counts = np.array([len(baseline), len(arm)])
    if counts.min() < 2 or not (baseline.all() and arm.all()):
        return None, None
    rng = np.random.default_rng(0)
    means = [rng.choice(side, (RESAMPLES, len(side))).mean(axis=1) / side.mean() for side in (baseline, arm)]
    deviations = np.log(means) * np.sqrt(counts / (counts - 1))[:, None]
    variances = deviations.var(axis=1) + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    widened = (deviations[0] - deviations[1]) * stats.t.ppf(0.975, freedom) / stats.norm.ppf(0.975)
    low, high = baseline.mean() / arm.mean() * np.exp(np.percentile(widened, [2.5, 97.5]))
    return float(low), float(high)
