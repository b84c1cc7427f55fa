"""Run a study's arms and seeds, archive the runs, and report. The same command goes on where it stopped."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).parent
LLMV = [sys.executable, "-c", "from llmv_rl.cli import main; raise SystemExit(main())"]
# One thread a run, so that runs side by side do not slow each other and their times compare.
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"], "1")
KEPT_METRICS = {
    *("step", "episode", "completions", "train/seconds", "step_time", "train/success", "rewards/correct/mean"),
    *("eval/success", "eval/base_success", "eval/accuracy", "frac_reward_zero_std", "completions/mean_length"),
    *("verifier/seconds", "verifier/mean", "verifier/only_gradient_share"),
}


def train(file: Path, settings: dict[str, Any], seed: int, folder: Path) -> Path | None:
    """The finished run's folder, or `None` if it failed."""
    overrides = [f"--set={name}={value}" for name, value in {**settings, "seed": seed}.items()]
    command = [*LLMV, "sweep", str(file), f"--output-dir={folder}", *overrides]
    ended = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True)
    outcome = f"failed\n{ended.stdout}{ended.stderr}" if ended.returncode else "finished"
    print(f"{folder.name}, seed {seed}: {outcome}", flush=True)
    return None if ended.returncode else folder / f"seed={seed}"


def archive(run: Path, target: Path) -> None:
    """Keeps what `llmv report` reads, and none of this machine's paths."""
    target.mkdir(parents=True, exist_ok=True)
    config = json.loads((run / "config.json").read_bytes())
    config["settings"]["output_dir"] = None
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    thinned = ({name: _rounded(value) for name, value in row.items() if name in KEPT_METRICS} for row in rows)
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in thinned)
    (target / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
    shutil.copyfile(run / "summary.json", target / "summary.json")


def _rounded(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="dsrl, grpo, or a sweep file that also has 'arms' and 'targets'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; by default one a core")
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, nargs="+", help="in the place of the study's")
    parser.add_argument("--output-dir", type=Path, help="for the whole runs; default: runs/study-NAME")
    parser.add_argument("--results", type=Path, help="for the thinned ones; default: results in --output-dir")
    args = parser.parse_args()
    known = {path.stem: path for path in (HERE / "studies").glob("*.yaml")}
    file = known.get(args.study, Path(args.study))
    if not file.is_file() or args.jobs < 1:
        parser.error(f"the study must be a file or one of {', '.join(sorted(known))}, and --jobs at least 1")
    study = yaml.safe_load(file.read_bytes())
    if unknown := set(args.arms or ()) - set(study["arms"]):
        parser.error(f"no arm {unknown.pop()!r}; the arms are {', '.join(study['arms'])}")
    output = args.output_dir or Path("runs") / f"study-{file.stem}"
    results = args.results or output / "results"

    def complete(arm: str, seed: int) -> Path | None:
        if (run := train(file, study["arms"][arm], seed, output / arm)) is None:
            return None
        archive(run, target := results / f"{arm}-seed{seed}")
        return target

    seeds, arms = args.seeds or study["parameters"]["seed"]["values"], args.arms or study["arms"]
    with ThreadPoolExecutor(args.jobs) as pool:
        archived = list(pool.map(lambda job: complete(*job), [(arm, seed) for seed in seeds for arm in arms]))
    report = [*(str(each) for each in archived if each), "--targets", *map(str, study["targets"])]
    status = subprocess.run([*LLMV, "report", *report, f"--plot={output / 'curves.png'}"]).returncode
    return status or int(None in archived)


if __name__ == "__main__":
    sys.exit(main())
