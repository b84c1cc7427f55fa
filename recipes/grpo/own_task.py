"""A task of the user's own: its rows, and its checker, tools and environment, each named as `module:name`."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from llmv_envs.math.problems import Problem, ProblemSet, rows_of
from llmv_rl.completions.chat import read_prompt
from llmv_rl.completions.transcripts import as_chat
from llmv_rl.rubrics import USUAL_COLUMNS, rubric_of
from llmv_rl.tables import Row
from llmv_rl.trajectory import text_of

from .settings import NO_RUBRIC, GrpoSettings

# TRL gives every reward function these, so a file's columns of the same names are dropped.
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_RESERVED = {"", "prompt", "completion", "environments", *_ALWAYS_GIVEN}


@dataclass(frozen=True)
class OwnProblem(Problem):
    """A prompt as chat messages, with the rest of its row. `problem` is the text of the messages."""

    messages: Any = None
    columns: Any = None


class Tools(NamedTuple):
    """What the policy may call: plain functions, and the methods of an environment."""

    functions: list[Callable[..., Any]]
    environment_factory: Callable[[], Any] | None


def load_own_problems(source: str, split: str, settings: GrpoSettings) -> ProblemSet:
    """Read a file or a Hub dataset, keeping every column for the checker."""
    usual_prompts = ["prompt", "problem", "question", "task"]
    columns = {"prompt": [settings.problem_column] if settings.problem_column else usual_prompts, "answer": ["answer"]}
    required = [["prompt"], ["answer"]] if settings.use_reference else [["prompt"]]
    named = {"answer": settings.answer_column, "evidence": settings.evidence_column}
    if settings.criteria_column != NO_RUBRIC:
        named["rubric"] = settings.criteria_column
        if settings.beta:
            columns["rubric"] = list(USUAL_COLUMNS)
    for key, name in named.items():
        if name:
            columns[key] = [name]
            required.append([key])
    rows = rows_of(source, split, columns, required)
    has_rubrics = any("rubric" in row.values for row in rows)
    problems: list[Problem] = []
    unusable = []
    for row in rows:
        try:
            problems.append(_problem(row, settings, has_rubrics))
        except ValueError as error:
            unusable.append(f"{row.place} ({error})")
    return ProblemSet(source, problems, unusable)


def _problem(row: Row, settings: GrpoSettings, has_rubrics: bool) -> OwnProblem:
    if row.fault or row.values.get("prompt") is None:
        raise ValueError(row.fault or "no prompt")
    prompt = as_chat(row.values["prompt"])
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": str(prompt).strip()}]
    text = text_of(read_prompt(messages).task)
    if not (messages and all(isinstance(message.get("content"), str) for message in messages)):
        raise ValueError("each message's content must be text")

    columns = {name.strip(): value for name, value in row.record.items() if name.strip().lower() not in _RESERVED}
    if "answer" in row.values:
        columns["answer"] = row.values["answer"]
    if has_rubrics:
        rubric = row.values.get("rubric")
        if not rubric_of(rubric).items and settings.verifier.criteria is None:
            raise ValueError("no rubric, and no --criteria to take its place")
        # The reward looks for the name as it was given, or for a usual one in lower case.
        usual_name = next((name.lower() for name in columns if name.lower() in USUAL_COLUMNS), USUAL_COLUMNS[0])
        columns[settings.criteria_column or usual_name] = rubric
    if settings.evidence_column:
        columns[settings.evidence_column] = row.values.get("evidence")
    return OwnProblem(text, "", row.place, messages, columns)


def load_checker(settings: GrpoSettings) -> Callable[..., Any] | None:
    """The function that --reward names, if it names one."""
    if not (settings.reward and settings.has_checker):
        return None
    return _callable(_import_named(settings.reward, "--reward"), settings.reward, "--reward")


def check_checker_arguments(settings: GrpoSettings, columns: Collection[str]) -> None:
    """Refuse a checker that cannot be called as TRL will call it."""
    checker = load_checker(settings)
    if checker is None:
        return
    names = {*columns, *_ALWAYS_GIVEN} - {"prompt"}
    if settings.environment:
        names.add("environments")
    try:
        inspect.signature(checker).bind(**dict.fromkeys(names))
    except TypeError as error:
        given = ", ".join(sorted(names))
        raise ValueError(f"--reward {settings.reward} cannot take {given} ({error}); **kwargs takes any") from None


def load_tools(settings: GrpoSettings) -> Tools:
    functions, environment = [], None
    if settings.tools:
        found = _import_named(settings.tools, "--tools")
        for function in found if isinstance(found, list | tuple) else [found]:
            functions.append(_callable(function, settings.tools, "--tools"))
            try:
                get_json_schema(function)
            except Exception as error:  # transformers has a type for each kind of slip.
                raise ValueError(f"--tools {settings.tools} needs type hints and a docstring ({error})") from None
    if settings.environment:
        found = _import_named(settings.environment, "--environment")
        environment = _callable(found, settings.environment, "--environment")
    return Tools(functions, environment)


def _callable(found: Any, name: str, flag: str) -> Any:
    if not callable(found):
        raise ValueError(f"{flag} {name} must be a function or a class, not {type(found).__name__}")
    return found


@cache
def _import_named(name: str, flag: str) -> Any:
    """Import `module:name`. The module is a file, or is found as from the working directory."""
    module, _, attribute = name.strip().rpartition(":")
    if not (module and attribute.isidentifier()):
        raise ValueError(f"{flag} must be like my_module:name or my_file.py:name, not {name!r}")
    folder, file = os.getcwd(), None
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve()
        folder, module = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        imported = importlib.import_module(module)
    except Exception as error:  # The user's module may fail in any way.
        raise ValueError(f"{flag} {name} cannot be imported ({type(error).__name__}: {error})") from error
    if file and Path(imported.__file__ or "").resolve() != file:
        raise ValueError(f"{flag} {name} is missing, or has the name of another module; rename it")
    if not hasattr(imported, attribute):
        raise ValueError(f"{flag} {name}: {module} has no {attribute!r}")
    return getattr(imported, attribute)
