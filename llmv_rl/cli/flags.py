"""The flags that the subcommands share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..analysis.tasks import COLUMNS, Task, read_tasks
from ..flags import add_options, from_options
from ..verifier import STYLES, VerifierConfig


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return whole_number


def add_verifier_flags(parser: argparse.ArgumentParser, several: Collection[str] = ()) -> None:
    parser.add_argument("--frames", type=at_least(2), default=10, help="evenly spaced frames of a video (10)")
    add_options(parser, VerifierConfig, several=several, omit=["max_frames", "seed"])


def config_of(args: argparse.Namespace, **changes: Any) -> VerifierConfig:
    max_frames = max(args.frames, VerifierConfig.max_frames)
    return from_options(VerifierConfig, vars(args) | {"max_frames": max_frames, "seed": 0} | changes)


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="JSONL, JSON, CSV or Parquet, or a folder of rollouts or of agents' runs"
    )
    parser.add_argument("--use-reference", action="store_true", help="show the verifier the correct answer")
    parser.add_argument("--limit", type=at_least(1), help="use the first N tasks")
    parser.add_argument("--pass-score", type=float, help="labels are scores, and this is the lowest that is right")
    columns = parser.add_argument_group("column names, where the file has others")
    for key, usual in COLUMNS.items():
        columns.add_argument(
            f"--{key.replace('_', '-')}-column", metavar="NAME", help=f"default: {', '.join(usual) or 'none'}"
        )


def tasks_of(args: argparse.Namespace, labelled: bool) -> list[Task]:
    columns = {key: name for key in COLUMNS if (name := getattr(args, f"{key}_column"))}
    return read_tasks(args.file, columns, labelled, args.pass_score)[: args.limit]


def default_criteria(videos: bool) -> str:
    return "robot" if videos else "math"


def criteria_for(tasks: list[Task]) -> str:
    if any(task.by_an_agent for task in tasks):
        return "code"
    return default_criteria(any(task.has_videos for task in tasks))


def settings_of(config: VerifierConfig) -> dict[str, Any]:
    """Stored keys cover these, so a setting that came after the first release appears only when it is used."""
    scale = config.scale or STYLES[config.style].scale
    settings = {"scale": scale, "repeats": config.repeats, "min_mass": config.min_mass}
    optional = {
        "max_frames": config.max_frames > 32 and config.max_frames,
        "reasoning_tokens": config.reasoning_tokens,
        "analysis": config.analysis != "separate" and config.analysis,
        "style": config.style != "paper" and config.style,
        "view": config.view,
    }
    return settings | {name: value for name, value in optional.items() if value}


def model_of(config: VerifierConfig) -> tuple[Any, ...]:
    """The flags that say who gives the scores, for telling whether earlier ones can be kept."""
    return config.model, config.dtype, config.url, config.engine, config.max_prompt_tokens, config.analyst
