"""Maths problems from a local file, a Hub dataset or the built-in generator."""

import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from llmv_rl.errors import check_choice, needs_extra
from llmv_rl.tables import SUFFIXES, Columns, MissingColumnError, Required, Row, parse_cell, pick_columns, read_rows

from .golds import SpreadsheetCheck, check_backslashes, gold_of, gold_of_solution

MAX_PROBLEM_CHARACTERS = 20_000
COLUMNS = {
    "problem": ("problem", "question"),
    "prompt": ("prompt",),
    "body": ("body",),
    "answer": ("answer", "final_answer"),
    "ground_truth": ("ground_truth", "reward_model.ground_truth", "expected_answer"),
    "solution": ("solution",),
}
# A row's problem and its answer are each taken from the first of these that it fills.
SOURCES = {"problem": ("problem", "prompt"), "answer": ("answer", "ground_truth", "solution")}

GENERATED = "generated"
HELD_OUT_SHARE = 0.2

_WORDINGS = {
    "+": ["What is {a} + {b}?", "Compute the sum of {a} and {b}.", "Ann has {a} pens and buys {b} more. How many now?"],
    "-": ["What is {a} - {b}?", "Subtract {b} from {a}.", "Ben has {a} figs and eats {b}. How many are left?"],
    "*": ["What is {a} * {b}?", "Compute {a} times {b}.", "There are {a} bags of {b} nuts. How many nuts in all?"],
}
_SUMMARY = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|average|mean|count)\W*", re.IGNORECASE)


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


def load_problems(source: str, split: str, columns: Mapping[str, str] | None = None) -> ProblemSet:
    """Read a JSONL, JSON, CSV or Parquet file, or `split` of a Hub dataset given as `owner/name[:config]`.

    `columns` gives the file's own names, as in `{"problem": "input", "answer": "meta.target"}`.
    """
    names, required = _columns(columns or {})
    rows = rows_of(source, split, names, required)
    sheet = SpreadsheetCheck([(row, _first(row, "answer")[1]) for row in rows])
    problems, unusable = [], []
    for row in rows:
        try:
            problems.append(_problem(row, sheet))
        except ValueError as error:
            unusable.append(f"{row.place} ({error})")
    loaded = ProblemSet(source, problems, unusable)
    if not problems:
        raise ValueError(f"no usable problem in {loaded.describe()}")
    return loaded


def generated_problems(split: str) -> ProblemSet:
    """Arithmetic in MATH's format, easy enough for a very small model.

    The "train" and "test" splits are fixed. No pair of numbers is in both, in any order or wording.
    """
    rng = random.Random(0)
    pairs = [(a, b) for a, b in product(range(2, 41), repeat=2) if a >= b]
    rng.shuffle(pairs)
    held_out = int(HELD_OUT_SHARE * len(pairs))
    problems = [
        Problem(rng.choice(_WORDINGS[sign]).format(a=a, b=b), str(answer))
        for a, b in (pairs[held_out:] if split == "train" else pairs[:held_out])
        for sign, answer in (("+", a + b), ("-", a - b), ("*", a * b))
        if sign != "*" or b <= 9
    ]
    rng.shuffle(problems)
    return ProblemSet(f"generated arithmetic, not MATH ({split})", problems, [])


def rows_of(source: str, split: str, columns: Columns, required: Required) -> list[Row]:
    path = Path(source).expanduser()
    is_local = path.exists() or path.suffix.lower() in SUFFIXES or source.count("/") != 1 or source[0] in "./~"
    return list(read_rows(path, columns, required) if is_local else _hub_rows(source, split, columns, required))


def _columns(named: Mapping[str, str]) -> tuple[Columns, Required]:
    for key in named:
        check_choice("a named column", key, SOURCES)
    taken = {name.lower() for name in named.values()}
    replaced = {source for key in named for source in SOURCES[key]}
    names = {
        key: [name for name in usual if name not in taken] for key, usual in COLUMNS.items() if key not in replaced
    }
    required = [(key,) if key in named else sources for key, sources in SOURCES.items()]
    return names | {key: [name] for key, name in named.items()}, required


def _first(row: Row, wanted: str) -> tuple[str, Any]:
    return next(((key, row.values[key]) for key in SOURCES[wanted] if row.values.get(key) is not None), (wanted, ""))


def _problem(row: Row, sheet: SpreadsheetCheck) -> Problem:
    if row.fault:
        raise ValueError(row.fault)
    problem = _statement(_first(row, "problem")[1])
    if not problem:
        raise ValueError("no problem text")
    if _SUMMARY.fullmatch(problem):
        raise ValueError(f"{problem!r} is a summary, not a problem")
    # SVAMP and ASDiv keep the story apart from the question.
    if isinstance(body := row.values.get("body"), str) and body.strip() not in problem:
        problem = f"{body.strip()} {problem}"
    if len(problem) > MAX_PROBLEM_CHARACTERS:
        raise ValueError(f"over {MAX_PROBLEM_CHARACTERS:,} characters")
    key, value = _first(row, "answer")
    sheet.check(row, problem, value)
    return Problem(problem, gold_of_solution(value) if key == "solution" else gold_of(value), row.place)


def _statement(value: Any) -> str:
    """Text, or what the user says in a chat prompt. The recipe has its own instruction, so a system's is left out."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"](?:role|content)['"]""", value):
        value = parse_cell(value)
        if isinstance(value, str):
            raise ValueError("the prompt's messages are not JSON")
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        turns = [(str(message.get("role")).strip().lower(), message.get("content")) for message in value]
        turns = [turn for turn in turns if turn[0] not in ("system", "developer")]
        if (roles := [role for role, _ in turns]) != ["user"]:
            raise ValueError(f"the prompt must be one message from the user, but has the roles {roles!r:.60}")
        value = turns[0][1] or ""
        if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
            value = "\n".join(str(part.get("text")) for part in value)
    if isinstance(value, list | dict):
        raise ValueError(f"problem is a {type(value).__name__}, not text")
    check_backslashes(str(value))
    return str(value).strip()


def _hub_rows(source: str, split: str, columns: Columns, required: Required) -> Iterator[Row]:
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
        values = pick_columns(record, columns)
        if number == 1 and (lacking := next((keys for keys in required if not values.keys() & keys), None)):
            raise MissingColumnError(f"{source} has no column {columns[lacking[0]][0]!r}; it has {', '.join(record)}")
        yield Row(f"row {number}", values, record=record)
