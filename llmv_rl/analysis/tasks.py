"""A file or folder of candidates, grouped by task: text, chat messages, lists of steps or videos."""

import math
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..completions.chat import read_completion, read_prompt
from ..completions.transcripts import as_chat
from ..criteria import EMPTY_RUBRIC, Criteria
from ..rubrics import evidence_of, rubric_of
from ..tables import SUFFIXES, Row, parse_cell, read_rows
from ..trajectory import Attempt, Step, Turn, text_of
from .formats import CONTENTS, Entry, columns_to_read, read_entries
from .video import check_video, sample_video

MAX_CANDIDATES = 1024
MAX_STEPS = 2000
LABELS = {
    **dict.fromkeys(["true", "t", "1", "yes", "y", "correct", "right", "pass", "passed", "success"], True),
    **dict.fromkeys(["false", "f", "0", "-1", "no", "n", "incorrect", "wrong", "fail", "failed", "failure"], False),
}
# The first that matches anything is read: agents' runs in the paper's authors' two layouts, TRL's dumps, any table.
_FILES_IN_A_FOLDER = ("**/*_trajectory.json", "**/data_cache*.json", "**/completions_*.parquet", "*")


@dataclass(frozen=True)
class Candidate:
    """One attempt at a task: its steps or turns, or the path of its video.

    Attributes:
        place: where it stands in its file.
        stepwise: it came as steps or frames, so its progress can be scored.
        first_error: the first wrong step, counted from 0.
        as_given: the file's text or messages.
        grade: where labels are graded, from 0 for the file's lowest to 1 for its highest, which alone is right.
    """

    place: str
    content: tuple[str | Turn, ...] | Path
    stepwise: bool = False
    label: bool | None = None
    first_error: int | None = None
    as_given: Any = None
    grade: float | None = None
    evidence: str | None = None

    def steps(self, frames: int) -> tuple[Step, ...]:
        if isinstance(self.content, Path):
            return tuple((frame,) for frame in sample_video(self.content, frames).values())
        return self.content

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else text_of(self.content)


@dataclass
class Task:
    """A prompt, and the candidates that are compared with each other."""

    prompt: str | tuple[Turn, ...]
    reference: str | None = None
    candidates: list[Candidate] = field(default_factory=list)
    by_an_agent: bool = False
    criteria: Criteria | None = None

    @property
    def text(self) -> str:
        return text_of(self.prompt)

    @property
    def outcomes(self) -> list[float]:
        """Each candidate's grade, or 1 if it is right and 0 if it is not known to be."""
        return [float(bool(each.label)) if each.grade is None else each.grade for each in self.candidates]

    @property
    def is_labelled(self) -> bool:
        return all(candidate.label is not None for candidate in self.candidates)

    @property
    def has_pair(self) -> bool:
        return len(set(self.outcomes)) > 1

    @property
    def is_graded(self) -> bool:
        return any(candidate.grade is not None for candidate in self.candidates)

    @property
    def has_videos(self) -> bool:
        return any(isinstance(candidate.content, Path) for candidate in self.candidates)

    def attempts(self, frames: int, use_reference: bool) -> list[Attempt]:
        """Return what the verifier is shown of each candidate. A video is read now, at so many `frames`."""
        reference = self.reference if use_reference else None
        return [
            Attempt(self.prompt, candidate.steps(frames), reference, self.criteria, candidate.evidence)
            for candidate in self.candidates
        ]


def read_tasks(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    labelled: bool = True,
    pass_score: float | None = None,
) -> list[Task]:
    """Read a JSONL, JSON, CSV or Parquet file, or a folder of them. A bad row raises, naming itself.

    Args:
        columns: maps our names to the file's, as in `{"label": "passed"}`. An empty name reads no such column.
        labelled: read the labels, if the file has any. They may be grades, of which a higher is better.
        pass_score: makes grades of at least this right, and the others wrong.
    """
    path = Path(path).expanduser()
    tasks: dict[tuple[Any, str], Task] = {}
    faults: list[str] = []
    remarks: dict[str, list[str]] = defaultdict(list)
    for folder, entry in _entries(path, columns or {}, labelled, faults, remarks):
        try:
            label, grade = _read_label(entry.values.get("label"), pass_score) if labelled else (None, None)
            _add_candidate(tasks, entry, replace(_read_candidate(entry, folder), label=label, grade=grade))
        except ValueError as error:
            faults.append(f"{entry.place}: {error}")
    if faults:
        more = f"; and {len(faults) - 3:,} more bad rows" if len(faults) > 3 else ""
        raise ValueError(f"{path}, {'; '.join(faults[:3])}{more}")
    if not tasks:
        raise ValueError(f"{path} has no rows")

    _read_numbers_as_grades(list(tasks.values()), path)
    candidates = [candidate for task in tasks.values() for candidate in task.candidates]
    for candidate in candidates:
        if candidate.label and candidate.first_error is not None:
            raise ValueError(f"{path}, {candidate.place}: a right candidate cannot have a first_error")
    if not any(str(candidate).strip() for candidate in candidates):
        raise ValueError(f"every candidate in {path} is empty; name the column that has them with --candidate-column")
    for (name, _), task in tasks.items():
        if not task.prompt:
            task.prompt = name
            remarks["tasks whose runs hold no instruction are known only by name"].append(name)
    for remark, places in remarks.items():
        warnings.warn(f"in {path}, {remark} ({len(places):,}; the first is {places[0]})", stacklevel=2)
    return list(tasks.values())


def check_tasks(tasks: list[Task], use_reference: bool, has_criteria: bool) -> None:
    """Refuse, before a model loads, tasks that lack something which the judge is to be shown."""
    for task in tasks:
        place = task.candidates[0].place
        if use_reference and task.reference is None:
            raise ValueError(f"the reference was asked for, but the task at {place} has none")
        if task.criteria == EMPTY_RUBRIC and not has_criteria:
            raise ValueError(f"the rubric at {place} is empty; fill it in, or give --criteria for such rows")


def read_steps(value: Any) -> tuple[str | Turn, ...]:
    """Read a list of strings or chat messages, or such a list as JSON, which is how a CSV cell holds one."""
    steps = parse_cell(value)
    if not isinstance(steps, list) or not 0 < len(steps) <= MAX_STEPS:
        raise ValueError(f'steps must be a JSON list of 1 to {MAX_STEPS:,} steps, such as ["first", "second"]')
    return tuple(steps if all(isinstance(step, str) for step in steps) else read_completion(steps))


def _entries(
    path: Path, named: Mapping[str, str], labelled: bool, faults: list[str], remarks: dict[str, list[str]]
) -> list[tuple[Path, Entry]]:
    """Return each candidate's entry with its file's folder, and add to `faults` and `remarks` for the rest."""
    entries = []
    for folder, row in _rows(path, named):
        try:
            for entry in read_entries(row, labelled):
                if entry.remark:
                    remarks[entry.remark].append(entry.place)
                if entry.values:
                    entries.append((folder, entry))
        except ValueError as error:
            faults.append(f"{row.place}: {error}")

    unlabelled = [entry for _, entry in entries if entry.values.get("label") is None]
    if not labelled or len(unlabelled) == len(entries):
        return entries
    for entry in unlabelled:
        if entry.is_a_rollout:
            remarks["rows whose reward is None are left out"].append(entry.place)
        else:
            faults.append(f"{entry.place}: no label, although other rows have one")
    return [(folder, entry) for folder, entry in entries if entry.values.get("label") is not None]


def _rows(path: Path, named: Mapping[str, str]) -> Iterator[tuple[Path, Row]]:
    """Yield each row, with the folder that its video's path starts from."""
    columns, required = columns_to_read(named)
    if not path.is_dir():
        for row in read_rows(path, columns, required):
            yield path.parent, row
        return
    for file in _files_in(path):
        for row in read_rows(file, columns, required):
            yield file.parent, replace(row, place=f"{file.relative_to(path).as_posix()}, {row.place}")


def _files_in(folder: Path) -> list[Path]:
    def in_order_of_steps(file: Path) -> str:
        return re.sub(r"^\d+", lambda step: step[0].zfill(12), str(file.relative_to(folder)))

    for pattern in _FILES_IN_A_FOLDER:
        visible = (file for file in folder.glob(pattern) if not file.name.startswith("."))
        if files := [file for file in visible if file.suffix.lower() in SUFFIXES]:
            return sorted(files, key=in_order_of_steps)
    raise ValueError(f"the folder {folder} has no *_trajectory.json below it, and no {', '.join(SUFFIXES)} file in it")


def _add_candidate(tasks: dict[tuple[Any, str], Task], entry: Entry, candidate: Candidate) -> None:
    """Add the candidate to its task, which its entry may be the first to name."""
    prompt = _read_prompt(entry)
    if not (prompt or entry.identity):
        raise ValueError("no task; if it has a column, name it with --task-column")
    if text_of(prompt).lower() in ("total", "grand total") and not str(candidate):
        raise ValueError(f"{prompt!r} is a summary, not a task; delete the row")
    name = entry.identity or prompt
    if isinstance(name, str):  # Texts that look the same are one task.
        name = unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")
    group = str(entry.values.get("group")).removesuffix(".0")
    task = tasks.setdefault((name, group), Task(prompt))
    task.prompt = task.prompt or prompt
    task.by_an_agent |= entry.by_an_agent

    if (reference := _read_reference(entry.values.get("reference"))) is not None:
        if task.reference not in (None, reference):
            raise ValueError(f"the reference {reference!r:.40} differs from this task's earlier {task.reference!r:.40}")
        task.reference = reference
    if "criteria" in entry.values:
        rubric = rubric_of(entry.values["criteria"])
        if task.criteria in (None, EMPTY_RUBRIC):
            task.criteria = rubric
        elif rubric not in (task.criteria, EMPTY_RUBRIC):
            raise ValueError("the criteria differ from this task's earlier ones")

    if len(task.candidates) == MAX_CANDIDATES:
        raise ValueError(f"a task may have {MAX_CANDIDATES:,} candidates at most")
    if not isinstance(candidate.content, Path):
        Attempt(prompt, candidate.content)  # Refuses oversized text before a model loads.
    task.candidates.append(candidate)


def _read_prompt(entry: Entry) -> str | tuple[Turn, ...]:
    cell = as_chat(entry.values.get("task"))
    if cell is None:
        return ""
    prompt = read_prompt(cell if isinstance(cell, list | dict) else str(cell)).task
    # Spaces around a cell are a slip, but a rollout has the very text that the judge read.
    return prompt.strip() if isinstance(prompt, str) and not entry.is_a_rollout else prompt


def _read_reference(cell: Any) -> str | None:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return None if cell is None else str(cell).strip()


def _read_candidate(entry: Entry, folder: Path) -> Candidate:
    values = entry.values
    given = [key for key in CONTENTS if values.get(key) is not None]
    if len(given) > 1:
        raise ValueError(f"both {given[0]} and {given[1]} are given; choose one, as in --{given[0]}-column NAME")
    evidence = evidence_of(values["evidence"]) if "evidence" in values else None
    if "video" in given:
        video = folder / Path(str(values["video"]).strip()).expanduser()
        check_video(video)
        return Candidate(entry.place, video, stepwise=True, evidence=evidence)
    if "steps" in given:
        steps = read_steps(values["steps"])
        first_error = _read_first_error(values.get("first_error"), len(steps))
        return Candidate(entry.place, steps, stepwise=True, first_error=first_error, evidence=evidence)
    if "candidate" not in values:
        raise ValueError("no candidate, steps or video")
    completion = as_chat(values["candidate"])
    if not isinstance(completion, list | dict):
        completion = "" if completion is None else str(completion)
    return Candidate(entry.place, tuple(read_completion(completion)), as_given=completion, evidence=evidence)


def _read_label(cell: Any, pass_score: float | None) -> tuple[bool | None, float | None]:
    """Return right or wrong, if the cell can be read so; and its number, if it may be a grade."""
    if cell is None:
        return None, None
    text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if pass_score is not None and not math.isnan(number):
        return number >= pass_score, None
    if math.isfinite(number):
        return LABELS.get(str(int(number))) if number.is_integer() else None, number
    if text not in LABELS:
        raise ValueError(f"the label {cell!r:.40} is not like true/false, 1/0 or yes/no, and is no grade")
    return LABELS[text], None


def _read_numbers_as_grades(tasks: list[Task], path: Path) -> None:
    """One number that is neither right nor wrong makes every label of the file a grade."""
    candidates = [candidate for task in tasks for candidate in task.candidates]
    graded = next((each for each in candidates if each.label is None and each.grade is not None), None)
    if graded is None:
        for task in tasks:
            task.candidates = [replace(candidate, grade=None) for candidate in task.candidates]
        return
    if worded := next((candidate for candidate in candidates if candidate.grade is None), None):
        raise ValueError(
            f"{path}, {graded.place}: the label {graded.grade:g} is a grade, but {worded.place} says right or wrong; "
            "mend one of them, or give --pass-score, the lowest grade that is right"
        )
    grades = [candidate.grade or 0.0 for candidate in candidates]
    lowest, highest = min(grades), max(grades)
    warnings.warn(
        f"in {path}, labels are read as grades from {lowest:g} to {highest:g}, since {graded.place} has "
        f"{graded.grade:g}; --pass-score makes them right or wrong",
        stacklevel=3,
    )
    for task in tasks:
        for index, candidate in enumerate(task.candidates):
            grade = ((candidate.grade or 0.0) - lowest) / (highest - lowest or 1)
            task.candidates[index] = replace(candidate, label=candidate.grade == highest, grade=grade)


def _read_first_error(cell: Any, steps: int) -> int | None:
    index = "-1" if cell is None else str(cell).strip().removesuffix(".0")
    if index == "-1":
        return None
    if not index.isdecimal() or int(index) >= steps:
        raise ValueError(f"first_error must count from 0 and be under {steps}, not {cell!r:.40}")
    return int(index)
