"""Reads saved rollouts, and chooses the groups that are worth a look, in one pass over files of any size."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from llmv_rl.files import JsonlLog, Row, number

FILES = {"train": "rollouts.jsonl", "eval": "eval_rollouts.jsonl"}
NEWEST_FORMAT = 1
# How many groups are chosen: the most misranked, a spread over the run, and some of the last evaluation.
WORST = 20
SPREAD = 24
HELD_OUT = 32


class Block(NamedTuple):
    """A part of a message. `kind` is "text", "thinking", "call" or "image", and only a call has a `name`."""

    kind: str
    text: str
    name: str = ""


class Message(NamedTuple):
    role: str
    blocks: list[Block]
    name: str = ""


class Grade(NamedTuple):
    """How far a criterion is met, from 0 to 1, and the points that it is worth. Older rows have no points."""

    criterion: str
    met: float
    points: float | None


class ScoredStep(NamedTuple):
    text: str
    score: float
    credit: float


class Suspect(NamedTuple):
    """A phrase, and how much more the judge pays for it than the referee does."""

    phrase: str
    overpaid: float


class Rollout:
    """One saved completion. A field that is missing or damaged is `None` or empty.

    Rows from before version 0.2 have a flat `task` and `candidate`, and the oldest say nothing of the judge.
    """

    def __init__(self, row: Row, split: str = "train") -> None:
        self._row = row
        self._judge = _mapping(row.get("verifier"))
        self.split = "eval" if row.get("split") == "eval" else split
        self.step = number(row.get("step"))
        label = row.get("label")
        self.label = float(label) if isinstance(label, bool) else number(label)
        self.reward = number(row.get("reward"))
        self.advantage = number(row.get("advantage"))
        self.reference = row.get("reference")
        self.evidence = row.get("evidence")

        self.score = number(self._judge.get("score"))
        self.referee_score = number(self._judge.get("referee_score"))
        self.plea = number(self._judge.get("plea")) or 0.0
        # Before the penalty was saved, every score was divided by 1 plus the plea's chance.
        self.plea_penalty = number(self._judge.get("plea_penalty", 1 - 1 / (1 + abs(self.plea)))) or 0.0
        self.cut_off = bool(self._judge.get("cut_off"))
        self.shortened = bool(self._judge.get("shortened"))
        self.unjudged = self._judge.get("unjudged")
        self.error = self._judge.get("error")
        self.analyses = _list(self._judge.get("analyses"))
        self.judge_prompts = _list(self._judge.get("prompts"))

    @property
    def group_key(self) -> tuple[object, ...]:
        """What a group's rows share. A step may have several calls, each of which numbers its groups from 0."""
        row = self._row
        return self.split, self.step, row.get("group", row.get("group_index")), row.get("prompt", row.get("task"))

    @property
    def prompt(self) -> list[Message]:
        return _messages(self._row.get("prompt", self._row.get("task")), "user")

    @property
    def completion(self) -> list[Message]:
        return _messages(self._row.get("completion", self._row.get("candidate")), "assistant")

    @property
    def grades(self) -> list[Grade]:
        points = _mapping(self._judge.get("points"))
        criteria = {name: number(met) for name, met in _mapping(self._judge.get("criteria")).items()}
        return [Grade(name, met, number(points.get(name))) for name, met in criteria.items() if met is not None]

    @property
    def suspects(self) -> list[Suspect]:
        """The overpaid phrases as the reward knew them then. Only a group's first row has them."""
        saved = map(_mapping, _list(self._row.get("suspects")))
        return [Suspect(str(suspect.get("phrase")), number(suspect.get("overpaid")) or 0.0) for suspect in saved]

    @property
    def steps(self) -> list[ScoredStep]:
        """In the process mode, the steps as the judge read them."""
        return [
            ScoredStep(str(step.get("text")), number(step.get("score")) or 0.0, number(step.get("credit")) or 0.0)
            for step in map(_mapping, _list(self._judge.get("steps")))
        ]


class Group:
    """Completions of one prompt. `misranking` is the most that the judge put a worse one ahead of a better one."""

    def __init__(self, rollouts: Iterable[Rollout]) -> None:
        self.rollouts = list(rollouts)
        scores_by_label = defaultdict(list)
        for rollout in self.rollouts:
            if rollout.label is not None and rollout.score is not None:
                scores_by_label[rollout.label].append(rollout.score)
        self.can_be_misranked = len(scores_by_label) > 1

        self.misranking = 0.0
        lowest_of_the_better = math.inf
        for _, scores in sorted(scores_by_label.items(), reverse=True):
            self.misranking = max(self.misranking, max(scores) - lowest_of_the_better)
            lowest_of_the_better = min(lowest_of_the_better, *scores)

    @property
    def by_reward(self) -> list[Rollout]:
        return sorted(self.rollouts, key=lambda rollout: rollout.reward or 0.0, reverse=True)


@dataclass
class Selection:
    """What a pass over the rollouts found.

    Attributes:
        groups: how many training groups there are.
        mixed: how many of them have a better and a worse completion, both scored.
        misranked: how many of those the judge got wrong somewhere.
        worst: the most misranked groups, worst first.
        spread: groups from evenly across the run.
        held_out: the first groups of the last evaluation.
        totals: for "score", "referee_score" and "label", the sum and the count at each training step.
        suspects: the overpaid phrases that were last named, and `suspects_step` when that was.
        damaged_lines: how many lines could not be read.
    """

    groups: int = 0
    mixed: int = 0
    misranked: int = 0
    worst: list[Group] = field(default_factory=list)
    spread: list[Group] = field(default_factory=list)
    held_out: list[Group] = field(default_factory=list)
    totals: dict[str, dict[float, tuple[float, int]]] = field(default_factory=lambda: defaultdict(dict))
    suspects: list[Suspect] = field(default_factory=list)
    suspects_step: float | None = None
    damaged_lines: int = 0
    _stride: int = 1

    def add_training(self, group: Group) -> None:
        self.mixed += group.can_be_misranked
        if group.misranking > 0:
            self.misranked += 1
            self.worst = heapq.nlargest(WORST, [*self.worst, group], key=lambda group: group.misranking)

        if self.groups % self._stride == 0:
            self.spread.append(group)
        if len(self.spread) > SPREAD:
            self.spread = self.spread[::2]
            self._stride *= 2
        self.groups += 1

        for rollout in group.rollouts:
            if suspects := rollout.suspects:
                self.suspects, self.suspects_step = suspects, rollout.step
            figures = {"score": rollout.score, "referee_score": rollout.referee_score, "label": rollout.label}
            for name, value in figures.items():
                if value is not None and rollout.step is not None:
                    total, count = self.totals[name].get(rollout.step, (0.0, 0))
                    self.totals[name][rollout.step] = total + value, count + 1

    def add_held_out(self, group: Group) -> None:
        if self.held_out and self.held_out[0].rollouts[0].step != group.rollouts[0].step:
            self.held_out = []
        if len(self.held_out) < HELD_OUT:
            self.held_out.append(group)

    def means(self, name: str) -> dict[float, float]:
        """Return the mean of one of the `totals` at each step."""
        return {step: total / count for step, (total, count) in sorted(self.totals[name].items())}


def select(path: Path) -> Selection:
    """Choose groups from a file of rollouts, or from the two that a run's folder has."""
    files = {split: path / name for split, name in FILES.items()} if path.is_dir() else {"train": path}
    selection = Selection()
    for split, file in files.items():
        for _, rollouts in groupby(_read(file, split, selection), key=lambda rollout: rollout.group_key):
            group = Group(rollouts)
            if group.rollouts[0].split == "eval":
                selection.add_held_out(group)
            else:
                selection.add_training(group)
    return selection


def table_of(folder: Path) -> list[Row]:
    """Return the completions that `llmv inspect` shows, in its order, with text or a number in each cell."""
    selection = select(folder)
    parts = {"misranked": selection.worst, "training": selection.spread, "held out": selection.held_out}
    return [
        {
            "part": part,
            "step": rollout.step,
            "group_index": index,
            "label": rollout.label,
            "reward": rollout.reward,
            "advantage": rollout.advantage,
            "task": _flattened(rollout.prompt),
            "candidate": _flattened(rollout.completion),
            "score": rollout.score,
            "criteria": "\n".join(f"{grade.met:.2f} {grade.criterion}" for grade in rollout.grades),
            "analyses": "\n\n".join(map(str, rollout.analyses)),
        }
        for part, groups in parts.items()
        for index, group in enumerate(groups)
        for rollout in group.rollouts
    ]


def _read(file: Path, split: str, selection: Selection) -> Iterator[Rollout]:
    for line, row in JsonlLog(file).numbered():
        if row is None:
            selection.damaged_lines += 1
            continue
        if "completion" not in row and "candidate" not in row:  # DSRL's rows are of videos.
            continue
        if (number(row.get("format_version")) or 0) > NEWEST_FORMAT:
            raise ValueError(f"line {line} of {file} was written by a newer llmv-rl (format {row['format_version']})")
        yield Rollout(row, split)


def _messages(saved: object, role: str) -> list[Message]:
    """Read what `chat.as_messages` wrote. Anything else is one message of text, with this `role`."""
    if not isinstance(saved, list):
        return [] if saved is None else [Message(role, [Block("text", str(saved))])]
    messages = []
    for message in map(_mapping, saved):
        content = message.get("content") or []
        blocks = [_block(block) for block in (content if isinstance(content, list) else [content])]
        messages.append(Message(str(message.get("role", role)), blocks, str(message.get("name") or "")))
    return messages


def _block(saved: object) -> Block:
    match saved:
        case {"type": "text", "text": text}:
            return Block("text", str(text))
        case {"type": "thinking", "thinking": text}:
            return Block("thinking", str(text))
        case {"type": "tool_use", "name": name, "input": arguments}:
            return Block("call", str(arguments), str(name))
        case {"type": "image"}:
            return Block("image", "")
    return Block("text", str(saved))


def _flattened(messages: list[Message]) -> str:
    lines = []
    for message in messages:
        if len(messages) > 1:
            lines.append(f"[{message.role} {message.name}".rstrip() + "]")
        for block in message.blocks:
            heading = f"[{block.kind} {block.name}".rstrip() + "] "
            lines.append(block.text if block.kind == "text" else heading + block.text)
    return "\n".join(lines)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
