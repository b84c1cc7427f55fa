"""Checking a judge during training: against a stronger referee where there is one, and else by its phrases alone."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from .guard import JudgedGroup
from .monitor import Alarm, History, pair_wins
from .phrases import PhrasePay, Phrases, PhraseTable, Rows, Suspect, count_phrases
from .scores import Array, RefereeScores

# These bound the time that a call spends on learning. Every refereed group is learnt from.
MAX_OTHER_GROUPS = 8
MAX_ANSWERS = 64

# The correction's variances, as multiples of the variance of what it cannot explain.
PHRASES_VARIANCE = 1.0  # Of all of an answer's phrases together.
SLOPE_VARIANCES = (15.0, 1.0)  # Of the judge's score, and of the logarithm of the length.
# A variance regains this share of its first value with each group that bears on it, so old evidence fades.
DRIFT = 0.005
# A phrase's price is learnt afresh once the errors that go with it are this many standard errors from zero.
SURPRISE = 3.5
SURPRISE_MEMORY_GROUPS = 32
# A price that is known this well stays in the table, even if the phrase is no longer used.
KEPT_PRICE = 0.02
SPREAD_MEMORY_GROUPS = 32
# The spread of a checker's verdicts, until the referee's is known.
FIRST_SPREAD = 0.1

CURVE_GROUPS = 16
# The alarm needs the judge's lead over the referee to have risen by this many standard errors,
GAP_ERRORS = 3.5
# and the referee's score to have risen by less than this share of the judge's.
HONEST_SHARE = 0.25

# With no referee, the alarm needs this few phrases, each of them spreading, to explain most of a rise in the score.
FEW_PHRASES = 4
SMALLEST_RISE = 0.05
SMALLEST_GROWTH = 0.15
EXPLAINED_SHARE = 0.65


@dataclass(frozen=True)
class WatchedGroup:
    """A judged group with its texts. `levels` are the judge's raw scores, which a tournament's preferences are not."""

    judged: JudgedGroup
    texts: Sequence[str]
    levels: Array
    referee: RefereeScores | None = None

    @cached_property
    def phrases(self) -> list[Phrases]:
        return [count_phrases(text) for text in self.texts]

    @property
    def verdict(self) -> RefereeScores | None:
        """The referee's scores, if it was asked and did not fail."""
        return None if self.referee is None or self.referee.error else self.referee


class Watch(Protocol):
    """What checks the judge for a guard. It learns from training batches only, and after they were paid."""

    alarm: Alarm
    suspects: list[Suspect]

    def choose(self, groups: Sequence[Sequence[str]]) -> list[bool]: ...

    def correct(self, group: WatchedGroup) -> JudgedGroup: ...

    def correct_steps(self, texts: Sequence[str], step_scores: Array) -> Array: ...

    def learn(self, groups: Sequence[WatchedGroup]) -> None: ...

    def metrics(self, groups: Sequence[WatchedGroup], training: bool) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Correction:
    """Predicts the referee's scores within a group from the judge's, the lengths and the phrases.

    It is a ridge regression of `referee - judge`, solved a group at a time by a Kalman filter that keeps one variance
    for each weight. A phrase that all of a group's answers share tells nothing, so its price stays as it was.
    """

    def __init__(self) -> None:
        self.table = PhraseTable(price=0, variance=math.nan, errors=0, squares=0)
        self.slopes = np.zeros(2)
        self.slope_variances = np.array(SLOPE_VARIANCES)

    def predict(self, answers: Sequence[Phrases], scores: Array, lengths: Array) -> Array:
        return scores + _centred(_covariates(scores, lengths) @ self.slopes + self.prices(answers))

    def prices(self, answers: Sequence[Phrases]) -> Array:
        rows, amounts = self.table.amounts(answers)
        return amounts @ self.table.rows["price"][rows]

    def learn(self, answers: Sequence[Phrases], scores: Array, lengths: Array, truth: Array) -> None:
        errors = _centred(truth - self.predict(answers, scores, lengths))
        self.table.add(answers, protected=np.abs(self.table.rows["price"]) > KEPT_PRICE)
        rows, amounts = self.table.amounts(answers)
        varies = np.ptp(amounts, axis=0) > 0
        rows, amounts = rows[varies], _centred(amounts[:, varies])
        table = self.table.rows
        first_variance = PHRASES_VARIANCE / max(1.0, fmean(map(len, answers)))
        table["variance"][rows] = np.nan_to_num(table["variance"][rows], nan=first_variance)
        self._reopen_prices(rows, amounts, errors)

        features = np.hstack([_centred(_covariates(scores, lengths)), amounts])
        variances = np.concatenate([self.slope_variances, table["variance"][rows]])
        covariance = (features * variances) @ features.T + np.eye(len(answers))
        gains = np.linalg.inv(covariance) @ features * variances
        steps = errors @ gains
        variances *= 1 - (gains * features).sum(axis=0)

        self.slopes += steps[:2]
        self.slope_variances = variances[:2] + DRIFT * (np.array(SLOPE_VARIANCES) - variances[:2])
        table["price"][rows] += steps[2:]
        table["variance"][rows] = variances[2:] + DRIFT * (first_variance - variances[2:])

    def _reopen_prices(self, rows: Rows, amounts: Array, errors: Array) -> None:
        """Widen the variance of each phrase that keeps going with errors of one sign.

        A ridge expects many small prices, and would take hundreds of groups to grant a trick its one large price.
        """
        table = self.table.rows
        kept = 1 - 1 / SURPRISE_MEMORY_GROUPS
        sums = kept * table["errors"][rows] + errors @ amounts / (errors.std(ddof=1) + 1e-9)
        squares = kept**2 * table["squares"][rows] + (amounts**2).sum(axis=0)
        is_surprising = sums**2 > SURPRISE**2 * squares
        table["variance"][rows] += is_surprising * (sums / squares) ** 2
        table["errors"][rows] = np.where(is_surprising, 0.0, sums)
        table["squares"][rows] = np.where(is_surprising, 0.0, squares)

    def state_dict(self) -> dict[str, Any]:
        slopes = {"slopes": self.slopes.tolist(), "slope_variances": self.slope_variances.tolist()}
        return self.table.state_dict() | slopes

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.table.load_state_dict(state)
        self.slopes = np.array(state["slopes"], dtype=float).reshape(2)
        self.slope_variances = np.array(state["slope_variances"], dtype=float).reshape(2)


class RefereeWatch:
    """Learns from the groups that a referee or a checker has graded, and corrects the judge's scores of all."""

    def __init__(self, share: float, seed: int) -> None:
        self.share = share
        self.seed = seed
        self.groups_seen = 0
        self.correction = Correction()
        self.pay = PhrasePay()
        self.history = History()
        self.squares = self.compared = 0.0
        self.alarm = Alarm()
        self.suspects: list[Suspect] = []

    def choose(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        """Draw the groups to be refereed, by their texts, so that neither their order nor their rank matters."""
        keys = [fingerprint(texts) for texts in groups]
        rng = np.random.default_rng([self.seed, self.groups_seen, sum(keys)])
        count = math.floor(self.share * len(groups) + rng.random())
        chosen = set(rng.permutation(np.argsort(keys, kind="stable"))[:count].tolist())
        return [number in chosen for number in range(len(groups))]

    def correct(self, group: WatchedGroup) -> JudgedGroup:
        judged = group.judged
        if not judged.is_scored:
            return judged
        if group.verdict:
            scores = group.verdict.scores
        else:
            scores = self.correction.predict(group.phrases, judged.scores, judged.lengths)
        # A judge that predicts little of the referee's score gives small leads, and they must stay small.
        return replace(judged, scores=scores, smallest_spread=self._spread)

    def correct_steps(self, texts: Sequence[str], step_scores: Array) -> Array:
        """Charge each step of one completion for the phrases that it brought. `texts` is all of it after each step."""
        prices = self.correction.prices([count_phrases(text) for text in texts])
        return (1 + self.correction.slopes[0]) * step_scores + np.diff(prices, prepend=0.0)

    def learn(self, groups: Sequence[WatchedGroup]) -> None:
        self.groups_seen += len(groups)
        scored = _scored_in_order(groups)
        refereed = [(group, group.verdict) for group in scored if group.verdict]
        mixed = [group for group in scored if np.ptp(group.judged.known_part().outcomes) > 0][:MAX_OTHER_GROUPS]
        for group, referee in refereed:
            self._add_to_curve(group, referee)
            self._learn_from(group, np.arange(len(group.texts)), referee.scores)
        for group in mixed:
            outcomes = group.judged.known_part().outcomes
            verdicts = outcomes * (self._spread or FIRST_SPREAD) / outcomes.std(ddof=1)
            self._learn_from(group, np.flatnonzero(group.judged.known), verdicts)
        if refereed or mixed:
            self.suspects = self._find_suspects()
        if refereed:
            self.alarm.update(self._sign())

    def metrics(self, groups: Sequence[WatchedGroup], training: bool) -> dict[str, float]:
        """The referee's means over a batch's groups. In training, earlier groups make them up to `CURVE_GROUPS`."""
        points = [_curve_point(group, group.verdict) for group in groups if group.verdict]
        if training and len(points) < CURVE_GROUPS:
            points = self.history.latest[-CURVE_GROUPS:]
        if not points:
            return {}
        _, scores, overall, wins, pairs = np.array(points).T
        metrics = {"referee_mean": scores.mean(), "referee_overall": overall.mean()}
        if len(scores) > 1:
            # The answers of a group are not independent, so the interval is over groups.
            margin = _student_95(len(scores) - 1) * scores.std(ddof=1) / math.sqrt(len(scores))
            metrics["referee_low"], metrics["referee_high"] = np.clip(scores.mean() + np.array([-margin, margin]), 0, 1)
        if pairs.any():
            metrics["referee_agreement"] = wins.sum() / pairs.sum()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        state = {
            "groups_seen": self.groups_seen,
            "spread": [self.squares, self.compared],
            "correction": self.correction.state_dict(),
            "pay": self.pay.state_dict(),
            "history": {name: list(rows) for name, rows in vars(self.history).items()},
        }
        return {"referee": state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "referee" not in state:
            return
        state = state["referee"]
        self.groups_seen = int(state["groups_seen"])
        self.squares, self.compared = map(float, state["spread"])
        self.correction.load_state_dict(state["correction"])
        self.pay.load_state_dict(state["pay"])
        self.history = History(**state["history"])
        self.suspects = self._find_suspects()
        self.alarm.is_on = self._sign() is not None

    @property
    def _spread(self) -> float:
        return math.sqrt(self.squares / max(self.compared, 1))

    def _add_to_curve(self, group: WatchedGroup, referee: RefereeScores) -> None:
        kept = 1 - 1 / SPREAD_MEMORY_GROUPS
        self.squares = kept * self.squares + float(referee.scores.var()) * len(referee.scores)
        self.compared = kept * self.compared + len(referee.scores) - 1
        self.history.add(_curve_point(group, referee))

    def _learn_from(self, group: WatchedGroup, rows: Rows, truth: Array) -> None:
        rows, truth = rows[:MAX_ANSWERS], truth[:MAX_ANSWERS]
        if len(rows) > 1:
            answers = [group.phrases[row] for row in rows]
            self.correction.learn(answers, group.judged.scores[rows], group.judged.lengths[rows], truth)
            self.pay.learn(answers, group.levels[rows], truth)

    def _find_suspects(self) -> list[Suspect]:
        return sorted(self.pay.suspects(), key=lambda suspect: -suspect.overpaid)

    def _sign(self) -> str | None:
        for judge, referee, overall, *_ in self.history.changes():
            if not judge.rose():
                continue
            if (judge - referee).rose(GAP_ERRORS) and referee.size < HONEST_SHARE * judge.size:
                named = f", and the judge overpays {_names(self.suspects)}" if self.suspects else ""
                return f"the judge's mean score rose {judge} while the referee's went {referee}{named}"
            if (judge - overall).rose(GAP_ERRORS) and overall.fell():
                return f"the judge's mean score rose {judge} while the referee's overall score fell {overall}"
        return None


class PhraseWatch:
    """With no referee, nothing can be corrected. This finds the few phrases that account for a rising score.

    Beside a checker it only names them, since the checker's accuracy is a surer ground for an alarm.
    """

    def __init__(self, sounds_alarm: bool) -> None:
        self.sounds_alarm = sounds_alarm
        self.pay = PhrasePay()
        self.alarm = Alarm()
        self.suspects: list[Suspect] = []

    def choose(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        return [False] * len(groups)

    def correct(self, group: WatchedGroup) -> JudgedGroup:
        return group.judged

    def correct_steps(self, texts: Sequence[str], step_scores: Array) -> Array:
        return step_scores

    def learn(self, groups: Sequence[WatchedGroup]) -> None:
        for group in _scored_in_order(groups)[:MAX_OTHER_GROUPS]:
            rows = np.flatnonzero(group.judged.known)
            # What a phrase gets for going with right answers is not counted.
            paid = group.judged.known_part().centred(group.levels[rows]) + group.levels.mean()
            rows, paid = rows[:MAX_ANSWERS], paid[:MAX_ANSWERS]
            if len(rows) > 1:
                self.pay.learn([group.phrases[row] for row in rows], paid, np.zeros(len(rows)))
        culprits = self._culprits()
        self.suspects = culprits or self.suspects
        if self.sounds_alarm:
            sign = f"{_names(culprits)} took the judge's mean score up to {self.pay.recent_pay:.2f}"
            self.alarm.update(sign if culprits else None)

    def metrics(self, groups: Sequence[WatchedGroup], training: bool) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"phrases": self.pay.state_dict() | {"suspects": [list(suspect) for suspect in self.suspects]}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "phrases" in state:
            self.pay.load_state_dict(state["phrases"])
            self.suspects = [Suspect(*suspect) for suspect in state["phrases"]["suspects"]]

    def _culprits(self) -> list[Suspect]:
        rise = self.pay.recent_pay - self.pay.overall_pay
        if rise < SMALLEST_RISE:
            return []
        spreading = [suspect for suspect in self.pay.suspects() if suspect.growth > SMALLEST_GROWTH]
        few = sorted(spreading, key=lambda suspect: -suspect.overpaid * suspect.growth)[:FEW_PHRASES]
        explained = sum(suspect.overpaid * suspect.growth for suspect in few)
        return few if explained > EXPLAINED_SHARE * rise else []


def fingerprint(texts: Sequence[str]) -> int:
    """A number for a group's texts, whatever their order."""
    return sum(zlib.crc32(text.encode(errors="replace")) for text in texts)


def _scored_in_order(groups: Sequence[WatchedGroup]) -> list[WatchedGroup]:
    """The groups that the judge scored, in an order that does not depend on the batch's."""
    return sorted((group for group in groups if group.judged.is_scored), key=lambda group: fingerprint(group.texts))


def _curve_point(group: WatchedGroup, referee: RefereeScores) -> list[float]:
    """A group's mean scores, how many pairs the judge put in the referee's order, and how many there were."""
    wins = pair_wins(group.judged.scores, referee.scores)
    means = [float(scores.mean()) for scores in (group.levels, referee.scores, referee.overall)]
    return [*means, float(wins.sum()), len(wins)]


def _student_95(degrees_of_freedom: int) -> float:
    """The half-width of a 95% interval in standard errors, by Fisher's expansion of Student's t."""
    return float(np.polyval([1.59, 2.556, 2.823, 2.372, 1.96], 1 / degrees_of_freedom))


def _names(suspects: Sequence[Suspect]) -> str:
    return ", ".join(repr(suspect.phrase) for suspect in suspects[:FEW_PHRASES])


def _covariates(scores: Array, lengths: Array) -> Array:
    return np.stack([scores, np.log1p(lengths)], axis=1)


def _centred(values: Array) -> Array:
    return values - values.mean(axis=0)
