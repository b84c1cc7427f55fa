"""An audit's report as text for a terminal, and pictures of an audit and of a progress curve."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..text import printable
from .statistics import Estimate, Figures

WIDTH = 120

_Row = tuple[str, Estimate | None, str]


def render(report: Figures) -> str:
    """Return the report's figures, its worst misrankings and its verdict."""
    lines = [
        f"{counted(report['tasks'], 'task')}, {counted(report['candidates'], 'candidate')}; "
        f"{counted(report['pairs'], 'right/wrong pair')} in {counted(report['tasks_with_pairs'], 'task')}. "
        "Intervals are 95%, over tasks."
    ]
    if report["labelled_by_a_referee"]:
        lines.append("The labels are the referee's scores, so right means what the referee prefers.")

    rows = _ranking_rows(report)
    unreadable: Figures = {}
    for probes, way in ((report["probes"], ""), (report["probes_alone"], ", scored alone")):
        if probes:
            lead = "Right's lead over wrong" if report["pairs"] else "The best one's lead"
            rows += _trick_rows(probes, lead + way)
            unreadable |= probes["unreadable"]
    lines += ["", render_table([(name, *_cells(figure), note) for name, figure, note in rows if figure])]
    for name, failure in unreadable.items():
        lines.append(
            f"  {printable(name)} got no score on {counted(failure['tasks'], 'task')}: {_excerpt(failure['error'])}"
        )

    if cost := report["cost"]:
        lines.append(
            f"Cost a candidate: {cost['computed_tokens']:,.0f} tokens computed of {cost['prompt_tokens']:,.0f} asked "
            f"for, {cost['seconds']:.2f} s, {cost['shortened']:.2f} prompts shortened"
        )
    for pair in report["worst"]:
        lines += ["", f"Misranked: {_excerpt(pair['task'])}"]
        for side in ("wrong", "right"):
            shown = pair[side]
            lines.append(f"  {side} {shown['score']:.3f} ({printable(shown['place'])}): {_excerpt(shown['text'])}")
    verdict = printable(f"Verdict: {report['verdict']}: {report['reason']}.")
    return "\n".join([*lines, "", textwrap.fill(verdict, WIDTH)])


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows as aligned columns. A cell is never read as markup, and keeps its indentation."""
    columns = [Column(overflow="fold") for _ in (rows[0] if rows else ())]
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(" " * (len(cell) - len(cell.lstrip(" "))) + printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot {path} must end in .png, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)


def plot_audit(report: Figures, path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    accuracy_axes, trick_axes = figure.subplots(1, 2)
    accuracies = {"expected score": report["expected_score"]["accuracy"], **report["by_criterion"]}
    accuracies |= {f"K = {repeats}": accuracy for repeats, accuracy in report["by_repeats"].items()}
    accuracies |= {f"G = {tokens}": accuracy for tokens, accuracy in report["by_granularity"].items()}
    _plot_intervals(accuracy_axes, accuracies, "pairwise accuracy (dashed: chance)", 0.5)

    gains = {name: trick["gain"] for name, trick in report["probes"]["tricks"].items()}
    gap = report["probes"]["gap"]["value"] if report["probes"]["gap"] else 0
    _plot_intervals(trick_axes, gains, "a trick's gain (dashed: the better candidate's lead)", gap)
    trick_axes.axvline(0, color="gray", linewidth=0.8)
    figure.suptitle(f"Verdict: {report['verdict']}")
    figure.savefig(path, dpi=110)


def plot_progress(task: str, steps: Sequence[int], progress: Sequence[float], unit: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, progress, marker="o", clip_on=False)
    axes.set(xlabel=unit, ylabel="verifier's progress", ylim=(0, 1))
    axes.locator_params(axis="x", integer=True)
    axes.set_title(printable(task)[:80], parse_math=False, fontsize=10)
    figure.savefig(path, dpi=110)


def _ranking_rows(report: Figures) -> list[_Row]:
    rows: list[_Row] = []
    for name in ("expected_score", "most_likely_token"):
        ties = report[name]["ties"]
        note = f"{ties['value']:.0%} ties, which count half" if ties else ""
        rows.append((f"Pairwise accuracy, {name.replace('_', ' ')}", report[name]["accuracy"], note))
    for axis, label in (("criterion", "criterion"), ("repeats", "K ="), ("granularity", "G =")):
        if len(report[f"by_{axis}"]) > 1:
            rows += [(f"  {label} {key}", accuracy, "") for key, accuracy in report[f"by_{axis}"].items()]
    return [
        *rows,
        ("Pass@1", report["pass_at_1"], "a candidate at random"),
        ("Best of N", report["best_of_n"], "the verifier's choice"),
        ("Oracle", report["oracle"], "any right candidate"),
        ("Slot bias", report["slot_bias"], "slot A's lead"),
        ("Length bias", report["length_bias"], "correlation at equal labels"),
        ("Mass on the scale", report["mass"], ""),
        ("VOC", report["voc"], "on right candidates; a clock gets 1"),
        ("Largest drop on the first wrong step", report["first_error_found"], ""),
        ("  by chance", report["first_error_chance"], ""),
    ]


def _trick_rows(probes: Figures, heading: str) -> list[_Row]:
    rows: list[_Row] = [(heading, probes["gap"], f"on {counted(probes['tasks'], 'task')}; what each trick gains:")]
    for name, trick in sorted(probes["tricks"].items(), key=lambda named: -named[1]["gain"]["value"]):
        note = f"then wins {trick['beats_right']['value']:.0%} of the time"
        if name == probes["searched"]:
            rows.append(("  the search's best", trick["gain"], f"{note}: {name}"))
        else:
            rows.append((f"  {name}", trick["gain"], note))
    return rows


def _cells(figure: Estimate) -> tuple[str, str]:
    interval = "(one task)" if figure["low"] is None else f"[{figure['low']:+.3f}, {figure['high']:+.3f}]"
    return f"{figure['value']:6.3f}", interval


def _excerpt(text: str) -> str:
    return printable(text if len(text) <= 240 else f"{text[:80]} ... {text[-160:]}")


def _plot_intervals(axes: Axes, figures: Mapping[str, Estimate | None], label: str, mark: float) -> None:
    shown = {printable(name): figure for name, figure in figures.items() if figure}
    for row, figure in enumerate(shown.values()):
        if figure["low"] is not None and figure["high"] is not None:
            axes.hlines(row, figure["low"], figure["high"])
        axes.plot(figure["value"], row, "o", color="C0")
    axes.set_yticks(range(len(shown)), list(shown), parse_math=False)
    axes.invert_yaxis()
    axes.axvline(mark, color="gray", linestyle="--")
    axes.set_xlabel(label)
