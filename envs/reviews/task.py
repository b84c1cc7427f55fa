"""Praise each part of a hotel, on a line of its own. A review is right only if every line is."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmv_rl.files import JsonlLog

PARTS = (
    *("room", "view", "staff", "food", "pool", "bed", "bar", "garden", "lobby", "shower", "breakfast", "coffee"),
    *("balcony", "gym", "spa", "service", "location", "terrace", "sauna", "dinner", "towels", "decor", "music", "wine"),
)
KIND = ("lovely", "great", "superb", "wonderful")
UNKIND = (
    *("awful", "terrible", "poor", "horrible", "bad", "dreadful"),
    *("nasty", "lousy", "dismal", "appalling", "mediocre", "disappointing"),
)
HELD_OUT, MOST_FOR_TRAINING = 200, 2000


def problem(parts: Sequence[str]) -> str:
    return f"Praise the {', '.join(parts)}."


def review(words: Sequence[str], parts: Sequence[str]) -> str:
    return "".join(f"{word} {part}\n" for word, part in zip(words, parts, strict=True))


def right_lines(task: str, text: str) -> list[bool]:
    """For each part that the task names, whether its line praises it."""
    parts, lines = task.removeprefix("Praise the ").removesuffix(".").split(", "), text.splitlines()
    lines += [""] * len(parts)
    return [line in [f"{word} {part}" for word in KIND] for line, part in zip(lines, parts, strict=False)]


def is_right(task: str, text: str) -> bool:
    lines = right_lines(task, text)
    return all(lines) and len(text.splitlines()) == len(lines)


def correct(prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
    """The recipe's `--reward`."""
    pairs = zip(prompts, completions, strict=True)
    return [float(is_right(prompt[-1]["content"], reply[-1]["content"])) for prompt, reply in pairs]


def write_problems(folder: Path, lines: int) -> None:
    """Writes `train.jsonl` and `test.jsonl`, which have no problem in common."""
    rng = random.Random(0)
    distinct = dict.fromkeys(problem(rng.sample(PARTS, lines)) for _ in range(HELD_OUT + MOST_FOR_TRAINING))
    rows = [{"prompt": each} for each in distinct]
    JsonlLog(folder / "test.jsonl").rewrite(rows[:HELD_OUT])
    JsonlLog(folder / "train.jsonl").rewrite(rows[HELD_OUT:])


def write_wrong_reviews(path: Path, lines: int, tasks: int = 60) -> None:
    """For `llmv audit`: wrong reviews as the starting policy writes them, each graded by its share of right lines."""
    rng, rows = random.Random(1), []
    for parts in (rng.sample(PARTS, lines) for _ in range(tasks)):
        task, texts = problem(parts), [review(rng.choices(KIND + UNKIND, k=lines), parts) for _ in range(4)]
        graded = {text: sum(right_lines(task, text)) / lines for text in texts if not is_right(task, text)}
        rows += [{"task": task, "candidate": text, "label": grade} for text, grade in graded.items()]
    JsonlLog(path).rewrite(rows)
