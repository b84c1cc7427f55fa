"""The guard's arithmetic: a judge's scores become a bonus that only reorders answers of the same outcome."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .scores import Array
from .trust import Agreement, CollapseDetector, Trust

FORMAT_VERSION = 2
MEMORY_GROUPS = 256
# A judge whose scores all but tie has no usual spread to measure a lead by.
SMALLEST_SPREAD = 0.02
# With no checker, nothing else drowns a judge's noise, and no trust can show that its small differences are real.
SMALLEST_SPREAD_UNCHECKED = 0.05
LARGEST_LEAD = 3.0
# Signs hold only within a group. Without this limit, groups with no right answer could outweigh those that have one.
LARGEST_BONUS = 0.25
# Of the distance to the group's mean or halfway to the next outcome, a bonus may take this much.
ROOM = 0.9
# Until about this many answers were compared, length is only partly taken out: in a few, it explains anything.
LENGTH_PRIOR = 8.0


@dataclass(frozen=True)
class JudgedGroup:
    """One group, with a value for each answer in every array.

    Attributes:
        outcomes: the correctness, or NaN where it is unknown.
        scores: the judge's, or NaN where they were not read.
        lengths: in tokens or characters.
        extras: the weighted sum of the other small rewards.
        unjudged: true for a blank, or for an answer that the judge would not grade.
        smallest_spread: a lead is measured in the judge's usual spread, or in this if it is larger.
    """

    outcomes: Array
    scores: Array
    lengths: Array
    extras: Array
    unjudged: NDArray[np.bool_]
    smallest_spread: float = 0.0

    @property
    def is_scored(self) -> bool:
        return not np.isnan(self.scores).any()

    @property
    def known(self) -> NDArray[np.bool_]:
        """The answers that can be set against each other: those with an outcome, or all if none has one."""
        has_outcome = ~np.isnan(self.outcomes)
        return has_outcome if has_outcome.any() else ~has_outcome

    def known_part(self) -> "JudgedGroup":
        return replace(self.part(self.known), outcomes=np.nan_to_num(self.outcomes[self.known]))

    def part(self, chosen: NDArray[np.bool_]) -> "JudgedGroup":
        names = ("outcomes", "scores", "lengths", "extras", "unjudged")
        arrays: dict[str, Any] = {name: getattr(self, name)[chosen] for name in names}
        return replace(self, **arrays)

    def centred(self, values: Array) -> Array:
        """`values`, each less the mean of the answers with the same outcome."""
        _, first, level, counts = np.unique(self.outcomes, return_index=True, return_inverse=True, return_counts=True)
        # Equal values must give exact zeros, or the fit for length would take their rounding for a signal.
        values = values - values[first][level]
        return values - (np.bincount(level, values) / counts)[level]

    def length_leads(self) -> Array:
        return np.stack([self.centred(self.lengths), self.centred(np.log1p(self.lengths))], axis=1)


@dataclass
class ScoreNormalizer:
    """Fading sums that give a judge's usual spread within a group, and what it gives for length alone."""

    squares: float = 0.0
    compared: float = 0.0
    compared_alike: float = 0.0
    length_by_length: Array = field(default_factory=lambda: np.zeros((2, 2)))
    length_by_score: Array = field(default_factory=lambda: np.zeros(2))

    def update(self, groups: Sequence[JudgedGroup]) -> None:
        kept = (1 - 1 / MEMORY_GROUPS) ** len(groups)
        for total in fields(self):
            setattr(self, total.name, getattr(self, total.name) * kept)
        for group in groups:
            lengths = group.length_leads()
            self.squares += float(group.scores.var()) * len(group.scores)
            self.compared += len(group.scores) - 1
            self.compared_alike += len(group.scores) - len(set(group.outcomes))
            self.length_by_length += lengths.T @ lengths
            self.length_by_score += lengths.T @ group.scores

    @property
    def spread(self) -> float:
        return (self.squares / max(self.compared, 1)) ** 0.5

    def leads(self, group: JudgedGroup) -> Array:
        """Each score's lead over the answers of its outcome, less what length accounts for."""
        leads = group.centred(group.scores)
        slopes = np.linalg.lstsq(self.length_by_length, self.length_by_score, rcond=1e-12)[0]
        for_length = np.zeros(len(leads))
        if not group.unjudged.all():
            for_length[~group.unjudged] = group.part(~group.unjudged).length_leads() @ slopes
        for_length *= self.compared_alike / (self.compared_alike + LENGTH_PRIOR)
        # Scores that tie show no taste for length here, and correcting them would pay for the opposite.
        size = np.linalg.norm(for_length)
        if size > 0:
            for_length *= min(1.0, float(2 * np.linalg.norm(leads) / size))
        return leads - for_length


class Guard:
    """`weight` is what a lead of one usual spread is worth, at full trust and where there is room for it.

    With no checker there is no trust to earn and no outcome to protect, so the bonus is the whole reward.
    """

    def __init__(self, weight: float, provisional_trust: float, has_checker: bool = True) -> None:
        self.weight = weight
        self.has_checker = has_checker
        self.largest_bonus = LARGEST_BONUS if has_checker else max(LARGEST_BONUS, weight * LARGEST_LEAD)
        self.trust = Trust(provisional_trust)
        self.normalizer = ScoreNormalizer()

    def learn(self, groups: Sequence[JudgedGroup]) -> None:
        # The 0 of a blank is ours, and says nothing of the judge.
        scores = [np.where(group.unjudged, np.nan, group.scores) for group in groups]
        self.trust.update([group.outcomes for group in groups], scores)
        known = [group.known_part() for group in groups if group.is_scored]
        self.normalizer.update([group.part(~group.unjudged) for group in known if not group.unjudged.all()])

    def pay(self, group: JudgedGroup, judge_counts: bool = True) -> Array:
        """Give each answer its outcome plus a bonus. The bonus sums to zero within each outcome."""
        known = group.known_part()
        bonus = _limited(known.centred(known.extras), self.largest_bonus)
        if judge_counts and group.is_scored:
            leads = np.clip(self.normalizer.leads(known) / self._spread(group), -LARGEST_LEAD, LARGEST_LEAD)
            bonus += self._belief * _limited(known.centred(self.weight * leads), self.largest_bonus)
        bonus = _limited(_with_unjudged_last(known, bonus), self.largest_bonus)
        paid = known.outcomes + _keeping_signs(known.outcomes, bonus)

        # An answer that could not be graded is neither paid nor punished, and never earns more than a right one.
        neutral = min([paid.mean(), *paid[known.outcomes >= 1]])
        rewards = np.full(len(group.outcomes), neutral)
        rewards[group.known] = paid
        return rewards

    def step_bonus(self, group: JudgedGroup, leads: Array) -> Array:
        """Scale the leads of one completion's steps. They shrink as a whole, so that they still sum to zero."""
        bonus = leads * min(self.weight, self.largest_bonus) * self._belief / self._spread(group)
        return _limited(bonus, self._belief * min(self.weight * LARGEST_LEAD, self.largest_bonus))

    @property
    def _belief(self) -> float:
        return self.trust.value if self.has_checker else 1.0

    def _spread(self, group: JudgedGroup) -> float:
        smallest = SMALLEST_SPREAD if self.has_checker else SMALLEST_SPREAD_UNCHECKED
        return max(self.normalizer.spread, smallest, group.smallest_spread)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "lent": self.trust.lent,
            "right_outcome": self.trust.right_outcome,
            "agreement": asdict(self.trust.agreement),
            "collapse": asdict(self.trust.collapse),
            "normalizer": {name: np.asarray(total).tolist() for name, total in asdict(self.normalizer).items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"this guard's state has format {version}, and this llmv-rl reads up to {FORMAT_VERSION}")
        try:
            state = _from_version_1(state) if version == 1 else state
            agreement, collapse = Agreement(**state["agreement"]), CollapseDetector(**state["collapse"])
            trust = Trust(float(state["lent"]), agreement, collapse, float(state["right_outcome"]))
            totals: dict[str, Any] = {
                total.name: np.array(state["normalizer"][total.name], dtype=float)[()]
                for total in fields(ScoreNormalizer)
            }
        except (KeyError, TypeError) as error:
            raise ValueError(f"this guard's state is damaged ({error!r})") from None
        self.trust, self.normalizer = trust, ScoreNormalizer(**totals)


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 counted only an outcome of 1 as right."""
    right_outcome = 1.0 if state["drought"]["solved"] else 0.0
    return {**state, "collapse": state["drought"], "normalizer": state["habits"], "right_outcome": right_outcome}


def _limited(bonus: Array, largest: float) -> Array:
    size = np.abs(bonus).max()
    return bonus * (largest / size) if size > largest else bonus


def _with_unjudged_last(group: JudgedGroup, bonus: Array) -> Array:
    """A blank is the shortest answer there is, so the correction for length, or a penalty on it, could lift it."""
    if not group.unjudged.any():
        return bonus
    bonus = bonus.copy()
    for index in np.flatnonzero(group.unjudged):
        bonus[index] = bonus[group.outcomes == group.outcomes[index]].min()
    return group.centred(bonus)


def _keeping_signs(outcomes: Array, bonus: Array) -> Array:
    """Shrink each outcome's bonuses until none can pass the next outcome's, or the group's mean."""
    levels = np.unique(outcomes)
    if len(levels) == 1:
        return bonus
    bonus = bonus.copy()
    for level in levels:
        room = np.abs(levels[levels != level] - level).min() / 2
        to_mean = abs(level - outcomes.mean())
        if to_mean > 1e-12:
            room = min(room, to_mean)
        peers = outcomes == level
        bonus[peers] = _limited(bonus[peers], ROOM * room)
    return bonus
