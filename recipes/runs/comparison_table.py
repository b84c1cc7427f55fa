"""A comparison of runs as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from llmv_rl.analysis.table import printable

from .conclusion import seeds_needed

_BOUNDS = {None: "", "lower": "over ", "upper": "under "}


def render_comparison(report: dict[str, Any]) -> str:
    arms, unit = report["arms"], report["unit"]
    heading = [
        f"{report['metric']} by {unit}. {models_line(report)}",
        f"The baseline is {arms[report['baseline']]['label']}. Brackets hold 95% intervals over seeds.",
        f"Area is the mean over the first {report['area_up_to']:,.0f} {unit}. "
        "It and Final are means of the middle half of the seeds.",
        "Chance is how often a seed has more area than one of the baseline's. A speed-up of 2 needs half as much.",
    ]
    blocks = [
        list(map(printable, heading)),
        _aligned(_arm_rows(arms)),
        _aligned(_target_rows(arms, unit)),
        [f"Note: {printable(note)}." for note in report["notes"]],
        [f"Verdict: {printable(report['verdict'])}"],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def models_line(report: dict[str, Any]) -> str:
    return " ".join(f"{role.capitalize()}: {', '.join(names)}." for role, names in report["models"].items())


def _arm_rows(arms: dict[str, Any]) -> list[list[str]]:
    rows = [["Arm", "Finished", "Area", "Final", "Verifier's time", "Chance", "Against the baseline"]]
    for arm in arms.values():
        finished = f"{sum(run['finished'] for run in arm['runs'])}/{arm['seeds']}"
        share = "-" if arm["verifier_time_share"] is None else f"{arm['verifier_time_share']:.0%}"
        area, final, chance = (_figure(arm[name], ".2f") for name in ("area", "final_iqm", "improvement"))
        rows.append([arm["label"], finished, area, final, share, chance, _standing(arm["improvement"])])
    return rows


def _standing(improvement: dict[str, Any] | None) -> str:
    if improvement is None:
        return "-"
    if improvement["decided"]:
        return "better" if improvement["value"] > 0.5 else "worse"
    return f"undecided; {seeds_needed(improvement)}"


def _target_rows(arms: dict[str, Any], unit: str) -> list[list[str]]:
    rows = [["Target", "Arm", "Reached", unit.capitalize(), "Speed-up", "Seconds", "Speed-up in time"]]
    for at_target in zip(*(arm["targets"] for arm in arms.values()), strict=True):
        for arm, each in zip(arms.values(), at_target, strict=True):
            costs = [_figure(each["samples"], ",.0f"), _figure(each["samples_ratio"], ".2f")]
            costs += [_figure(each["seconds"], ",.0f"), _figure(each["seconds_ratio"], ".2f")]
            rows.append([f"{each['target']:g}", arm["label"], f"{each['reached']}/{arm['seeds']}", *costs])
    return rows


def _figure(figure: dict[str, Any] | None, style: str) -> str:
    if figure is None:
        return "-"
    text = f"{_BOUNDS[figure.get('bound')]}{figure['value']:{style}}"
    low, high = (None if figure.get(end) is None else format(figure[end], style) for end in ("low", "high"))
    if low and high:
        return f"{text} ({low} to {high})"
    return f"{text} (at least {low})" if low else f"{text} (at most {high})" if high else text


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
