"""Who meets whom, round by round. A round may depend on the games before it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ..errors import check_choice, check_count
from . import tournament
from .tournament import Comparison, Pair

# The least, the usual and the most comparisons for each candidate.
BUDGETS = {"seeded": (0, 0.25, 16), "v1": (1, 2, 16)}
V1_WINDOW = 8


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
        check_choice("schedule", self.schedule, tournament.SCHEDULES)
        check_choice("aggregation", self.aggregation, tournament.AGGREGATIONS)
        check_count("pivots", self.pivots)
        check_count("seed", self.seed, minimum=0)
        if self.budget is None:
            return
        if self.schedule not in BUDGETS:
            raise ValueError(f"the {self.schedule} schedule takes no budget; {' and '.join(BUDGETS)} do")
        least, _, most = BUDGETS[self.schedule]
        if (
            isinstance(self.budget, bool)
            or not isinstance(self.budget, int | float)
            or not least <= self.budget <= most
        ):
            raise ValueError(f"the {self.schedule} schedule's budget must be {least} to {most}, not {self.budget!r}")

    def rounds(self, count: int, played: Sequence[Comparison], seeds: NDArray[np.float64]) -> Iterator[list[Pair]]:
        """The caller adds each round's games to `played` before it asks for the next."""
        if self.schedule == "round_robin":
            yield tournament.round_robin_pairs(count)
        elif self.schedule == "pivot":
            yield tournament.ring_pairs(count, int(self.seed))
            yield tournament.pivot_pairs(count, played, self.pivots)
        else:
            games = int(count * (BUDGETS[self.schedule][1] if self.budget is None else self.budget))
            yield from _v1(count, games, played, self.seed) if self.schedule == "v1" else _seeded(games, played, seeds)

    def preferences(self, count: int, played: Sequence[Comparison], seeds: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.schedule == "seeded":
            return tournament.preference(tournament.fit_from_seeds(played, seeds, tournament.SEED_WEIGHT))
        if self.schedule != "v1":
            return tournament.aggregate(count, played, self.aggregation)
        if self.aggregation == "wins":
            return tournament.weighted_wins(count, played)
        # Its games need not connect every candidate, so they alone may not decide the fit.
        return tournament.preference(tournament.fit_from_seeds(played, np.zeros(count), tournament.BLANK_SEED_WEIGHT))


def _seeded(games: int, played: Sequence[Comparison], seeds: NDArray[np.float64]) -> Iterator[list[Pair]]:
    """The candidates whose scores lie closest together each meet the middle one, which is computed once, in slot A."""
    unused = list(range(len(seeds)))
    while unused and (size := min(games - len(played), len(seeds) - 1)) > 0:
        if not played and games < 2:  # One game cannot be told from the slot bias.
            return
        qualities = tournament.fit_from_seeds(played, seeds, tournament.SEED_WEIGHT)
        order = np.argsort(qualities, kind="stable")
        start = int(np.argmin(qualities[order][size:] - qualities[order][:-size]))
        crowd = order[start : start + size + 1].tolist()
        anchor = min(unused, key=lambda each: abs(qualities[each] - qualities[crowd[size // 2]]))
        unused.remove(anchor)
        yield [(anchor, other) for other in crowd if other != anchor][:size]


def _v1(count: int, games: int, played: Sequence[Comparison], seed: int) -> Iterator[list[Pair]]:
    """Random pairs, then two games for everyone, and then near-ties that have not met (arXiv:2603.04304)."""
    order = random.Random(int(seed)).sample(range(count), count)
    pairs = list(zip(order[::2], order[1::2], strict=False))
    if count == 2:  # Their one game could not be told from the slot bias.
        pairs.append((order[1], order[0]))
    while pairs := pairs[: games - len(played)]:
        yield pairs
        pairs = _nearest_pairs(count, played)


def _nearest_pairs(count: int, played: Sequence[Comparison]) -> list[Pair]:
    """Each candidate has one game at most. The one that has sat in slot A less often sits there."""
    ratings, met = tournament.weighted_wins(count, played), {frozenset(game[:2]) for game in played}
    in_a, in_b = (np.bincount([game[slot] for game in played], minlength=count) for slot in (0, 1))
    short, order = in_a + in_b < 2, np.argsort(ratings, kind="stable").tolist()
    if short.any():
        possible = [(a, b) for a, b in combinations(order, 2) if short[a] or short[b]]
    else:
        possible = [(a, b) for place, a in enumerate(order) for b in order[place + 1 : place + V1_WINDOW]]
    pairs, busy = [], set[int]()
    for a, b in sorted(possible, key=lambda pair: (not short[list(pair)].all(), ratings[pair[1]] - ratings[pair[0]])):
        if not {a, b} & busy and frozenset((a, b)) not in met:
            busy |= {a, b}
            pairs.append((a, b) if in_a[a] - in_b[a] <= in_a[b] - in_b[b] else (b, a))
    return pairs
