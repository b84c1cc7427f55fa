"""A picture of each arm's learning curve, by samples and by wall-clock time, and of the area under it."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llmv_rl.analysis.table import printable

from .comparison_table import models_line


def plot_learning_curves(report: dict[str, Any], path: Path) -> None:
    arms = list(report["arms"].values())
    figure = Figure(figsize=(12, 4.2 + 0.1 * len(arms)), layout="constrained")
    *panels, bars = figure.subplots(1, 3, width_ratios=[3, 2, 2])
    # More than two bands hide each other, so the other arms' intervals are left to the last panel.
    best = max(arms[1:], key=lambda arm: arm["area"]["value"] if arm["area"] else -np.inf, default=None)
    labels = {"samples": report["unit"], "seconds": "seconds of training, with the verifier's"}
    for axes, (axis, label) in zip(panels, labels.items(), strict=True):
        for index, arm in enumerate(arms):
            points = arm["iqm_curves"][axis]
            at, mean, low, high = (np.array([p[key] for p in points], float) for key in ("at", "value", "low", "high"))
            dashes = "--" if arm["placebo"] else ("-", "-.", ":")[index // 10 % 3]
            axes.plot(at, mean, color=f"C{index}", linestyle=dashes, marker="." if len(at) == 1 else "")
            if index == 0 or arm is best:
                axes.fill_between(at, low, high, color=f"C{index}", alpha=0.15, linewidth=0)
        axes.set_xlabel(label)
    panels[1].sharey(panels[0])
    panels[0].set_ylabel(printable(report["metric"]), parse_math=False)
    _plot_areas(bars, arms)
    title = printable(f"Interquartile mean and 95% interval over seeds. {models_line(report)}")
    figure.suptitle(textwrap.fill(title, 130), parse_math=False, fontsize=10)
    figure.savefig(path, dpi=110)


def _plot_areas(axes: Axes, arms: list[dict[str, Any]]) -> None:
    """Its labels, in the curves' colours, are the legend too."""
    names = [textwrap.fill(f"{printable(arm['label'])} (n = {arm['seeds']})", 36) for arm in arms]
    axes.set_yticks(range(len(arms)), names, parse_math=False)
    for index, (arm, text) in enumerate(zip(arms, axes.get_yticklabels(), strict=True)):
        text.set_color(f"C{index}")
        if area := arm["area"]:
            axes.plot(np.array([area["low"], area["high"]], float), [index] * 2, color=f"C{index}", linewidth=3)
            axes.plot(area["value"], index, "o", color=f"C{index}", markersize=8)
    axes.set(xlabel="area under the curve", ylim=(len(arms) - 0.5, -0.5))
