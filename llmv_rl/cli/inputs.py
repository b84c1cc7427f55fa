"""The flags for a file of candidates and for its judge, which `audit`, `rank` and `progress` share."""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..analysis.formats import COLUMNS
from ..analysis.tasks import Task, read_tasks
from ..criteria import load_criteria
from ..flags import add_options, flag, from_options, option
from ..verifier import VerifierConfig


@dataclass(frozen=True)
class VideoConfig:
    frames: int = option(10, "evenly spaced frames of a video", minimum=2)


@dataclass(frozen=True)
class FileConfig:
    limit: int | None = option(None, "use the first N tasks", minimum=1)
    pass_score: float | None = option(None, "labels are scores, and this is the lowest that is right")


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="JSONL, JSON, CSV or Parquet, or a folder of rollouts or agents' runs")
    parser.add_argument("--use-reference", action="store_true", help="show the verifier the correct answer")
    add_options(parser, FileConfig)
    columns = parser.add_argument_group("column names, where the file has others; '' reads no such column")
    for key, usual in COLUMNS.items():
        columns.add_argument(flag(f"{key}_column"), metavar="NAME", help=f"default: {', '.join(usual) or 'none'}")


def add_verifier_flags(parser: argparse.ArgumentParser, several: Collection[str] = ()) -> None:
    add_options(parser, VideoConfig)
    add_options(parser, VerifierConfig, several=several, omit=["max_frames", "seed"])


def read_file(flags: Mapping[str, Any], labelled: bool) -> list[Task]:
    config = from_options(FileConfig, flags)
    columns = {key: flags[f"{key}_column"] for key in COLUMNS if flags[f"{key}_column"] is not None}
    return read_tasks(flags["file"], columns, labelled, config.pass_score)[: config.limit]


def frames_of(flags: Mapping[str, Any]) -> int:
    return from_options(VideoConfig, flags).frames


def verifier_config(flags: Mapping[str, Any]) -> VerifierConfig:
    """Return the judge that the flags describe, checked as far as it can be before it loads."""
    max_frames = max(frames_of(flags), VerifierConfig.max_frames)
    config = from_options(VerifierConfig, {**flags, "max_frames": max_frames, "seed": VerifierConfig.seed})
    if config.criteria is not None:
        load_criteria(config.criteria)
    return config
