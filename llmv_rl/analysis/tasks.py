"""A file or folder of candidates, grouped by task: text, chat messages, lists of steps or videos."""

import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..completions import chat
from ..completions.transcripts import as_chat
from ..criteria import Criteria
from ..rubrics import USUAL_COLUMNS, evidence_of, rubric_of
from ..stored_repr import stored_repr
from ..tables import SUFFIXES, Columns, Required, Row, parse_cell, read_rows
from ..trajectory import Attempt, Step
from .layouts import COLUMNS as COLUMNS
from .layouts import CONTENTS, Entry, columns_to_read, entries_of
from .video import check_video, sample_video

MAX_CANDIDATES = 1024
MAX_STEPS = 2000
LABELS = {
    **dict.fromkeys(["true", "t", "1", "yes", "y", "correct", "right", "pass", "passed", "success"], True),
    **dict.fromkeys(["false", "f", "0", "-1", "no", "n", "incorrect", "wrong", "fail", "failed", "failure"], False),
}
# The first that matches anything is read: agents' runs in the paper's authors' two layouts, TRL's dumps, any table.
_FILES_IN_A_FOLDER = ("**/*_trajectory.json", "**/data_cache*.json", "**/completions_*.parquet", "*")


@dataclass(frozen=True, repr=False)
class Candidate:
    """`stepwise` says that its progress can be scored. `first_error` counts steps from 0.

    Where a file's labels are graded, `grade` runs from 0 for its lowest to 1 for its highest, which alone is right.
    """

    place: str
    content: tuple[str, ...] | Path
    stepwise: bool = False
    label: bool | None = None
    first_error: int | None = None
    as_given: Any = None
    grade: float | None = field(default=None, repr=False)  # The repr is part of stored keys.
    evidence: str | None = None

    def __repr__(self) -> str:
        return stored_repr(self, first=6)

    def steps(self, frames: int, keep_thinking: bool = False) -> tuple[Step, ...]:
        if keep_thinking and self.as_given is not None:
            return tuple(chat.completion_steps(self.as_given, keep_thinking))
        if isinstance(self.content, Path):
            return tuple((frame,) for frame in sample_video(self.content, frames).values())
        return self.content

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else "\n\n".join(self.content)


@dataclass(repr=False)
class Task:
    text: str
    reference: str | None = None
    candidates: list[Candidate] = field(default_factory=list)
    by_an_agent: bool = field(default=False, repr=False)  # The repr is part of stored keys.
    criteria: Criteria | None = None

    def __repr__(self) -> str:
        return stored_repr(self, first=3)

    @property
    def outcomes(self) -> list[float]:
        return [float(bool(each.label)) if each.grade is None else each.grade for each in self.candidates]

    @property
    def has_pair(self) -> bool:
        return len(set(self.outcomes)) > 1

    @property
    def is_graded(self) -> bool:
        return any(candidate.grade is not None for candidate in self.candidates)

    @property
    def has_videos(self) -> bool:
        return any(isinstance(candidate.content, Path) for candidate in self.candidates)

    def attempts(self, frames: int, use_reference: bool, keep_thinking: bool = False) -> list[Attempt]:
        reference = self.reference if use_reference else None
        return [
            Attempt(self.text, each.steps(frames, keep_thinking), reference, self.criteria, each.evidence)
            for each in self.candidates
        ]


def read_tasks(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    labelled: bool = True,
    pass_score: float | None = None,
) -> list[Task]:
    """Read a JSONL, JSON, CSV or Parquet file, or a folder of them. A bad row raises, naming itself.

    `columns` maps our names to the file's, as in `{"label": "passed"}`. Video paths are relative to the file.
    Labels may be grades, of which a higher is better. With `pass_score`, those of at least that are right instead.
    """
    path = Path(path).expanduser()
    tasks: dict[tuple[str, str], Task] = {}
    faults: list[str] = []
    remarks: dict[str, list[str]] = {}
    named = columns or {}
    for folder, row in _rows(path, *columns_to_read(named, labelled)):
        place = row.place
        for name in (each for each in row.record if "criteria" not in named and each.strip().lower() in USUAL_COLUMNS):
            remarks.setdefault(f"rows have {name!r}, which is used only with --criteria-column", []).append(place)
        try:
            for entry in entries_of(row, labelled):
                place = entry.place
                if entry.remark:
                    remarks.setdefault(entry.remark, []).append(place)
                if entry.values:
                    label, grade = _label(entry.values.get("label"), pass_score) if labelled else (None, None)
                    evidence = evidence_of(entry.values.get("evidence")) if "evidence" in named else None
                    _add(tasks, entry, replace(_candidate(entry, folder, label), grade=grade, evidence=evidence))
        except ValueError as error:
            faults.append(f"{place}: {error}")
    if faults:
        more = f"; and {len(faults) - 3:,} more bad rows" if len(faults) > 3 else ""
        raise ValueError(f"{path}, {'; '.join(faults[:3])}{more}")
    _settle_grades(list(tasks.values()), path)
    for (name, _), task in tasks.items():
        if both := next((each for each in task.candidates if each.label and each.first_error is not None), None):
            raise ValueError(f"{path}, {both.place}: a right candidate cannot have a first_error")
        if not task.text:
            task.text = name
            remarks.setdefault("tasks whose runs hold no instruction are known only by name", []).append(name)
    for remark, places in remarks.items():
        warnings.warn(f"in {path}, {remark} ({len(places):,}; the first is {places[0]})", stacklevel=2)
    if "criteria" in named and (lacking := sum(task.criteria is None for task in tasks.values())):
        warnings.warn(f"in {path}, {lacking:,} tasks have no criteria, and get the verifier's own", stacklevel=2)
    if not tasks:
        raise ValueError(f"{path} has no rows")
    if not any(str(candidate).strip() for task in tasks.values() for candidate in task.candidates):
        raise ValueError(f"every candidate in {path} is empty; name the column that has them with --candidate-column")
    return list(tasks.values())


def require_references(tasks: list[Task]) -> None:
    if lacking := next((task for task in tasks if task.reference is None), None):
        raise ValueError(f"the reference was asked for, but the task at {lacking.candidates[0].place} has none")


def _rows(path: Path, columns: Columns, required: Required) -> Iterator[tuple[Path, Row]]:
    """Each row, with the folder that its video's path starts from."""
    if not path.is_dir():
        yield from ((path.parent, row) for row in read_rows(path, columns, required))
        return
    found = (
        [file for file in path.glob(pattern) if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")]
        for pattern in _FILES_IN_A_FOLDER
    )
    if not (files := next(filter(None, found), None)):
        raise ValueError(
            f"the folder {path} has no *_trajectory.json below it, and no {', '.join(SUFFIXES)} file in it"
        )
    for file in sorted(
        files, key=lambda file: re.sub(r"^\d+", lambda step: step[0].zfill(12), str(file.relative_to(path)))
    ):
        for row in read_rows(file, columns, required):
            yield file.parent, replace(row, place=f"{file.relative_to(path).as_posix()}, {row.place}")


def _add(tasks: dict[tuple[str, str], Task], entry: Entry, candidate: Candidate) -> None:
    text = as_chat(entry.values.get("task"))
    text = (chat.task_text(text) if isinstance(text, list | dict) else "" if text is None else str(text)).strip()
    if not (text or entry.identity):
        raise ValueError("no task; if it has a column, name it with --task-column")
    if text.lower() in ("total", "grand total") and not str(candidate):
        raise ValueError(f"{text!r} is a summary, not a task; delete the row")
    # Texts that look the same are one task.
    name = entry.identity or unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    task = tasks.setdefault((name, str(entry.values.get("group")).removesuffix(".0")), Task(text))
    task.text = task.text or text
    task.by_an_agent |= entry.by_an_agent
    if (reference := entry.values.get("reference")) is not None:
        reference = str(
            int(reference) if isinstance(reference, float) and reference.is_integer() else reference
        ).strip()
        if task.reference not in (None, reference):
            raise ValueError(f"the reference {reference!r:.40} differs from this task's earlier {task.reference!r:.40}")
        task.reference = reference
    if rubric := rubric_of(entry.values.get("criteria")):
        if task.criteria not in (None, rubric):
            raise ValueError("the criteria differ from this task's earlier ones")
        task.criteria = rubric
    if len(task.candidates) == MAX_CANDIDATES:
        raise ValueError(f"a task may have {MAX_CANDIDATES:,} candidates at most")
    if not isinstance(candidate.content, Path):
        Attempt(text, candidate.content)  # Refuses oversized text before a model loads.
    task.candidates.append(candidate)


def _candidate(entry: Entry, folder: Path, label: bool | None) -> Candidate:
    values = entry.values
    if len(given := [key for key in CONTENTS if values.get(key) is not None]) > 1:
        raise ValueError(f"both {given[0]} and {given[1]} are given; choose one, as in --{given[0]}-column NAME")
    if values.get("video") is not None:
        video = folder / Path(str(values["video"]).strip()).expanduser()
        check_video(video)
        return Candidate(entry.place, video, stepwise=True, label=label)
    if values.get("steps") is not None:
        steps = as_steps(values["steps"])
        return Candidate(entry.place, steps, True, label, _first_error(values.get("first_error"), len(steps)))
    if "candidate" not in values:
        raise ValueError("no candidate, steps or video")
    content = as_chat(values["candidate"])
    content = content if isinstance(content, list | dict) else "" if content is None else str(content)
    return Candidate(entry.place, tuple(chat.completion_steps(content)), label=label, as_given=content)


def as_steps(value: Any) -> tuple[str, ...]:
    """A list of strings or chat messages, or such a list as JSON, which is how a CSV cell holds one."""
    steps = parse_cell(value)
    if not isinstance(steps, list) or not 0 < len(steps) <= MAX_STEPS:
        raise ValueError(f'steps must be a JSON list of 1 to {MAX_STEPS:,} steps, such as ["first", "second"]')
    return tuple(steps if all(isinstance(step, str) for step in steps) else chat.completion_steps(steps))


def _label(value: Any, pass_score: float | None) -> tuple[bool | None, float | None]:
    """Whether it says right or wrong, if it can be read so; and its number, if it may be a grade."""
    if value is None:
        raise ValueError("no label; if it has a column, name it with --label-column")
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if pass_score is not None and not math.isnan(number):
        return number >= pass_score, None
    if math.isfinite(number):
        return LABELS.get(f"{number + 0:.17g}"), number
    if text not in LABELS:
        raise ValueError(f"the label {value!r:.40} is not like true/false, 1/0 or yes/no, and is no grade")
    return LABELS[text], None


def _settle_grades(tasks: list[Task], path: Path) -> None:
    """One number that is neither right nor wrong makes every label of the file a grade."""
    candidates = [candidate for task in tasks for candidate in task.candidates]
    graded = next((each for each in candidates if each.label is None and each.grade is not None), None)
    if graded is None:
        for task in tasks:
            task.candidates = [replace(each, grade=None) for each in task.candidates]
        return
    if worded := next((each for each in candidates if each.grade is None), None):
        raise ValueError(
            f"{path}, {graded.place}: the label {graded.grade:g} is a grade, but {worded.place} says right or wrong; "
            "mend one of them, or give --pass-score, the lowest grade that is right"
        )
    grades = [each.grade or 0.0 for each in candidates]
    lowest, highest = min(grades), max(grades)
    warnings.warn(
        f"in {path}, labels are read as grades from {lowest:g} to {highest:g}, since {graded.place} has "
        f"{graded.grade:g}; --pass-score makes them right or wrong",
        stacklevel=3,
    )
    for task in tasks:
        task.candidates = [
            replace(each, label=each.grade == highest, grade=((each.grade or 0.0) - lowest) / (highest - lowest or 1))
            for each in task.candidates
        ]


def _first_error(value: Any, steps: int) -> int | None:
    index = "-1" if value is None else str(value).strip().removesuffix(".0")
    if index == "-1":
        return None
    if not index.isdecimal() or int(index) >= steps:
        raise ValueError(f"first_error must count from 0 and be under {steps}, not {value!r:.40}")
    return int(index)
