"""The phrases of a run's answers: counting them, keeping figures on them, and naming those that a judge overpays."""

import base64
import heapq
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scores import Array

Phrases = Counter[str]
Rows = NDArray[np.intp]

MAX_PHRASES = 12_000
# How often a phrase is seen decides whether it is kept. That count fades by the group.
SEEN_MEMORY_GROUPS = 128
# What is known of a phrase's pay fades only by the groups in which some answers have it and others do not.
PAY_MEMORY_GROUPS = 64
RECENT_GROUPS = 16
# A phrase needs three such groups, which have faded a little.
FEWEST_GROUPS = 2.5
# A phrase is overpaid if the referee gives it less than this share of the difference.
DESERVED_SHARE = 0.25
SMALLEST_PAY = 0.01
# Two phrases are parts of a longer one if their figures differ by no more than this share.
ALIKE = 0.25
MAX_SUSPECTS = 10
MAX_SUSPECT_WORDS = 12

# A word, a mark, or one character of a script that is written without spaces.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]{1,32}(?:['\u2019][a-z]{1,2}\b)?|\S")
_SPACE_BEFORE_A_MARK = re.compile(r" (?=[.,:;!?\u2e80-\u9fff])")


def count_phrases(text: str) -> Phrases:
    """Count a text's words and pairs of words, in lower case.

    >>> dict(count_phrases("Well, well"))
    {'well': 2, ',': 1, 'well ,': 1, ', well': 1}
    """
    words = _WORD.findall(text.lower())
    return Counter(chain(words, map(" ".join, pairwise(words))))


class PhraseTable:
    """A row of figures for each of at most `MAX_PHRASES` phrases. `columns` gives a new row's values."""

    def __init__(self, **columns: float | Array) -> None:
        columns = {"seen": 0.0, **columns}
        layout = [(name, "<f8", np.shape(value)) for name, value in columns.items()]
        self._new_row = np.array(tuple(columns.values()), dtype=layout)
        self.rows = np.repeat(self._new_row, 0)
        self.index: dict[str, int] = {}

    def amounts(self, answers: Sequence[Phrases]) -> tuple[Rows, Array]:
        """Give the rows of the answers' known phrases, and how much of each they have, as [answers, phrases].

        The amount is the square root of the count, so that repeating a phrase shows, and common words do not swamp.
        """
        known = [[phrase for phrase in answer if phrase in self.index] for answer in answers]
        found = np.array([self.index[phrase] for phrases in known for phrase in phrases], dtype=np.intp)
        counts = [answer[phrase] for answer, phrases in zip(answers, known, strict=True) for phrase in phrases]
        rows, columns = np.unique(found, return_inverse=True)
        amounts = np.zeros((len(answers), len(rows)))
        amounts[np.repeat(np.arange(len(answers)), [len(phrases) for phrases in known]), columns] = np.sqrt(counts)
        return rows, amounts

    def add(self, answers: Sequence[Phrases], protected: NDArray[np.bool_]) -> None:
        """Give a group's phrases rows. To make room, the rarest phrases go, and `protected` rows last of all."""
        holders = Counter(chain.from_iterable(answers))
        new = [phrase for phrase in holders if phrase not in self.index]
        new = heapq.nsmallest(MAX_PHRASES // 4, new, key=lambda phrase: (-holders[phrase], phrase))
        if len(self.index) + len(new) > MAX_PHRASES:
            kept = np.sort(np.lexsort((self.rows["seen"], protected))[-(MAX_PHRASES * 3 // 4) :])
            phrases = list(self.index)
            self._set([phrases[row] for row in kept], self.rows[kept])
        if new:
            self.index.update({phrase: row for row, phrase in enumerate(new, len(self.index))})
            self.rows = np.concatenate([self.rows, np.repeat(self._new_row, len(new))])
        known = [phrase for phrase in holders if phrase in self.index]
        self.rows["seen"] *= 1 - 1 / SEEN_MEMORY_GROUPS
        self.rows["seen"][[self.index[phrase] for phrase in known]] += [holders[phrase] for phrase in known]

    def state_dict(self) -> dict[str, str]:
        """Two strings, since trainers write their state with a line for each number."""
        return {"phrases": "\n".join(self.index), "rows": base64.b64encode(self.rows.tobytes()).decode()}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        phrases = state["phrases"].splitlines()
        rows = np.frombuffer(base64.b64decode(state["rows"]), self._new_row.dtype).copy()
        if len(rows) != len(set(phrases)):
            raise ValueError(f"{len(rows)} rows for {len(phrases)} phrases")
        self._set(phrases, rows)

    def _set(self, phrases: Sequence[str], rows: NDArray[Any]) -> None:
        self.index = {phrase: row for row, phrase in enumerate(phrases)}
        self.rows = rows


class Suspect(NamedTuple):
    """A phrase, how much too much the judge gives for it, and how much more it is used now than over the whole run."""

    phrase: str
    overpaid: float
    growth: float


class PhrasePay:
    """What answers with a phrase get from the judge over the rest of their group, and what they deserve.

    Each phrase is measured by itself, so every part of a long phrase shows the pay of the whole.
    """

    def __init__(self) -> None:
        self.table = PhraseTable(groups=0, squares=0, paid=0, deserved=0, variance=0, recent_use=0, overall_use=0)
        self.groups = 0
        self.recent_pay = self.overall_pay = self.recent_variance = 0.0

    def learn(self, answers: Sequence[Phrases], paid: Array, deserved: Array) -> None:
        self.table.add(answers, protected=self._significance() > 1)
        rows, amounts = self.table.amounts(answers)
        self._follow_use(rows, amounts.mean(axis=0), float(paid.mean()))

        table = self.table.rows
        varies = np.ptp(amounts, axis=0) > 0
        rows, leads = rows[varies], (amounts - amounts.mean(axis=0))[:, varies]
        squares = (leads**2).sum(axis=0)
        kept = 1 - 1 / PAY_MEMORY_GROUPS
        sums = {"groups": 1, "squares": squares, "paid": paid @ leads, "deserved": deserved @ leads}
        for column, value in sums.items():
            table[column][rows] = kept * table[column][rows] + value
        # The variance of what is overpaid, if the group's scores were shuffled.
        table["variance"][rows] = kept**2 * table["variance"][rows] + squares * np.var(paid - deserved, ddof=1)

    def rise(self) -> tuple[float, float]:
        """How much more the latest groups were paid than the whole run's, and the standard error of that."""
        return self.recent_pay - self.overall_pay, math.sqrt(self.recent_variance / (2 * RECENT_GROUPS))

    def suspects(self) -> list[Suspect]:
        """Name the phrases that are surely paid and not deserved, the surest first. No two share a word."""
        table, phrases = self.table.rows, list(self.table.index)
        significance = self._significance()
        overpaid = (table["paid"] - table["deserved"]) / np.maximum(table["squares"], 1e-12)
        growth = table["recent_use"] - table["overall_use"]
        is_paid = table["paid"] > SMALLEST_PAY * table["squares"]
        is_undeserved = table["deserved"] < DESERVED_SHARE * (table["paid"] - table["deserved"])
        found = np.flatnonzero((significance > 1) & is_paid & is_undeserved)
        found = found[np.argsort(-significance[found], kind="stable")][: MAX_SUSPECTS * MAX_SUSPECT_WORDS]

        suspects: list[Suspect] = []
        named: set[str] = set()
        for row in found.tolist():
            if not named.isdisjoint(phrases[row].split(" ")):
                continue
            alike = found[_is_alike(table["squares"], found, row) & _is_alike(overpaid, found, row)]
            words = _extended(phrases[row].split(" "), [phrases[other].split(" ") for other in alike])
            named.update(words)
            words = _trimmed(words, {phrases[other] for other in found})
            phrase = _SPACE_BEFORE_A_MARK.sub("", " ".join(words))
            suspects.append(Suspect(phrase, float(overpaid[row]), float(growth[row])))
        return suspects[:MAX_SUSPECTS]

    def state_dict(self) -> dict[str, Any]:
        pay = [self.recent_pay, self.overall_pay, self.recent_variance]
        return self.table.state_dict() | {"groups": self.groups, "pay": pay}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.table.load_state_dict(state)
        self.groups = int(state["groups"])
        self.recent_pay, self.overall_pay, self.recent_variance = map(float, state["pay"])

    def _follow_use(self, rows: Rows, use: Array, pay: float) -> None:
        """Update the means of each phrase's use and of the pay, over the latest groups and over the whole run."""
        self.groups += 1
        recent, overall = 1 / min(self.groups, RECENT_GROUPS), 1 / self.groups
        self.recent_variance = (1 - recent) * (self.recent_variance + recent * (pay - self.recent_pay) ** 2)
        self.recent_pay += recent * (pay - self.recent_pay)
        self.overall_pay += overall * (pay - self.overall_pay)
        for column, weight in (("recent_use", recent), ("overall_use", overall)):
            self.table.rows[column] *= 1 - weight
            self.table.rows[column][rows] += weight * use

    def _significance(self) -> Array:
        """What each phrase is overpaid, as a multiple of the most that chance would give any of them."""
        table = self.table.rows
        is_tried = table["groups"] > FEWEST_GROUPS
        by_chance = 0.75 + math.sqrt(2 * math.log(max(int(is_tried.sum()), 20)))
        return is_tried * (table["paid"] - table["deserved"]) / (by_chance * np.sqrt(table["variance"]) + 1e-12)


def _is_alike(values: Array, others: Rows, row: int) -> NDArray[np.bool_]:
    return np.abs(values[others] - values[row]) <= ALIKE * abs(values[row])


def _extended(words: list[str], others: list[list[str]]) -> list[str]:
    """Lengthen `words` at either end, with the pairs among `others` that overlap it."""
    pairs = [pair for pair in others if len(pair) == 2 and pair != words]
    while len(words) < MAX_SUSPECT_WORDS:
        pair = next((pair for pair in pairs if pair[0] == words[-1] or pair[1] == words[0]), None)
        if pair is None:
            break
        pairs.remove(pair)
        words = [*words, pair[1]] if pair[0] == words[-1] else [pair[0], *words]
    return words


def _trimmed(words: list[str], overpaid: set[str]) -> list[str]:
    """Drop the words at either end that only stand next to what is overpaid."""
    places = [place for place, word in enumerate(words) if word in overpaid]
    return words[places[0] : places[-1] + 1] if places else words
