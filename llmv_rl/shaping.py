"""From progress at a few sampled steps to a reward at every step."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

SHAPINGS = ("additive", "potential")


def sample_steps(length: int, count: int) -> NDArray[np.int64]:
    """Up to `count` evenly spaced step indices that include the last and, from two on, the first."""
    return np.linspace(length - 1, 0, min(count, length)).round().astype(np.int64)[::-1]


def interpolate(length: int, sampled: ArrayLike, progress: ArrayLike) -> NDArray[np.float64]:
    return np.interp(np.arange(length), np.asarray(sampled, dtype=float), np.asarray(progress, dtype=float))


def potential_rewards(progress: ArrayLike, gamma: float, terminated: bool) -> NDArray[np.float64]:
    """`gamma * progress[t] - progress[t - 1]`, from zero progress before the first step.

    A terminal state has no future, so its potential is zero. A state at which the episode was merely cut off
    keeps its potential, because the learner bootstraps from it.
    """
    after = np.array(progress, dtype=float)
    before = np.concatenate([[0.0], after[:-1]])
    if terminated:
        after[-1] = 0.0
    return gamma * after - before


def standardize(rewards: ArrayLike) -> NDArray[np.float64]:
    """Centre on zero with unit deviation; a spread that is only rounding noise gives zeros."""
    values = np.asarray(rewards, dtype=float)
    deviation = values.std()
    return (values - values.mean()) / deviation if deviation > 1e-6 else np.zeros_like(values)
