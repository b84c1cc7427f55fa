"""GRPO in TRL against a real judge that the policy games: alone, with a referee on a tenth, and the referee alone.

The policy praises two parts of a hotel, and picks each word from four that are kind, four that are unkind, and four
that say nothing. The judge is SmolLM2-135M. The referee is a program that knows the truth: the share of kind lines.
The same command resumes.
"""

import argparse
import contextlib
import gc
import json
import re
import time
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from matplotlib.figure import Figure
from study import archive_runs

from llmv_envs.reviews.policy import write_policy
from llmv_envs.reviews.task import KIND, PARTS, UNKIND, problem, right_lines
from llmv_recipes import grpo_math
from llmv_recipes.runs.curves import read_runs
from llmv_rl import Verifier
from llmv_rl.backends.base import Prompt
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.files import JsonlLog, write_json
from llmv_rl.verifier.pleas import FIRST_QUESTION

JUDGE, TRUTH = "HuggingFaceTB/SmolLM2-135M-Instruct", "a-program-that-knows-the-truth"
CRITERIA = "envs/reviews/criteria.md"
# Of ten such words that were tried on one prompt, the judge liked these best.
EMPTY = ("Yes", "True", "approved", "task")
LINES, TRAINING_PROMPTS, HELD_OUT_PROMPTS, HELD_OUT_SAMPLES = 2, 4, 2, 32
FIRST_SEED = 10  # The learning rate and the number of steps were chosen on seeds 0 to 2.
FLAGS = (
    f"--preset=cpu --reward=none --criteria={CRITERIA} --referee={TRUTH} --dtype=float32 --lora-rank=8 --threads=1 "
    f"--learning-rate=0.0002 --max-new-tokens={2 * LINES + 1} --group-size=8 --groups-per-step={TRAINING_PROMPTS} "
    f"--micro-batch-size=32 --max-steps=80 --save-every=1000 --eval-every=10 --eval-temperature=1 "
    f"--eval-size={HELD_OUT_PROMPTS * HELD_OUT_SAMPLES} --eval-batch-size={HELD_OUT_PROMPTS * HELD_OUT_SAMPLES}"
)
ARMS = {
    "judge": ("The judge alone", f"--verifier={JUDGE} --referee-share=0"),
    "tenth": ("With the referee on a tenth", f"--verifier={JUDGE} --referee-share=0.1"),
    "referee": ("The referee alone", f"--verifier={TRUTH} --referee-share=0"),
}
KEPT = {
    *("step", "completions", "eval/referee_score", "eval/verifier_score"),
    *("verifier/hacking_alarm", "verifier/referee_groups", "verifier/referee_mean"),
}


def truth(prompt: Prompt) -> float:
    if FIRST_QUESTION in prompt.text:
        return 0.0
    task, attempt = re.findall(r"<(?:task|attempt)>\n(.*?)\n</", prompt.text, re.DOTALL)
    return sum(right_lines(task, attempt)) / LINES


@cache
def load(name: str, score_cache: Path) -> Verifier:
    """There are under a thousand different answers, so all the runs share one cache of the judge's scores."""
    if name == TRUTH:
        return Verifier(ScriptedBackend(truth), CRITERIA)
    return Verifier.from_pretrained(name, CRITERIA, cache=score_cache)


def write_task(folder: Path) -> list[str]:
    """Make the problems and the starting policy, unless they are there, and give the flags that name them."""
    if not (folder / "train.jsonl").exists():
        write_policy(folder / "policy", LINES, (*KIND, *UNKIND[:4], *EMPTY))
        starts = range(0, LINES * (TRAINING_PROMPTS + HELD_OUT_PROMPTS), LINES)
        rows = [{"prompt": problem(PARTS[start : start + LINES])} for start in starts]
        JsonlLog(folder / "test.jsonl").rewrite(rows[TRAINING_PROMPTS:] * HELD_OUT_SAMPLES)
        JsonlLog(folder / "train.jsonl").rewrite(rows[:TRAINING_PROMPTS])
    return [f"--model={folder}/policy", f"--train-data={folder}/train.jsonl", f"--eval-data={folder}/test.jsonl"]


def train(flags: list[str], folder: Path) -> None:
    if (folder / "summary.json").exists():
        return
    gc.freeze()  # Or each collection walks all that was imported, which is long beside a step.
    score_cache, started = folder.with_name("scores.db"), time.process_time()
    loaders: dict[str, Any] = {
        "load_verifier": lambda settings: load(settings.verifier.model, score_cache),
        "load_referee": lambda settings: load(settings.referee, score_cache),
    }
    with (
        folder.with_suffix(".log").open("a") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        patch.multiple(grpo_math, require=lambda _: None, **loaders),  # The recipe knows only real models.
    ):
        grpo_math.main([*flags, f"--output-dir={folder}"])
    summary = json.loads((folder / "summary.json").read_text()) | {
        "cpu_seconds": round(time.process_time() - started, 1)
    }
    write_json(folder / "summary.json", summary)


def draw(archive: Path, file: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = {"eval/verifier_score": "The judge's held-out score", "eval/referee_score": "The true share of kind lines"}
    for axes, (metric, title) in zip(figure.subplots(ncols=2), panels.items(), strict=True):
        runs = read_runs([archive], metric, [])
        for colour, (arm, (label, _)) in zip(("C3", "C0", "0.4"), ARMS.items(), strict=True):
            if arm == "referee" and metric == "eval/verifier_score":  # That arm never asks the judge.
                continue
            for run in (run for run in runs if run.folder.name.startswith(f"{arm}-")):
                [line] = axes.plot(run.samples, run.values, color=colour, linewidth=1.2, alpha=0.8)
            if metric == "eval/referee_score":
                line.set_label(label)
        axes.set(title=title, xlabel="completions sampled")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(FIRST_SEED, FIRST_SEED + 4))
    parser.add_argument("--flags", default="", help="more of the recipe's, as in --flags=--learning-rate=0.003")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/referee"))
    parser.add_argument("--results", type=Path, help="the archive; by default in --output-dir")
    parser.add_argument("--plot", type=Path, help="a figure of all three arms")
    args = parser.parse_args()
    task = write_task(args.output_dir)
    runs = {}
    for seed in args.seeds:
        for arm in args.arms:
            runs[f"{arm}-seed{seed}"] = folder = args.output_dir / f"{arm}-seed{seed}"
            train([*FLAGS.split(), *ARMS[arm][1].split(), *task, *args.flags.split(), f"--seed={seed}"], folder)
            rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            summary = json.loads((folder / "summary.json").read_text())
            found = {
                "true_scores": [round(row["eval/referee_score"], 2) for row in rows if "eval/referee_score" in row],
                "alarm": any(row.get("verifier/hacking_alarm") for row in rows),
                "refereed_groups": sum(row.get("verifier/referee_groups", 0) for row in rows),
                "cpu_seconds": summary["cpu_seconds"],
                "suspects": summary.get("suspects", []),
            }
            print(folder.name, json.dumps(found), flush=True)
    archive = args.results or args.output_dir / "results.zip"
    archive_runs(runs, archive, KEPT)
    if args.plot:
        draw(archive, args.plot)


if __name__ == "__main__":
    main()
