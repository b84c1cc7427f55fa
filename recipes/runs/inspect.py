"""Write one HTML page of a run: its curves, its groups side by side, and the verifier's worst misrankings."""

import argparse
import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmv_rl.files import number

from .folder import StepLog, read_config
from .saved_rollouts import FILES, Selection, select

# Each chart's title, and for each of its lines the key in a recipe's metrics.jsonl.
CHARTS = {
    "Held-out accuracy": {"accuracy": "eval/accuracy"},
    "Held-out success": {"success": "eval/success"},
    "Held-out score": {"judge": "eval/verifier_score", "referee": "eval/referee_score"},
    "Correctness in training": {"correctness": "rewards/correct/mean"},
    "Success in training": {"success": "train/success"},
    "Score in training": {"judge": "verifier/mean", "referee": "verifier/referee_mean"},
    "The guard's trust": {"trust": "verifier/trust"},
    "Gaming alarm": {"alarm": "verifier/hacking_alarm"},
    "Right answers ranked above wrong ones": {"share": "verifier/pairwise_accuracy"},
    "Tokens in a completion": {"tokens": "completions/mean_length"},
}
# Where there is no such file, these keys are averaged from the rollouts' fields.
FROM_ROLLOUTS = {"rewards/correct/mean": "label", "verifier/mean": "score", "verifier/referee_mean": "referee_score"}
COLOURS = ("#0072b2", "#d55e00")  # Colour-blind readers can tell these apart.
MOST_POINTS = 300
# A browser would hide these, or let them reverse the text that follows, so the page would not show what the judge read.
UNSEEN_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")

Curve = Mapping[float, float]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="RUN", help="a recipe's run folder, or a reward's save_rollouts file"
    )
    parser.add_argument(
        "--output", type=Path, help="an .html file; default: inspect.html in the folder, or beside the file"
    )


def run(args: argparse.Namespace) -> int:
    path = args.path
    output = args.output or (path / "inspect.html" if path.is_dir() else path.with_name(f"{path.name}.html"))
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output must end in .html, and {output} does not")
    page = render_page(path)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8", errors="replace")  # A policy can write half of a surrogate pair.
    print(f"Wrote {output}")
    return 0


def render_page(path: Path) -> str:
    """Return the page of a run's folder or of a file of rollouts. It has no script, and escapes all outside text."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    is_a_run = path.is_dir() and read_config(path) is not None
    selection = select(path)
    if not (is_a_run or selection.groups or selection.held_out):
        lacking = f"no config.json and no {FILES['train']}" if path.is_dir() else "no JSON line with a 'completion'"
        raise ValueError(f"{path} is no run and holds no saved rollouts, having {lacking}")

    curves = _logged_curves(path / "metrics.jsonl") if is_a_run else _averaged_curves(selection)
    charts = {}
    for title, keys in CHARTS.items():
        lines = {name: curves[key] for name, key in keys.items() if curves.get(key)}
        if lines:
            charts[title] = _draw(title, lines)

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["show_controls"] = _show_controls
    return templates.get_template("inspect.html").render(title=path.resolve().name, charts=charts, found=selection)


def _show_controls(text: str) -> str:
    return UNSEEN_CONTROLS.sub(lambda control: f"⟨U+{ord(control[0]):04X}⟩", text)


def _logged_curves(file: Path) -> dict[str, Curve]:
    curves: dict[str, dict[float, float]] = {key: {} for keys in CHARTS.values() for key in keys.values()}
    for row in StepLog(file):
        for key, curve in curves.items():
            step, value = number(row["step"]), number(row.get(key))
            if step is not None and value is not None:
                curve[step] = value
    return dict(curves)


def _averaged_curves(selection: Selection) -> dict[str, Curve]:
    return {key: selection.means(name) for key, name in FROM_ROLLOUTS.items()}


def _draw(title: str, lines: Mapping[str, Curve]) -> str:
    """Draw a small chart, and return it as the address of an image that needs no file."""
    figure = Figure(figsize=(3.7, 2.3))
    axes = figure.add_axes((0.14, 0.2, 0.82, 0.58))
    for (name, curve), colour in zip(lines.items(), COLOURS, strict=False):
        # A long run's neighbouring steps are averaged.
        stretches = np.array_split(np.array(sorted(curve.items())), min(len(curve), MOST_POINTS))
        steps, values = np.array([stretch.mean(axis=0) for stretch in stretches]).T
        axes.plot(
            steps, values, color=colour, marker="o", markersize=3, markevery=[-1], label=f"{name} {values[-1]:.3g}"
        )
    low, high = axes.dataLim.intervaly
    axes.update_datalim([(0, min(low, 0)), (0, max(high, 1))])
    axes.autoscale_view()
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=18)
    axes.set_xlabel("step", fontsize=8, labelpad=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 0.96), ncols=2, fontsize=8, frameon=False, handlelength=1)

    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
