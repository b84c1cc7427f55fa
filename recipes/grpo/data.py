"""The recipe's training and held-out problems, as TRL takes them."""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from datasets import Dataset

from llmv_envs.math.generated import GENERATED, generated_problems
from llmv_envs.math.problems import Problem, ProblemSet, load_problems
from llmv_rl.tables import MissingColumnError

from ..runs.console import say
from .own_data import OwnProblem, load_own_problems
from .own_task import check_arguments
from .settings import GrpoSettings


def load_data(settings: GrpoSettings, tokenizer: Any) -> tuple[Dataset, Dataset]:
    sources = {"train": settings.train_data} | ({"test": settings.eval_data} if settings.eval_size else {})
    loaded = _load(sources, settings, tokenizer)
    train, held_out = loaded["train"], _sampled(loaded.get("test", []), settings.eval_size)
    tested = {problem.problem for problem in held_out}
    unseen = [problem for problem in train if problem.problem not in tested]
    if len(unseen) < settings.groups_per_step <= len(train):
        say("warning: the evaluation problems are in the training data, so accuracy on them is not held out")
    elif len(unseen) < len(train):
        say(f"Left out {len(train) - len(unseen):,} training problems that are also evaluated on.")
        train = unseen
    if len(train) < settings.groups_per_step:
        raise ValueError(f"{settings.train_data} has {len(train)} problems, fewer than --groups-per-step")
    check_arguments(settings, _row(train[0], "").keys())
    return _dataset(train, settings.instruction), _dataset(held_out, settings.instruction)


def load_held_out(settings: GrpoSettings, tokenizer: Any) -> Dataset:
    loaded = _load({"test": settings.eval_data}, settings, tokenizer)["test"]
    return _dataset(_sampled(loaded, settings.eval_size), settings.instruction)


def _load(sources: Mapping[str, str], settings: GrpoSettings, tokenizer: Any) -> dict[str, list[Problem]]:
    own = {split: source for split, source in sources.items() if settings.reward and source != GENERATED}
    if own and len(own) < len(sources):
        raise ValueError("with --reward, give both --train-data and --eval-data, or --eval-size 0")
    named = {"problem": settings.problem_column, "answer": settings.answer_column}
    read = {split: load_own_problems(source, split, settings) for split, source in own.items()}
    read = read or _read(sources, {key: name for key, name in named.items() if name})
    return {split: _usable(each, settings, tokenizer) for split, each in read.items()}


def _sampled(problems: list[Problem], size: int) -> list[Problem]:
    """The same for every seed and arm."""
    return random.Random(0).sample(problems, size) if size < len(problems) else problems


def _read(sources: Mapping[str, str], columns: Mapping[str, str]) -> dict[str, ProblemSet]:
    """Named columns are used in each file that has them, since the other is often a public set with the usual ones."""
    files = {split: source for split, source in sources.items() if source != GENERATED}
    loaded, lacks = {split: generated_problems(split) for split in sources if split not in files}, {}
    for split, source in files.items():
        try:
            loaded[split] = load_problems(source, split, columns)
        except MissingColumnError as error:
            lacks[split] = error
    if lacks and (not columns or (len(lacks) == len(files) and "train" in sources)):
        raise ValueError(f"{next(iter(lacks.values()))}; name the columns with --problem-column and --answer-column")
    for split, lack in lacks.items():
        say(f"{lack}; using the usual columns.")
        loaded[split] = load_problems(files[split], split)
    return {split: loaded[split] for split in sources}


def _usable(loaded: ProblemSet, settings: GrpoSettings, tokenizer: Any) -> list[Problem]:
    # One long problem pads its whole batch, and could run out of memory days into a run.
    limit, texts = settings.max_problem_tokens, [f"{each.problem} {settings.instruction}" for each in loaded.problems]
    ids = tokenizer(texts, verbose=False)["input_ids"] if texts else []
    sizes = list(zip(loaded.problems, map(len, ids), strict=True))
    too_long = [f"{each.place} (over --max-problem-tokens {limit})" for each, size in sizes if size > limit]
    loaded = ProblemSet(loaded.source, [each for each, size in sizes if size <= limit], loaded.unusable + too_long)
    if not loaded.problems:
        raise ValueError(f"no usable problem in {loaded.describe()}")
    say(loaded.describe())
    return loaded.problems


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
