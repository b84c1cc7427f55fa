"""Score the progress of a video or a list of steps, and draw the curve."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..analysis.report import check_plot_path, plot_progress
from ..analysis.tasks import read_steps
from ..analysis.video import check_video, sample_video
from ..tables import MAX_ROW_CHARACTERS
from . import inputs

BAR_WIDTH = 40


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a video, a .json list of steps, or a .txt file with one step a line")
    parser.add_argument("--task", required=True, help="what was to be done")
    parser.add_argument("--reference", help="the correct answer")
    parser.add_argument("--plot", type=Path, help="also draw the curve into this .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    inputs.add_verifier_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = inputs.verifier_config(vars(args))
    steps: dict[int, Any]
    if args.file.suffix.lower() in (".json", ".txt"):
        unit, steps = "step", dict(enumerate(_read_step_file(args.file)))
    else:
        check_video(args.file)
        unit, steps = "frame", sample_video(args.file, inputs.frames_of(vars(args)))
    if args.plot:
        check_plot_path(args.plot)

    progress = config.load().progress(args.task, list(steps.values()), args.reference).tolist()
    if args.json:
        print(json.dumps({"task": args.task, "steps": list(steps), "progress": progress}))
    else:
        for index, score in zip(steps, progress, strict=True):
            print(f"{unit} {index:>5}  {score:.3f}  |{'#' * round(score * BAR_WIDTH):<{BAR_WIDTH}}|")
    if args.plot:
        plot_progress(args.task, list(steps), progress, unit, args.plot)
    return 0


def _read_step_file(path: Path) -> tuple[Any, ...]:
    try:
        if path.stat().st_size > MAX_ROW_CHARACTERS:
            raise ValueError(f"over the limit of {MAX_ROW_CHARACTERS:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            return read_steps(text)
        return read_steps([line.strip() for line in text.splitlines() if line.strip()])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
