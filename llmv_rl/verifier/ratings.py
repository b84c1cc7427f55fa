"""How a tournament's games become one rating for each candidate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

LEAST_WIN_WEIGHT = 0.1


class Comparison(NamedTuple):
    """Candidate `a` in slot A met candidate `b` in slot B."""

    a: int
    b: int
    score_a: float
    score_b: float


def preference(margin: float | Array) -> Array:
    """The Bradley-Terry probability of winning with a lead of `margin`."""
    return 1.0 / (1.0 + np.exp(-np.asarray(margin, dtype=float)))


def mean_wins(count: int, comparisons: Sequence[Comparison]) -> Array:
    """The paper's w/c. A pair that both rounds scheduled counts twice, as in the authors' package."""
    wins, games = np.zeros(count), np.zeros(count)
    for a, b, score_a, score_b in comparisons:
        win = preference(score_a - score_b)
        wins[a] += win
        wins[b] += 1.0 - win
        games[[a, b]] += 1
    return np.divide(wins, games, out=np.full(count, 0.5), where=games > 0)


def weighted_wins(count: int, comparisons: Sequence[Comparison]) -> Array:
    """V1's rating: the share of games won, each weighted by its margin."""
    wins, weights = np.zeros(count), np.zeros(count)
    for a, b, score_a, score_b in comparisons:
        weight = max(abs(score_a - score_b), LEAST_WIN_WEIGHT)
        win = (np.sign(score_a - score_b) + 1) / 2
        wins[a] += weight * win
        wins[b] += weight * (1 - win)
        weights[[a, b]] += weight
    return np.divide(wins, weights, out=np.full(count, 0.5), where=weights > 0)


def fit_qualities(count: int, comparisons: Sequence[Comparison]) -> tuple[Array, float]:
    """Fit `score_a - score_b = q[a] - q[b] + slot_bias` by least squares; `q` has mean zero."""
    solution = _solve(*equations(count, comparisons))
    return solution[:count], float(solution[count])


def fit_from_seeds(comparisons: Sequence[Comparison], seeds: Array, weight: float) -> Array:
    """`fit_qualities` with one more equation a candidate, `q = seed - mean(seeds)`, which counts as `weight` games."""
    design, margins = equations(len(seeds), comparisons)
    design = np.vstack([design, weight * np.eye(len(seeds), len(seeds) + 1)])
    values = np.append(margins, weight * (seeds - seeds.mean()))
    return _solve(design, values)[:-1]


def equations(count: int, comparisons: Sequence[Comparison]) -> tuple[Array, Array]:
    """For each distinct game, the factors of the qualities and of the slot bias, and its margin."""
    distinct = list(dict.fromkeys(comparisons))
    design = np.zeros((len(distinct), count + 1))
    for row, game in zip(design, distinct, strict=True):
        row[[game.a, game.b, count]] = 1.0, -1.0, 1.0
    return design, np.array([game.score_a - game.score_b for game in distinct])


def _solve(design: Array, values: Array) -> Array:
    # Solver noise would tell equal candidates apart, and group scaling would then magnify it.
    return np.linalg.lstsq(design, values, rcond=None)[0].round(12).astype(float)
