"""Maths problems from a local file, a Hub dataset or the built-in generator."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from llmv_rl.errors import needs_extra
from llmv_rl.tables import SUFFIXES, Row, pick_columns, read_rows
from llmv_rl.text import last_box

MAX_PROBLEM_CHARACTERS = 20_000
COLUMNS = {"problem": ("problem", "question"), "answer": ("answer", "final_answer"), "solution": ("solution",)}
REQUIRED = [("problem",), ("answer", "solution")]


@dataclass(frozen=True)
class Problem:
    problem: str
    answer: str
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class ProblemSet:
    """`unusable` names each row that was left out, and why."""

    source: str
    problems: list[Problem]
    unusable: list[str]

    def describe(self) -> str:
        counted = f"{self.source}: {len(self.problems):,} problems"
        if not self.unusable:
            return counted
        more = f" and {len(self.unusable) - 10:,} more" if len(self.unusable) > 10 else ""
        return f"{counted}; left out {len(self.unusable):,} unusable rows: {'; '.join(self.unusable[:10])}{more}"


def load_problems(source: str, split: str) -> ProblemSet:
    """Read a JSONL, JSON, CSV or Parquet file, or `split` of a Hub dataset given as `owner/name[:config]`."""
    path = Path(source).expanduser()
    is_local = path.exists() or path.suffix.lower() in SUFFIXES or source.count("/") != 1 or source[0] in "./~"
    rows = read_rows(path, COLUMNS, REQUIRED) if is_local else _hub_rows(source, split)
    problems, unusable = [], []
    for row in rows:
        try:
            problems.append(_problem(row))
        except ValueError as error:
            unusable.append(f"{row.place} ({error})")
    loaded = ProblemSet(source, problems, unusable)
    if not problems:
        raise ValueError(f"no usable problem in {loaded.describe()}")
    return loaded


def _problem(row: Row) -> Problem:
    if row.fault:
        raise ValueError(row.fault)
    problem, answer, solution = (_text(row.values.get(name), name) for name in COLUMNS)
    if not problem:
        raise ValueError("no problem text")
    if len(problem) > MAX_PROBLEM_CHARACTERS:
        raise ValueError(f"over {MAX_PROBLEM_CHARACTERS:,} characters")
    if box := last_box(answer or solution):
        answer = box[1].strip()
    answer = answer.rpartition("####")[2].strip()  # GSM8K puts its working before the answer.
    if not answer:
        raise ValueError("no answer")
    return Problem(problem, _plain_number(answer, row), row.place)


def _plain_number(answer: str, row: Row) -> str:
    """Undo what a spreadsheet does to a number, since the grader would read it as other maths."""
    typed = unicodedata.normalize("NFKC", answer).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"#[A-Z/0]+[!?]?|NaN|n/a", typed, re.IGNORECASE):
        raise ValueError(f"the answer is {answer}")
    if (row.semicolons and re.fullmatch(r"-?[\d. ]+,\d+", typed)) or re.fullmatch(r"\d[\d.]*-|\(\d[\d.]*\)", typed):
        raise ValueError(f"the answer {answer} is ambiguous; write a number like -1.5, and a list like 1, 5")
    if re.fullmatch(r"-?\d(\.\d+)?E[+-]?\d\d?|-?\d(\.\d+)?e[+-]\d\d", typed):
        return f"{Decimal(typed):f}"
    # Only where no superscript or fraction was flattened.
    return typed if re.fullmatch(r"[-\N{MINUS SIGN}]?[\d.\uff0e]+", answer) else answer


def _text(value: object, name: str) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"{name} is a {type(value).__name__}, not text")
    return "" if value is None else str(value).strip()


def _hub_rows(source: str, split: str) -> Iterator[Row]:
    with needs_extra("grpo"):
        import datasets
    name, _, config = source.partition(":")
    try:
        configs = [config] if config else datasets.get_dataset_config_names(name)
        # MATH is also published with one config a subject and no default; then all of them are the dataset.
        configs = [each for each in configs if each in ("default", "main")] or configs
        records: Iterable[dict[str, object]] = datasets.concatenate_datasets(
            [datasets.load_dataset(name, each, split=split) for each in configs]
        )
    except Exception as error:  # The Hub client raises a dozen unrelated types.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is no file, and loading it from the Hub failed: {cause}") from error
    for number, record in enumerate(records, start=1):
        values = pick_columns(record, COLUMNS)
        if number == 1 and not all(values.keys() & names for names in REQUIRED):
            raise ValueError(f"{source} needs the columns problem and answer (or solution); it has {', '.join(record)}")
        yield Row(f"row {number}", values)
