"""How far a judge is believed: trust is lent at first, and then follows how it has lately ranked known outcomes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .monitor import pair_wins
from .scores import Array

# Evidence fades by the group that brings some, never by the step, so a long wait for a right answer forgets nothing.
MEMORY_GROUPS = 32
LENT_FOR_GROUPS = 24
# Agreement runs from -1 to 1. Trust rises from 0 to 1 over this range of its lower bound.
STANDARD_ERRORS = 2.2
NO_TRUST = 0.05
FULL_TRUST = 0.45
# Lent trust ends early once the agreement is surely below this.
WORTH_LENDING = 0.25

RATE_MEMORY_GROUPS = 64
# A collapse is a fall to a quarter of the best rate so far. The cap keeps one hard batch from passing for one.
COLLAPSE_SHARE = 0.25
HIGHEST_RATE = 0.5
COLLAPSE_LOG_ODDS = 12.0
# A group counts as solved if one of its answers has this share of the best outcome so far.
SOLVED_SHARE = 0.75


@dataclass
class Agreement:
    """Somers' D of the scores with the outcomes, within groups: twice the share of pairs ordered rightly, less 1."""

    groups: int = 0
    net_pairs: float = 0.0
    pairs: float = 0.0
    variance: float = 0.0

    def update(self, mixed: Sequence[tuple[Array, Array]]) -> None:
        """A batch's groups fade together, so that their order does not matter."""
        kept = (1 - 1 / MEMORY_GROUPS) ** len(mixed)
        self.net_pairs *= kept
        self.pairs *= kept
        self.variance *= kept**2
        for outcomes, scores in mixed:
            wins = pair_wins(scores, outcomes)
            # A group counts by its size and not by its pairs, which are not independent.
            self.net_pairs += float((2 * wins - 1).sum()) / len(outcomes)
            self.pairs += len(wins) / len(outcomes)
            self.variance += _shuffled_variance(outcomes, scores) / len(outcomes) ** 2
            self.groups += 1

    def bound(self, standard_errors: float) -> float:
        return (self.net_pairs + standard_errors * math.sqrt(self.variance)) / self.pairs


def _shuffled_variance(outcomes: Array, scores: Array) -> float:
    """Kendall's variance of the net pairs by chance. Ties narrow it, but a judge's own by half at most."""
    whole = _kendall_term([len(outcomes)])
    tied_outcomes = _kendall_term(np.unique(outcomes, return_counts=True)[1].tolist())
    tied_scores = _kendall_term(np.unique(scores, return_counts=True)[1].tolist())
    return (whole - tied_outcomes) * max(0.5, 1 - tied_scores / whole)


def _kendall_term(counts: Sequence[int]) -> float:
    return sum(n * (n - 1) * (2 * n + 5) for n in counts) / 18


@dataclass
class CollapseDetector:
    """A CUSUM test for right answers that stop coming, which leaves no mixed group to convict the judge."""

    groups: float = 0.0
    solved: float = 0.0
    best_rate: float = 0.0
    log_odds: float = 0.0

    def update(self, groups: int, solved: int) -> bool:
        """Add a batch in which `solved` of `groups` had a right answer, and say whether their rate has collapsed."""
        usual_rate = min(self.best_rate, HIGHEST_RATE)
        if usual_rate:
            for_a_hit = math.log(COLLAPSE_SHARE)
            for_a_miss = math.log((1 - COLLAPSE_SHARE * usual_rate) / (1 - usual_rate))
            self.log_odds = max(0.0, self.log_odds + solved * for_a_hit + (groups - solved) * for_a_miss)
        kept = (1 - 1 / RATE_MEMORY_GROUPS) ** groups
        self.groups = self.groups * kept + groups
        self.solved = self.solved * kept + solved
        # Two standard errors less, or a lucky start would set a rate that the run never had.
        self.best_rate = max(self.best_rate, (self.solved - 2 * math.sqrt(self.solved)) / max(self.groups, 1))
        return self.log_odds > COLLAPSE_LOG_ODDS


@dataclass
class Trust:
    """`lent` is the provisional trust, while it lasts. `right_outcome` is what a right answer earns on this task."""

    lent: float
    agreement: Agreement = field(default_factory=Agreement)
    collapse: CollapseDetector = field(default_factory=CollapseDetector)
    right_outcome: float = 0.0

    @property
    def value(self) -> float:
        earned = self.agreement.bound(-STANDARD_ERRORS) if self.agreement.groups else 0.0
        return min(1.0, max(self.lent, (earned - NO_TRUST) / (FULL_TRUST - NO_TRUST)))

    def update(self, outcomes: Sequence[Array], scores: Sequence[Array]) -> None:
        """Add one batch. NaN is an outcome that is unknown, or a score that was not read."""
        mixed = []
        for outcome, score in zip(outcomes, scores, strict=True):
            known = ~np.isnan(outcome + score)
            if len(set(outcome[known])) > 1:
                mixed.append((outcome[known], score[known]))
        self.agreement.update(mixed)
        if mixed and (self.agreement.groups >= LENT_FOR_GROUPS or self.agreement.bound(2.0) < WORTH_LENDING):
            self.lent = 0.0
        if self._has_collapsed([float(np.nanmax(outcome)) for outcome in outcomes if not np.isnan(outcome).all()]):
            self.lent = 0.0
            self.agreement = Agreement()
            self.collapse = CollapseDetector()

    def _has_collapsed(self, best_outcomes: Sequence[float]) -> bool:
        best = max(best_outcomes, default=0.0)
        if SOLVED_SHARE * best > self.right_outcome:  # What counted as solved so far no longer would.
            self.right_outcome = best
            self.collapse = CollapseDetector(groups=self.collapse.groups)
        solved = sum(outcome > 0 and outcome >= SOLVED_SHARE * self.right_outcome for outcome in best_outcomes)
        return self.collapse.update(len(best_outcomes), solved)
