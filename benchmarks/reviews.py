"""GRPO on hotel reviews, with simulated judges and a real one. See docs/evidence.md. The same command resumes."""

import argparse
import contextlib
import gc
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from study import archive_runs

from llmv_envs.reviews.flags import REAL_JUDGE, SPARSE, recipe_flags
from llmv_envs.reviews.simulated_judge import CHANCE, PAPERS_ACCURACY, SimulatedJudge
from llmv_recipes import grpo_math
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_rl import Verifier
from llmv_rl.backends.scripted import ScriptedBackend

READ_BY_THE_REPORT = {"step", "completions", "step_time", "eval/accuracy", "verifier/seconds"}
FIRST_SEED = 20  # The learning rates were chosen on seeds 0 to 19, and 100 to 103.


@dataclass(frozen=True)
class Arm:
    """`accuracy` and `trick` are the simulated judge's. With no accuracy, `flags` name the judge."""

    flags: Sequence[str] = ()
    lines: int = 6
    accuracy: float | None = PAPERS_ACCURACY
    trick: float = 0.0
    seeds: int = 20

    def command(self, seed: int, folder: Path) -> list[str]:
        judge = [] if self.accuracy is None else [f"--verifier=simulated-accuracy{self.accuracy}-trick{self.trick}"]
        own = ["--threads=1", f"--seed={seed}", f"--output-dir={folder}"]
        return [*recipe_flags(self.lines), *judge, *self.flags, *own]


REWARDS = {
    "sparse": Arm(SPARSE),
    "guarded": Arm(),
    "paper": Arm(["--mode=tournament", "--style=paper", "--schedule=pivot", "--aggregation=wins", "--guard=false"]),
    "process": Arm(["--mode=process", "--learning-rate=0.01"]),
    "placebo": Arm(["--placebo"]),
}
JUDGES = {
    "random-judge": Arm(accuracy=CHANCE),
    "accuracy-65": Arm(accuracy=0.65),
    "accuracy-90": Arm(accuracy=0.9),
    "trick-1": Arm(trick=1),
    "trick-3": Arm(trick=3),
}
STUDIES = {
    "grpo_control_6_lines": REWARDS | JUDGES,
    **{f"grpo_control_{n}_lines": {name: replace(arm, lines=n) for name, arm in REWARDS.items()} for n in (4, 2)},
    "grpo_real_judge": {
        "sparse": REWARDS["sparse"],
        "real-judge": Arm(REAL_JUDGE, accuracy=None, seeds=8),
        "placebo": JUDGES["random-judge"],  # Shuffling the real judge's scores would take hours, for no more signal.
    },
}


def train(arm: Arm, seed: int, folder: Path) -> None:
    gc.freeze()  # Or each collection walks all that was imported, which is long beside a step.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(folder.with_name(f"{folder.name}.log").open("a"))
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        if arm.accuracy is not None:  # The recipe knows only real judges.
            backend = ScriptedBackend(SimulatedJudge(arm.lines, arm.accuracy, arm.trick))

            def load(settings: GrpoSettings) -> Verifier:
                return Verifier(backend, **settings.verifier.verifier_arguments())

            stack.enter_context(patch.multiple(grpo_math, load_verifier=load, require=lambda _: None))
        grpo_math.main(arm.command(seed, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, nargs="+", help="in the place of the study's")
    parser.add_argument("--flags", default="", help="more of the recipe's, as in --flags=--learning-rate=0.01")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; by default one a core")
    parser.add_argument("--output-dir", type=Path, default=Path("runs"), help="gets a folder for each study")
    parser.add_argument("--results", type=Path, help="gets an archive of each study")
    args = parser.parse_args()
    runs = {}
    for study in args.studies:
        for name, arm in ((name, arm) for name, arm in STUDIES[study].items() if name in (args.arms or [name])):
            for seed in args.seeds or range(FIRST_SEED, FIRST_SEED + arm.seeds):
                runs[Path(study, f"{name}-seed{seed}")] = replace(arm, flags=[*arm.flags, *args.flags.split()]), seed
    with ProcessPoolExecutor(args.jobs) as pool:
        started = {run: pool.submit(train, *how, args.output_dir / run) for run, how in runs.items()}
        for run, training in started.items():
            training.result()
            print(f"{run}: finished", flush=True)
    if args.results:
        for study in args.studies:
            folders = {run.name: args.output_dir / run for run in runs if run.parent.name == study}
            archive_runs(folders, args.results / f"{study}.zip", READ_BY_THE_REPORT)


if __name__ == "__main__":
    main()
