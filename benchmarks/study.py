"""Run a study's arms and seeds, archive the runs, and report. The same command goes on where it stopped."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import yaml

from llmv_recipes.runs.sweep_grid import read_grid

HERE = Path(__file__).parent
STOPPED = 130
LLMV = [sys.executable, "-c", "from llmv_rl.cli import main; raise SystemExit(main())"]
# One thread a run, so that runs side by side do not slow each other and their times compare.
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"], "1")
KEPT_METRICS = {
    *("step", "episode", "completions", "train/seconds", "step_time", "train/success", "rewards/correct/mean"),
    *("eval/success", "eval/base_success", "eval/accuracy", "frac_reward_zero_std", "completions/mean_length"),
    *("verifier/seconds", "verifier/mean", "verifier/only_gradient_share"),
}


def sweep(file: Path, overrides: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    command = [*LLMV, "sweep", str(file), f"--output-dir={folder}", *(f"--set={each}" for each in overrides)]
    return subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True)


def archive(run: Path, target: Path, kept: Collection[str] = KEPT_METRICS) -> None:
    """Keeps what `llmv report` reads, and not where the run lay."""
    target.mkdir(parents=True, exist_ok=True)
    config = json.loads((run / "config.json").read_bytes())
    config = {name: config[name] for name in config if name != "preset_values"}
    config["settings"]["output_dir"] = None
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    thinned = ({name: _rounded(value) for name, value in row.items() if _is_kept(name, value, kept)} for row in rows)
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in thinned)
    (target / "metrics.jsonl").write_text("".join(lines), encoding="utf-8")
    shutil.copyfile(run / "summary.json", target / "summary.json")


def _is_kept(name: str, value: Any, kept: Collection[str]) -> bool:
    return name in kept or (name == "verifier/cache_hits" and bool(value))  # the report warns of these


def _rounded(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def parse() -> argparse.Namespace:
    """Also reads the study, so that a fault in it shows before any training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="dsrl, grpo, or a sweep file that also has 'arms' and 'targets'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; by default one a core")
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, nargs="+", help="in the place of the study's")
    parser.add_argument("--output-dir", type=Path, help="for the whole runs; default: runs/study-NAME")
    parser.add_argument("--results", type=Path, help="for the thinned ones; default: results in --output-dir")
    args = parser.parse_args()
    known = {path.stem: path for path in (HERE / "studies").glob("*.yaml")}
    args.file = known.get(args.study, Path(args.study))
    if not args.file.is_file() or args.jobs < 1:
        parser.error(f"the study must be a file or one of {', '.join(sorted(known))}, and --jobs at least 1")
    match yaml.safe_load(args.file.read_bytes()):
        case {"arms": dict(arms), "targets": list(targets), "parameters": {"seed": {"values": list(seeds)}}}:
            args.targets = targets
        case _:
            parser.error(f"{args.file} needs 'arms', 'targets' and the 'values' of the parameter 'seed'")
    if unknown := set(args.arms or ()) - set(arms):
        parser.error(f"no arm {unknown.pop()!r}; the arms are {', '.join(arms)}")
    args.output_dir = (args.output_dir or Path("runs") / f"study-{args.file.stem}").expanduser()
    args.results = (args.results or args.output_dir / "results").expanduser()
    args.runs = []
    for seed, arm in product(dict.fromkeys(args.seeds or seeds), dict.fromkeys(args.arms or arms)):
        overrides = [f"{name}={value}" for name, value in {**arms[arm], "seed": seed}.items()]
        try:
            run, *more = read_grid(args.file, overrides, args.output_dir / arm)
        except ValueError as error:
            parser.error(str(error))
        if more:
            parser.error(f"only the seed may vary within an arm, but {arm} has {1 + len(more)} runs a seed")
        args.runs.append((f"{arm}-seed{seed}", overrides, run.folder))
    return args


def main() -> int:
    args = parse()

    def complete(name: str, overrides: list[str], folder: Path) -> Path | None:
        ended = sweep(args.file, overrides, folder.parent)
        outcomes = {0: "finished", STOPPED: "stopped"}
        print(f"{name}: {outcomes.get(ended.returncode, 'failed: ' + ended.stdout + ended.stderr)}", flush=True)
        if ended.returncode:
            return None
        archive(folder, args.results / name)
        return args.results / name

    def stop(*_: Any) -> None:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in psutil.Process().children():
            child.terminate()  # `llmv sweep` has its run save first
        sys.exit(STOPPED)

    with ThreadPoolExecutor(args.jobs) as pool:
        signal.signal(signal.SIGTERM, stop)
        archived = list(pool.map(lambda run: complete(*run), args.runs))
    if not any(archived):
        return 1
    report = [*(str(each) for each in archived if each), "--targets", *map(str, args.targets)]
    status = subprocess.run([*LLMV, "report", *report, f"--plot={args.output_dir / 'curves.png'}"]).returncode
    return status or int(None in archived)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # Ctrl-C reaches the runs too, and they have saved by now
        sys.exit(STOPPED)
