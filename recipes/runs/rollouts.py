"""The groups of a run's saved rollouts that are worth a look, chosen in one pass over files of any size."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from .folder import StepLog

FILES = {"train": "rollouts.jsonl", "eval": "eval_rollouts.jsonl"}
WORST, SPREAD, HELD_OUT = 20, 24, 32

Row = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """Rows of the first release have only a task, a candidate, a label and a reference."""

    split: str
    rows: list[Row]

    @property
    def misranking(self) -> float:
        """The most that the verifier put a worse completion ahead of a better one."""
        known = [(number(row.get("label")), number(why(row).get("score"))) for row in self.rows]
        lowest_of_better, lead = math.inf, 0.0
        ordered = sorted(((label, score) for label, score in known if None not in (label, score)), reverse=True)
        for _, alike in groupby(ordered, key=lambda each: each[0]):
            scores: list[Any] = [score for _, score in alike]
            lead, lowest_of_better = max(lead, scores[0] - lowest_of_better), min(lowest_of_better, scores[-1])
        return lead


@dataclass
class Selection:
    """`worst` is sorted, worst first. `spread` lies evenly over the run, and `held_out` is from the last evaluation."""

    groups: int = 0
    misranked: int = 0
    worst: list[Group] = field(default_factory=list)
    spread: list[Group] = field(default_factory=list)
    held_out: list[Group] = field(default_factory=list)


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def why(row: Row) -> Row:
    """What the verifier said of a row."""
    return row["verifier"] if isinstance(row.get("verifier"), dict) else {}


def select(folder: Path) -> Selection:
    found, stride = Selection(), 1
    for group in _groups(folder, "train"):
        if group.misranking > 0:
            found.misranked += 1
            found.worst = heapq.nlargest(WORST, [*found.worst, group], key=lambda each: each.misranking)
        if found.groups % stride == 0:
            found.spread.append(group)
        if len(found.spread) > SPREAD:
            found.spread, stride = found.spread[::2], 2 * stride
        found.groups += 1
    for group in _groups(folder, "eval"):
        if found.held_out and found.held_out[0].rows[0]["step"] != group.rows[0]["step"]:
            found.held_out = []
        found.held_out += [group] * (len(found.held_out) < HELD_OUT)
    return found


def table_of(folder: Path) -> list[Row]:
    """The rows that `llmv inspect` shows, in its order, with text or a number in each cell."""
    found = select(folder)
    parts = {"misranked": found.worst, "training": found.spread, "held out": found.held_out}
    return [
        {
            "part": part,
            **{name: number(row.get(name)) for name in ("step", "group_index", "label", "reward", "advantage")},
            **{name: str(row.get(name)) for name in ("task", "candidate")},
            "score": number(why(row).get("score")),
            "criteria": "\n".join(f"{met:.2f} {name}" for name, met in why(row).get("criteria", {}).items()),
            "analyses": "\n\n".join(why(row).get("analyses", ())),
        }
        for part, groups in parts.items()
        for group in groups
        for row in group.rows
    ]


def _groups(folder: Path, split: str) -> Iterator[Group]:
    rows = (row for row in StepLog(folder / FILES[split]) if "candidate" in row)
    for _, group in groupby(rows, key=lambda row: (row["step"], row.get("group_index", row.get("task")))):
        yield Group(split, list(group))
