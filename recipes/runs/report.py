"""Group runs into arms by their settings, and compare what each needs to reach a target."""

import argparse
import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmv_rl.text import printable

from .comparison import PAPER_TARGETS, ArmFigures, Axis, Report, compare_runs, seeds_needed
from .statistics import Improvement

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
BOUND_WORDS = {None: "", "lower": "over ", "upper": "under "}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a .zip of such folders")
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
    if args.plot and args.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"the plot {args.plot} must end in .png, .svg or .pdf")
    ignored = [name.replace("-", "_") for name in args.ignore]
    report = compare_runs(args.runs, args.targets, args.metric, args.baseline, ignored, dict(args.name))
    if args.json:
        print(json.dumps(report, allow_nan=False))
    else:
        print_report(report)
    if args.plot:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        plot_report(report).savefig(args.plot, dpi=110)
    return 0


# The tables


def print_report(report: Report) -> None:
    """Print how to read the tables, the arms, their costs to each target, the notes and the verdict."""
    unit, arms = report["unit"], list(report["arms"].values())
    heading = [
        f"{report['metric']} by {unit}. {_models_line(report)}",
        f"The baseline is {arms[0]['label']}. Brackets hold 95% intervals over seeds.",
        f"Area is the mean over the first {report['area_up_to']:,.0f} {unit}. "
        "It and Final are means of the middle half of the seeds.",
        "Chance is how often a seed has more area than one of the baseline's. A speed-up of 2 needs half as much.",
    ]
    if report["stop_at"] is not None:
        heading.append(f"Runs stopped at {report['stop_at']:g}, so each curve is held there and has no final value.")

    print(*map(printable, heading), sep="\n")
    _print_table(
        ["Arm", "Finished", "Area", "Final", "Verifier's time", "Chance", "Against the baseline"],
        [_arm_row(arm) for arm in arms],
    )
    _print_table(
        ["Target", "Arm", "Reached", unit.capitalize(), "Speed-up", "Seconds", "Speed-up in time"],
        [_target_row(arm, index) for index in range(len(arms[0]["targets"])) for arm in arms],
    )
    if report["notes"]:
        print("", *(f"Note: {printable(note)}." for note in report["notes"]), sep="\n")
    print(f"\nVerdict: {printable(report['verdict'])}")


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # As `Text`, a setting is never read as markup.
    print()
    Console(width=10_000).print(table)  # A row stays on one line, for grep and for a pager.


def _models_line(report: Report) -> str:
    return " ".join(f"{role.capitalize()}: {', '.join(names)}." for role, names in report["models"].items())


def _arm_row(arm: ArmFigures) -> list[str]:
    finished = sum(run["finished"] for run in arm["runs"])
    share = arm["verifier_time_share"]
    return [
        arm["label"],
        f"{finished}/{arm['seeds']}",
        _cell(arm["area"], ".2f"),
        _cell(arm["final_iqm"], ".2f"),
        "-" if share is None else f"{share:.0%}",
        _cell(arm["improvement"], ".2f"),
        _against_the_baseline(arm["improvement"]),
    ]


def _against_the_baseline(chance: Improvement | None) -> str:
    if chance is None:
        return "-"
    if not chance["decided"]:
        return f"undecided; {seeds_needed(chance)}"
    return "better" if chance["value"] > 0.5 else "worse"


def _target_row(arm: ArmFigures, index: int) -> list[str]:
    figures = arm["targets"][index]
    return [
        f"{figures['target']:g}",
        arm["label"],
        f"{figures['reached']}/{arm['seeds']}",
        _cell(figures["samples"], ",.0f"),
        _cell(figures["samples_ratio"], ".2f"),
        _cell(figures["seconds"], ",.0f"),
        _cell(figures["seconds_ratio"], ".2f"),
    ]


def _cell(estimate: Mapping[str, Any] | None, style: str) -> str:
    """Spell a figure with its bound and its interval, as in "over 1.85 (at least 1.48)"."""
    if estimate is None:
        return "-"
    text = BOUND_WORDS[estimate.get("bound")] + format(estimate["value"], style)
    low, high = estimate.get("low"), estimate.get("high")
    if low is not None and high is not None:
        return f"{text} ({low:{style}} to {high:{style}})"
    if low is not None:
        return f"{text} (at least {low:{style}})"
    if high is not None:
        return f"{text} (at most {high:{style}})"
    return text


# The figure


def plot_report(report: Report) -> Figure:
    """Draw each arm's learning curve by samples and by time, and the area under it."""
    arms = list(report["arms"].values())
    figure = Figure(figsize=(12, 4.2 + 0.1 * len(arms)), layout="constrained")
    by_samples, by_seconds, areas = figure.subplots(1, 3, width_ratios=[3, 2, 2])

    _plot_curves(by_samples, arms, "samples")
    by_samples.set_xlabel(report["unit"])
    by_samples.set_ylabel(printable(report["metric"]), parse_math=False)
    _plot_curves(by_seconds, arms, "seconds")
    by_seconds.set_xlabel("seconds of training, with the verifier's")
    by_seconds.sharey(by_samples)
    _plot_areas(areas, arms)

    title = printable(f"Interquartile mean and 95% interval over seeds. {_models_line(report)}")
    figure.suptitle(textwrap.fill(title, 130), parse_math=False, fontsize=10)
    return figure


def _plot_curves(axes: Axes, arms: Sequence[ArmFigures], axis: Axis) -> None:
    # More than two bands hide each other, so only the baseline and the best arm get one.
    best = max(arms[1:], key=lambda arm: arm["area"]["value"] if arm["area"] else -math.inf, default=None)
    for index, arm in enumerate(arms):
        points = arm["iqm_curves"][axis]
        at = [point["at"] for point in points]
        colour = f"C{index}"
        dashes = "--" if arm["placebo"] else ("-", "-.", ":")[index // 10 % 3]  # There are ten colours.
        marker = "." if len(points) == 1 else ""
        axes.plot(at, [point["value"] for point in points], color=colour, linestyle=dashes, marker=marker)
        if index == 0 or arm is best:
            low = np.array([point["low"] for point in points], float)
            high = np.array([point["high"] for point in points], float)
            axes.fill_between(at, low, high, color=colour, alpha=0.15, linewidth=0)


def _plot_areas(axes: Axes, arms: Sequence[ArmFigures]) -> None:
    """Draw each arm's area. The labels have the curves' colours, and so are the legend too."""
    labels = [textwrap.fill(f"{printable(arm['label'])} (n = {arm['seeds']})", 36) for arm in arms]
    axes.set_yticks(range(len(arms)), labels, parse_math=False)
    for index, (arm, label) in enumerate(zip(arms, axes.get_yticklabels(), strict=True)):
        colour = f"C{index}"
        label.set_color(colour)
        if area := arm["area"]:
            axes.plot(np.array([area["low"], area["high"]], float), [index, index], color=colour, linewidth=3)
            axes.plot(area["value"], index, "o", color=colour, markersize=8)
    axes.set(xlabel="area under the curve", ylim=(len(arms) - 0.5, -0.5))
