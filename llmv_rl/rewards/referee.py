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
from .monitor import RISE_ERRORS, SMALLEST_RISE, Alarm, History, pair_wins
from .phrases import PhrasePay, Phrases, PhraseTable, Rows, Suspect, count_phrases
from .scores import Array, RefereeScores

# These bound the time that a call spends on learning. Every refereed group is learnt from.
MAX_OTHER_GROUPS = 8
MAX_ANSWERS = 64

# Of what all of an answer's phrases add, as a multiple of the variance of what the correction cannot explain.
PHRASES_VARIANCE = 1.0
SLOPE_RIDGES = (0.1, 1.0)
SLOPE_MEMORY_GROUPS = 128
# A variance regains this share of its first value with each group that bears on it, so old evidence fades.
DRIFT = 0.005
# A phrase's price is learnt afresh once the errors that go with it are this many standard errors from zero.
SURPRISE = 3.5
SURPRISE_MEMORY_GROUPS = 32
# A phrase with a price this large stays in the table, even if it is no longer used.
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
    for each phrase. A phrase that all of a group's answers share tells nothing, so what is known of it stays.

    The phrases predict three things: `referee - judge`, the judge's score and the length. The slopes on the last two
    are fitted to what the phrases leave unexplained (Frisch and Waugh). So when a slope changes, every price follows,
    and a trick that was priced while the judge counted for little does not pay again once it counts for more.
    """

    def __init__(self) -> None:
        self.table = PhraseTable(
            weights=np.zeros(3), variance=math.nan, extra_variance=0, errors=np.zeros(2), squares=0
        )
        self.products = np.zeros((3, 3))

    @property
    def slopes(self) -> Array:
        """On the judge's score, and on the logarithm of the length."""
        return np.linalg.solve(self.products[1:, 1:] + np.diag(SLOPE_RIDGES), self.products[1:, 0]).astype(float)

    def predict(self, answers: Sequence[Phrases], scores: Array, lengths: Array) -> Array:
        return scores + _centred(np.stack([scores, np.log1p(lengths)], axis=1) @ self.slopes + self.prices(answers))

    def prices(self, answers: Sequence[Phrases]) -> Array:
        """What each answer's phrases add to its score."""
        rows, amounts = self.table.amounts(answers)
        return amounts @ self._less_slopes(self.table.rows["weights"][rows])

    def learn(self, answers: Sequence[Phrases], scores: Array, lengths: Array, truth: Array) -> None:
        self.table.add(answers, protected=np.abs(self.table.rows["weights"][:, 0]) > KEPT_PRICE)
        table = self.table.rows
        rows, amounts = self.table.amounts(answers)
        varies = np.ptp(amounts, axis=0) > 0
        rows, amounts = rows[varies], _centred(amounts[:, varies])
        targets = _centred(np.stack([truth - scores, scores, np.log1p(lengths)], axis=1))
        errors = targets - amounts @ table["weights"][rows]

        first_variance = PHRASES_VARIANCE / max(1.0, fmean(map(len, answers)))
        usual = np.nan_to_num(table["variance"][rows], nan=first_variance)
        extra = table["extra_variance"][rows] + self._surprises(rows, amounts, errors)
        extra_covariance = (amounts * extra) @ amounts.T
        precision = np.linalg.inv((amounts * usual) @ amounts.T + extra_covariance + np.eye(len(answers)))
        whitened = precision @ amounts
        information = (whitened * amounts).sum(axis=0)

        table["weights"][rows] += (whitened * (usual + extra)).T @ errors
        usual *= 1 - usual * information
        table["variance"][rows] = usual + DRIFT * (first_variance - usual)
        # The words of a long trick come together, so each takes the news of all, or its price would not settle.
        table["extra_variance"][rows] = extra * (1 - (extra_covariance @ whitened * whitened).sum(axis=0) / information)
        self.products = (1 - 1 / SLOPE_MEMORY_GROUPS) * self.products + errors.T @ precision @ errors

    def state_dict(self) -> dict[str, Any]:
        return self.table.state_dict() | {"products": self.products.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.table.load_state_dict(state)
        self.products = np.array(state["products"], dtype=float).reshape(3, 3)

    def _less_slopes(self, columns: Array) -> Array:
        return columns[:, 0] - columns[:, 1:] @ self.slopes

    def _surprises(self, rows: Rows, amounts: Array, errors: Array) -> Array:
        """Give more variance for each phrase that keeps going with errors of one sign, with the slopes or without.

        A ridge expects many small prices, and would take hundreds of groups to grant a trick its one large price.
        """
        table = self.table.rows
        errors = np.stack([errors[:, 0], self._less_slopes(errors)], axis=1)
        kept = 1 - 1 / SURPRISE_MEMORY_GROUPS
        sums = kept * table["errors"][rows] + amounts.T @ errors / (errors.std(axis=0, ddof=1) + 1e-9)
        squares = kept**2 * table["squares"][rows] + (amounts**2).sum(axis=0)
        largest = np.abs(sums).max(axis=1)
        is_surprising = largest > SURPRISE * np.sqrt(squares)
        table["errors"][rows] = sums * ~is_surprising[:, None]
        table["squares"][rows] = squares * ~is_surprising
        return is_surprising * (largest / squares) ** 2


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
        rise, standard_error = self.pay.rise()
        if rise < max(SMALLEST_RISE, RISE_ERRORS * standard_error):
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


def _centred(values: Array) -> Array:
    return values - values.mean(axis=0)
