"""A tournament's rules: who meets whom, round by round, and how the games are rated."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..errors import check_choice, check_count
from . import ratings
from .ratings import Array, Comparison

Pair = tuple[int, int]

SCHEDULES = ("pivot", "round_robin", "seeded", "v1")
AGGREGATIONS = ("least_squares", "wins")
V1_WINDOW = 8
# What a candidate's own score counts for in a fit, where a game counts 1.
SEED_WEIGHT = 1.0
BLANK_SEED_WEIGHT = 0.3


class Budget(NamedTuple):
    """Comparisons for each candidate."""

    least: float
    default: float
    most: float


BUDGETS = {"seeded": Budget(0, 0.25, 16), "v1": Budget(1, 2, 16)}


@dataclass(frozen=True)
class TournamentRules:
    schedule: str = "seeded"
    pivots: int = 2
    aggregation: str = "least_squares"
    seed: int = 0
    # A reward must not depend on the order in which its group came, so entrants are seated by their content.
    seat_by_content: bool = True
    budget: float | None = None

    @classmethod
    def of(
        cls,
        schedule: str | None = None,
        pivots: int | None = None,
        aggregation: str | None = None,
        budget: float | None = None,
        seed: int = 0,
    ) -> "TournamentRules":
        """The rules for what a user gave. The schedule is "seeded", unless they gave a setting of the pivots'."""
        if schedule is None:
            schedule = cls.schedule if pivots is None and aggregation is None else "pivot"
        pivots = cls.pivots if pivots is None else pivots
        aggregation = cls.aggregation if aggregation is None else aggregation
        return cls(schedule, pivots, aggregation, seed, budget=budget)

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("aggregation", self.aggregation, AGGREGATIONS)
        check_count("pivots", self.pivots)
        check_count("seed", self.seed, minimum=0)
        if self.budget is None:
            return
        if self.schedule not in BUDGETS:
            raise ValueError(f"the {self.schedule} schedule takes no budget; {' and '.join(BUDGETS)} do")
        least, _, most = BUDGETS[self.schedule]
        is_number = isinstance(self.budget, int | float) and not isinstance(self.budget, bool)
        if not (is_number and least <= self.budget <= most):
            raise ValueError(f"the {self.schedule} schedule's budget must be {least} to {most}, not {self.budget!r}")

    def rounds(self, count: int, played: Sequence[Comparison], seeds: Array) -> Iterator[list[Pair]]:
        """Give each round's pairs. The caller adds their games to `played` before it asks for the next."""
        if self.schedule == "round_robin":
            yield round_robin_pairs(count)
        elif self.schedule == "pivot":
            yield ring_pairs(count, int(self.seed))
            yield pivot_pairs(count, played, self.pivots)
        elif self.schedule == "v1":
            yield from _v1_rounds(count, self._games(count), played, self.seed)
        else:
            yield from _seeded_rounds(self._games(count), played, seeds)

    def preferences(self, count: int, played: Sequence[Comparison], seeds: Array) -> Array:
        """Rate each candidate: by its wins, or by its fitted chance of beating the group's average."""
        if self.schedule == "seeded":
            return ratings.preference(ratings.fit_from_seeds(played, seeds, SEED_WEIGHT))
        if self.aggregation == "wins":
            return ratings.weighted_wins(count, played) if self.schedule == "v1" else ratings.mean_wins(count, played)
        if self.schedule == "v1":  # Its games need not connect every candidate, so they alone may not decide the fit.
            return ratings.preference(ratings.fit_from_seeds(played, np.zeros(count), BLANK_SEED_WEIGHT))
        return ratings.preference(ratings.fit_qualities(count, played)[0])

    def _games(self, count: int) -> int:
        return int(count * (BUDGETS[self.schedule].default if self.budget is None else self.budget))


def round_robin_pairs(count: int) -> list[Pair]:
    """Every ordered pair: with both slot orders, slot bias cancels for each candidate."""
    return [(a, b) for a in range(count) for b in range(count) if a != b]


def ring_pairs(count: int, seed: int) -> list[Pair]:
    """Neighbours on a shuffled ring, so that each candidate sits once in each slot."""
    order = random.Random(seed).sample(range(count), count)
    return list(zip(order, order[1:] + order[:1], strict=True)) if count > 1 else []


def pivot_pairs(count: int, ring: Sequence[Comparison], pivots: int) -> list[Pair]:
    """Every other candidate against each of the ring's leaders, then the leaders against each other."""
    leaders = np.argsort(-ratings.mean_wins(count, ring), kind="stable")[:pivots].tolist()
    challenges = [(other, leader) for other in range(count) if other not in leaders for leader in leaders]
    return challenges + list(combinations(sorted(leaders), 2))


def _seeded_rounds(games: int, played: Sequence[Comparison], seeds: Array) -> Iterator[list[Pair]]:
    """The candidates whose scores lie closest together each meet the middle one, which is computed once, in slot A."""
    if games < 2:  # One game cannot be told from the slot bias.
        return
    unused = list(range(len(seeds)))
    while unused:
        size = min(games - len(played), len(seeds) - 1)
        if size <= 0:
            return
        qualities = ratings.fit_from_seeds(played, seeds, SEED_WEIGHT)
        order = np.argsort(qualities, kind="stable")
        start = int(np.argmin(qualities[order][size:] - qualities[order][:-size]))
        closest = order[start : start + size + 1].tolist()
        distances = np.abs(qualities - qualities[closest[size // 2]])
        anchor = unused.pop(int(np.argmin(distances[unused])))
        yield [(anchor, other) for other in closest if other != anchor][:size]


def _v1_rounds(count: int, games: int, played: Sequence[Comparison], seed: int) -> Iterator[list[Pair]]:
    """Random pairs, then two games for everyone, and then near-ties that have not met (arXiv:2603.04304)."""
    order = random.Random(int(seed)).sample(range(count), count)
    pairs = list(zip(order[::2], order[1::2], strict=False))
    if count == 2:  # Their one game could not be told from the slot bias.
        pairs.append((order[1], order[0]))
    while pairs := pairs[: games - len(played)]:
        yield pairs
        pairs = _nearest_pairs(count, played)


def _nearest_pairs(count: int, played: Sequence[Comparison]) -> list[Pair]:
    """Give each candidate one game at most. The one that has sat in slot A less often sits there."""
    rating = ratings.weighted_wins(count, played)
    order = np.argsort(rating, kind="stable").tolist()
    in_a = np.bincount([game.a for game in played], minlength=count)
    in_b = np.bincount([game.b for game in played], minlength=count)
    needs_games = in_a + in_b < 2
    if needs_games.any():
        possible = [(a, b) for a, b in combinations(order, 2) if needs_games[a] or needs_games[b]]
    else:
        possible = [(a, b) for place, a in enumerate(order) for b in order[place + 1 : place + V1_WINDOW]]
    possible.sort(key=lambda pair: (not needs_games[list(pair)].all(), rating[pair[1]] - rating[pair[0]]))

    met = {frozenset((game.a, game.b)) for game in played}
    busy: set[int] = set()
    pairs = []
    for a, b in possible:
        if not {a, b} & busy and frozenset((a, b)) not in met:
            busy |= {a, b}
            pairs.append((a, b) if in_a[a] - in_b[a] <= in_a[b] - in_b[b] else (b, a))
    return pairs
