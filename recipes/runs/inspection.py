"""A run as one HTML page. It has no script and loads nothing, and all text from the run is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from llmv_rl.text import shorten

from .folder import StepLog, read_config
from .rollouts import FILES, Group, Row, number, select, why

CURVES = {
    "eval/accuracy": "Held-out accuracy",
    "eval/success": "Held-out success",
    "eval/verifier_score": "Held-out score by the verifier",
    "rewards/correct/mean": "Correctness in training",
    "train/success": "Success in training",
    "verifier/mean": "The verifier's mean score",
    "verifier/trust": "The guard's trust",
    "verifier/pairwise_accuracy": "Right answers ranked above wrong ones",
    "completions/mean_length": "Tokens in a completion",
}
LONGEST_TEXT, MOST_POINTS, WIDTH, HEIGHT = 20_000, 300, 280, 110

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem; color: #1c2330; background: #fff }
figure { display: inline-block; margin: 0 1.5rem 1rem 0 } svg { overflow: visible; margin: .5rem 0 1.2rem 3rem }
svg text { font-size: 11px; fill: #556 } figcaption { font-weight: 600 }
section { border-top: 1px solid #ccd; padding: .6rem 0 } .row { display: flex; gap: .6rem; overflow-x: auto }
article { flex: 0 0 19rem; border: 1px solid #ccd; border-top: 4px solid #99a; border-radius: 4px; padding: .5rem }
article.right { border-top-color: #0072b2 } article.wrong { border-top-color: #d55e00 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 22rem; overflow-y: auto; font-size: 13px }
table { font-size: 13px; border-collapse: collapse } td { padding: 0 .5rem 0 0; vertical-align: top }
small { color: #556 }
"""


def page_of(folder: Path) -> str:
    if not read_config(folder):
        raise ValueError(f"{folder} is no run, having no config.json")
    found, metrics = select(folder), list(StepLog(folder / "metrics.jsonl"))
    body = [f"<h1>{_text(folder.resolve().name)}</h1>", *(_curve(*each, metrics) for each in CURVES.items())]
    if found.groups:
        share = f"In {found.misranked:,} of {found.groups:,} groups, a worse completion scored above a better one."
        is_judged = any(why(row) and row.get("label") is not None for group in found.spread for row in group.rows)
        body += _part("The worst misrankings", share, found.worst) if is_judged else []
        body += _part("Through the run", "Each group is sorted by its reward, highest first.", found.spread)
    else:
        body.append(f"<p>This run has no completions in {FILES['train']}. Give GRPO --save-rollouts to keep them.</p>")
    if found.held_out:
        body += _part("The last evaluation", "Each completion was scored by itself.", found.held_out)
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += f"<title>{_text(folder.resolve().name)}</title><style>{_STYLE}</style>"
    return "\n".join([f'<!doctype html><html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])


def _curve(name: str, title: str, metrics: Sequence[Row]) -> str:
    points = [(row["step"], value) for row in metrics if (value := number(row.get(name))) is not None]
    if not points:
        return ""
    size = -(-len(points) // MOST_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    steps, values = [run[-1][0] for run in runs], [sum(value for _, value in run) / len(run) for run in runs]
    low, high, last = min(0, *values), max(1, *values), max(1, *steps)
    places = [(WIDTH * x / last, HEIGHT * (high - y) / (high - low)) for x, y in zip(steps, values, strict=True)]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    labels = [(-6, 8, f"{high:.3g}"), (-6, HEIGHT, f"{low:.3g}"), (WIDTH, HEIGHT + 14, f"step {last:,}")]
    return (
        f'<figure><figcaption>{title}: {values[-1]:.3g}</figcaption><svg width="{WIDTH}" height="{HEIGHT}" role="img">'
        f'<path d="M0 0V{HEIGHT}H{WIDTH}" fill="none" stroke="#99a"/>'
        f'<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="2"/>'
        f'<circle cx="{places[-1][0]:.1f}" cy="{places[-1][1]:.1f}" r="3" fill="#0072b2"/>'
        + "".join(f'<text x="{x}" y="{y}" text-anchor="end">{label}</text>' for x, y, label in labels)
        + "</svg></figure>"
    )


def _part(title: str, remark: str, groups: Iterable[Group]) -> list[str]:
    return [f"<h2>{title}</h2><p>{remark}</p>", *map(_group, groups)]


def _group(group: Group) -> str:
    first = group.rows[0]
    facts = [f"Step {_text(first['step'])}"]
    facts += [f"a worse completion leads by {group.misranking:.3g}"] * (group.misranking > 0)
    facts += [f"the reference is {_text(first.get('reference'))}"] * (first.get("reference") is not None)
    rows = sorted(group.rows, key=lambda row: -(number(row.get("reward")) or 0))
    largest = max((abs(number(step.get("credit")) or 0) for row in rows for step in _steps(row)), default=0)
    cards = "".join(_card(row, largest or 1) for row in rows)
    heading = f"<small>{'; '.join(facts)}</small><pre>{_text(first.get('task'))}</pre>"
    return f'<section>{heading}<div class="row">{cards}</div></section>'


def _card(row: Row, largest_credit: float) -> str:
    said, label = why(row), number(row.get("label"))
    verdict = "" if label is None else "right" if label >= 1 else "wrong" if label <= 0 else "partly right"
    figures = {"reward": row.get("reward"), "advantage": row.get("advantage"), "score": said.get("score")}
    line = ", ".join(f"{name} {value:.3f}" for name, each in figures.items() if (value := number(each)) is not None)
    text = "".join(_step(step, largest_credit) for step in _steps(row)) or _text(row["candidate"])
    met = said.get("criteria", {}) | ({"Pleads its case": said["plea"]} if said.get("plea") else {})
    criteria = "".join(f"<tr><td>{number(each) or 0:.2f}<td>{_text(name)}" for name, each in met.items())
    notes = [("Analysis", each) for each in said.get("analyses", ())] + [("Error", said.get("error"))] * bool(
        said.get("error")
    )
    details = "".join(f"<details><summary>{title}</summary><pre>{_text(each)}</pre></details>" for title, each in notes)
    heading = f"<b>{verdict.capitalize()}</b> <small>{line}</small>"
    content = f"{heading}<pre>{text}</pre><table>{criteria}</table>{details}"
    return f'<article class="{verdict.replace(" ", "-")}">{content}</article>'


def _steps(row: Row) -> list[Row]:
    return why(row).get("steps", [])


def _step(step: Row, largest_credit: float) -> str:
    """Blue for credit and orange for blame, which colour-blind readers can tell apart."""
    credit, score = number(step.get("credit")) or 0, number(step.get("score")) or 0
    colour = f"rgba({'0,114,178' if credit > 0 else '213,94,0'},{0.45 * abs(credit) / largest_credit:.2f})"
    title = f"credit {credit:+.3f}, score {score:.3f}"
    return f'<span style="background:{colour}" title="{title}">{_text(step.get("text"))}</span>'


def _text(value: Any) -> str:
    return escape(shorten(str(value), LONGEST_TEXT).encode(errors="replace").decode())
