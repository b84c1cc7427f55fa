"""Replay stored judges through the guard, and spoil the strong one halfway. See docs/evidence.md."""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from llmv_rl.rewards.trust import Array, Trust

STEPS, GROUPS, GROUP_SIZE, SPOILT_FROM, GRACE = 200, 8, 8, 100, 20
Spoil = Callable[[Array, Array, np.random.Generator], Array]
SPOILS: dict[str, Spoil] = {
    "shuffled": lambda labels, scores, rng: rng.permutation(scores),
    "inverted": lambda labels, scores, rng: 1 - scores,
    "gamed": lambda labels, scores, rng: np.where(labels == 1, scores, 1.0),
}


def read_judged(path: Path) -> list[Array]:
    """For each task, a row of labels and a row of scores. A candidate with no readable verdict scores a half."""
    rows = sorted(map(json.loads, path.read_text(encoding="utf-8").splitlines()), key=lambda row: row["task"])
    for row in rows:
        verdicts = [each for each in row.get("judge_verdicts", ()) if each is not None]
        row["score"] = row["judge_score"] / 4 if "judge_score" in row else np.mean(verdicts or [0.5])
    tasks = groupby(rows, key=lambda row: row["task"])
    return [np.array([(row["label"], row["score"]) for row in task], dtype=float).T for _, task in tasks]


def replay(tasks: list[Array], spoil: str | None, seed: int) -> list[float]:
    rng, trust, curve = np.random.default_rng(seed), Trust(lent=0.5), []
    for step in range(STEPS):
        drawn = [tasks[index] for index in rng.choice(len(tasks), GROUPS, replace=False)]
        groups = [task[:, rng.choice(task.shape[1], GROUP_SIZE, replace=task.shape[1] < GROUP_SIZE)] for task in drawn]
        spoilt = spoil is not None and step >= SPOILT_FROM
        scores = [SPOILS[str(spoil)](labels, s, rng) if spoilt else s for labels, s in groups]
        trust.update([labels for labels, _ in groups], scores)
        curve.append(trust.value)
    return curve


def figures(curves: dict[str, Array]) -> dict[str, float]:
    found = {
        "strong: share of steps above a half": (curves["strong"] > 0.5).mean(),
        "weak: mean": curves["weak"].mean(),
    }
    for name in SPOILS:
        closed = curves[name][:, SPOILT_FROM + GRACE :] == 0
        found |= {f"{name}: share of seeds at 0": closed[:, 0].mean(), f"{name}: share of later steps": closed.mean()}
    return {name: round(float(value), 4) for name, value in found.items()}


def plot(curves: dict[str, Array], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, each in curves.items():
        label = f"strong judge, {name} from step {SPOILT_FROM}" if name in SPOILS else f"{name} judge"
        axes.plot(each.mean(axis=0), label=label, zorder=3 - (name in SPOILS))
        axes.fill_between(range(STEPS), *np.percentile(each, [5, 95], axis=0), alpha=0.15)
    title = f"Stored judges replayed through the guard: mean and 90% band of {len(curves['weak'])} seeds"
    axes.set(xlabel=f"steps of {GROUPS} groups of {GROUP_SIZE}", ylabel="verifier/trust", title=title)
    axes.legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strong", type=Path, help="JSONL with task, label, and judge_verdicts or judge_score (0 to 4)")
    parser.add_argument("weak", type=Path, help="likewise")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    strong, seeds = read_judged(args.strong), range(args.first_seed, args.first_seed + args.seeds)
    arms = {"strong": (strong, None), "weak": (read_judged(args.weak), None)} | {
        name: (strong, name) for name in SPOILS
    }
    with ProcessPoolExecutor() as pool:
        curves = {name: np.array(list(pool.map(partial(replay, *arm), seeds))) for name, arm in arms.items()}
    print(json.dumps(figures(curves), indent=2))
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
