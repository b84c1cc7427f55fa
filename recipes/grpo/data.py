"""The recipe's training and held-out problems, as TRL takes them."""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from llmv_envs.math.problems import GENERATED, Problem, ProblemSet, generated_problems, load_problems
from llmv_rl.completions.chat import read_prompt
from llmv_rl.files import JsonlLog
from llmv_rl.tables import MissingColumnError
from llmv_rl.trajectory import text_of

from ..runs.console import say
from .own_task import OwnProblem, check_checker_arguments, load_own_problems
from .settings import GrpoSettings


def load_data(settings: GrpoSettings, tokenizer: Any) -> tuple[Dataset, Dataset]:
    """The training problems, and the held-out ones, which are taken out of them."""
    sources = {"train": settings.train_data}
    if settings.eval_size:
        sources["test"] = settings.eval_data
    splits = _load_splits(sources, settings, tokenizer)
    train = splits["train"]
    held_out = _sample(splits.get("test", []), settings.eval_size)

    tested = {problem.problem for problem in held_out}
    unseen = [problem for problem in train if problem.problem not in tested]
    if len(unseen) < settings.groups_per_step <= len(train):
        say("warning: the evaluation problems are in the training data, so accuracy on them is not held out")
    elif len(unseen) < len(train):
        say(f"Left out {len(train) - len(unseen):,} training problems that are also evaluated on.")
        train = unseen
    if settings.unsolved_in:
        train = _only_unsolved(train, Path(settings.unsolved_in).expanduser(), settings.instruction)
    if len(train) < settings.groups_per_step:
        raise ValueError(f"{settings.train_data} has {len(train)} problems to train on, fewer than --groups-per-step")
    check_checker_arguments(settings, _row(train[0], "").keys())
    return _dataset(train, settings.instruction), _dataset(held_out, settings.instruction)


def load_held_out(settings: GrpoSettings, tokenizer: Any) -> Dataset:
    problems = _load_splits({"test": settings.eval_data}, settings, tokenizer)["test"]
    return _dataset(_sample(problems, settings.eval_size), settings.instruction)


def _load_splits(sources: Mapping[str, str], settings: GrpoSettings, tokenizer: Any) -> dict[str, list[Problem]]:
    is_generated = [source == GENERATED for source in sources.values()]
    if not settings.reward or all(is_generated):
        splits = _load_maths(sources, settings)
    elif any(is_generated):
        raise ValueError("with --reward, give both --train-data and --eval-data, or --eval-size 0")
    else:
        splits = {split: load_own_problems(source, split, settings) for split, source in sources.items()}
    return {split: _short_enough(loaded, settings, tokenizer) for split, loaded in splits.items()}


def _load_maths(sources: Mapping[str, str], settings: GrpoSettings) -> dict[str, ProblemSet]:
    """Named columns are used in each file that has them, since the other is often a public set with the usual ones."""
    named = {"problem": settings.problem_column, "answer": settings.answer_column}
    columns = {key: name for key, name in named.items() if name}
    splits, missing = {}, {}
    for split, source in sources.items():
        try:
            splits[split] = generated_problems(split) if source == GENERATED else load_problems(source, split, columns)
        except MissingColumnError as error:
            missing[split] = error

    no_file_has_them = all(split in missing or source == GENERATED for split, source in sources.items())
    for split, lack in missing.items():
        if not columns or (no_file_has_them and "train" in sources):
            raise ValueError(f"{lack}; name the columns with --problem-column and --answer-column")
        say(f"{lack}; using the usual columns.")
        splits[split] = load_problems(sources[split], split)
    return {split: splits[split] for split in sources}


def _short_enough(loaded: ProblemSet, settings: GrpoSettings, tokenizer: Any) -> list[Problem]:
    """Leave out the long problems: one pads its whole batch, and could run out of memory days into a run."""
    texts = [f"{problem.problem} {settings.instruction}" for problem in loaded.problems]
    token_ids = tokenizer(texts, verbose=False)["input_ids"] if texts else []
    kept, unusable = [], list(loaded.unusable)
    for problem, ids in zip(loaded.problems, token_ids, strict=True):
        if len(ids) <= settings.max_problem_tokens:
            kept.append(problem)
        else:
            unusable.append(f"{problem.place} (over --max-problem-tokens {settings.max_problem_tokens})")
    description = ProblemSet(loaded.source, kept, unusable).describe()
    if not kept:
        raise ValueError(f"no usable problem in {description}")
    say(description)
    return kept


def _only_unsolved(problems: list[Problem], rollouts: Path, instruction: str) -> list[Problem]:
    """Keep the problems that a file of rollouts has graded completions of, none of them right."""
    if not rollouts.is_file():
        raise ValueError(f"--unsolved-in {rollouts} does not exist; llmv rollouts writes such a file")
    is_solved: dict[str, bool] = {}
    for line, row in JsonlLog(rollouts).numbered():
        if row is None or "prompt" not in row:
            raise ValueError(f"line {line} of {rollouts} is no rollout of this version; llmv rollouts writes them")
        if isinstance(row.get("label"), int | float):
            task = _task_text(row["prompt"])
            is_solved[task] = is_solved.get(task, False) or row["label"] >= 1
    tasks = [_task_text(_row(problem, instruction)["prompt"]) for problem in problems]
    if not is_solved.keys() & set(tasks):
        raise ValueError(f"{rollouts} has none of these problems; sample it with the same --train-data and preset")
    unsolved = [problem for problem, task in zip(problems, tasks, strict=True) if is_solved.get(task) is False]
    say(f"Training on the {len(unsolved):,} of {len(is_solved):,} sampled problems that have no right answer.")
    return unsolved


def _task_text(messages: Any) -> str:
    """A prompt's text, without the list of tools that a saved one ends with."""
    return text_of(read_prompt(messages).task).partition("These tools may be called:")[0].strip()


def _sample(problems: list[Problem], size: int) -> list[Problem]:
    """Choose the held-out problems, the same for every seed and arm."""
    return random.Random(0).sample(problems, size) if size < len(problems) else problems


def _dataset(problems: Sequence[Problem], instruction: str) -> Dataset:
    rows = [_row(each, instruction) for each in problems]
    if not any(isinstance(each, OwnProblem) for each in problems):
        return Dataset.from_dict({name: [row[name] for row in rows] for name in ("prompt", "answer")})
    # These stay outside Arrow, which would turn 5 into 5.0, and give every object the keys of all the others.
    names = list(dict.fromkeys(name for row in rows for name in row))
    numbers = Dataset.from_dict({"number": range(len(rows))})
    numbers.set_format("custom", transform=partial(_columns, rows, names))
    return numbers


def _columns(rows: Sequence[dict[str, Any]], names: Sequence[str], batch: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [copy.deepcopy(rows[number].get(name)) for number in batch["number"]] for name in names}


def _row(problem: Problem, instruction: str) -> dict[str, Any]:
    messages, columns = [{"role": "user", "content": problem.problem}], {"answer": problem.answer}
    if isinstance(problem, OwnProblem):
        messages, columns = problem.messages, problem.columns
    *earlier, last = messages
    return {"prompt": [*earlier, last | {"content": f"{last['content']} {instruction}".strip()}], **columns}
