"""Score the progress of a video or a list of steps, and draw the curve."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..analysis.plots import check_plot_path, plot_progress
from ..analysis.tasks import as_steps
from ..analysis.video import check_video, sample_video
from ..tables import MAX_ROW_CHARACTERS
from . import flags

BAR_WIDTH = 40


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a video, a .json list of steps, or a .txt file with one step a line")
    parser.add_argument("--task", required=True, help="what was to be done")
    parser.add_argument("--reference", help="the correct answer")
    flags.add_verifier_flags(parser)
    parser.add_argument("--plot", type=Path, help="also draw the curve into this .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    is_video = args.file.suffix.lower() not in (".json", ".txt")
    if is_video:
        check_video(args.file)
    steps: dict[int, Any] = sample_video(args.file, args.frames) if is_video else dict(enumerate(_steps(args.file)))
    if args.plot:
        check_plot_path(args.plot)
    verifier = flags.config_of(args).load()
    progress = verifier.progress(args.task, list(steps.values()), args.reference).tolist()
    unit = "frame" if is_video else "step"
    if args.json:
        print(json.dumps({"task": args.task, "steps": list(steps), "progress": progress}))
    else:
        for index, score in zip(steps, progress, strict=True):
            print(f"{unit} {index:>5}  {score:.3f}  |{'#' * round(score * BAR_WIDTH):<{BAR_WIDTH}}|")
    if args.plot:
        plot_progress(args.task, list(steps), progress, unit, args.plot)
    return 0


def _steps(path: Path) -> tuple[str, ...]:
    try:
        if path.stat().st_size > MAX_ROW_CHARACTERS:
            raise ValueError(f"over the limit of {MAX_ROW_CHARACTERS:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return as_steps(text if path.suffix.lower() == ".json" else lines)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
