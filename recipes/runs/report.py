"""Group runs into arms by their settings, and compare what each needs to reach a target."""

import argparse
import json
import math
from pathlib import Path

from llmv_rl.analysis.plots import check_plot_path

from .comparison import PAPER_TARGETS, compare_runs
from .comparison_table import render_comparison
from .learning_curves import plot_learning_curves


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a recipe's run folder")
    parser.add_argument("--targets", type=float, nargs="+", default=PAPER_TARGETS, help="default: 0.2 0.4 0.6")
    parser.add_argument("--metric", help="higher is better; default: the held-out success, accuracy or score")
    parser.add_argument("--baseline", help="an arm's name or one of its runs; default: the arm with no verifier")
    parser.add_argument(
        "--name", nargs=2, action="append", default=[], metavar=("NAME", "RUN"), help="call this run's arm NAME"
    )
    parser.add_argument("--ignore", nargs="+", default=(), metavar="SETTING", help="does not tell arms apart")
    parser.add_argument("--plot", type=Path, help="draw the learning curves into this .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if not all(map(math.isfinite, args.targets)):
        raise ValueError(f"--targets must be finite, not {args.targets}")
    if args.plot:
        check_plot_path(args.plot)
    ignored = [name.replace("-", "_") for name in args.ignore]
    report = compare_runs(args.runs, args.targets, args.metric, args.baseline, ignored, dict(args.name))
    print(json.dumps(report, allow_nan=False) if args.json else render_comparison(report))
    if args.plot:
        plot_learning_curves(report, args.plot)
    return 0
