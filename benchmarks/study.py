"""Run a study's arms and seeds, archive the runs, and report. The same command goes on where it stopped."""

import argparse
import json
import os
import signal
import subprocess
import sys
import zipfile
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, product
from pathlib import Path
from typing import Any

import psutil
import yaml

from llmv_recipes.runs.sweep_file import read_grid
from llmv_rl.files import Row, replacing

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


def archive_runs(runs: Mapping[str, Path], archive: Path, kept: Collection[str] = KEPT_METRICS) -> None:
    """Add runs, by name, to a zip that `llmv report` reads. Only the `kept` metrics are stored, and no output path."""
    files = {}
    if archive.exists():
        with zipfile.ZipFile(archive) as earlier:
            files = {name: earlier.read(name) for name in earlier.namelist()}
    for name, folder in runs.items():
        config = json.loads((folder / "config.json").read_bytes())
        config.pop("preset_values", None)
        config["settings"]["output_dir"] = None
        rows = map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines())
        files[f"{name}/config.json"] = _json_line(config)
        files[f"{name}/metrics.jsonl"] = b"".join(_json_line(_thinned(row, kept)) for row in rows)
        files[f"{name}/summary.json"] = (folder / "summary.json").read_bytes()
    with replacing(archive) as file, zipfile.ZipFile(file, "w") as written:
        for name in sorted(files):
            # A bare ZipInfo has a fixed date, so equal runs give equal bytes.
            written.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)


def _thinned(row: Row, kept: Collection[str]) -> Row:
    thinned = {}
    for name, value in row.items():
        is_cache_hit = name == "verifier/cache_hits" and value  # The report warns of these.
        if name in kept or is_cache_hit:
            thinned[name] = round(value, 4) if isinstance(value, float) else value
    return thinned


def _json_line(row: Row) -> bytes:
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def parse() -> argparse.Namespace:
    """Also reads the study, so that a fault in it shows before any training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="dsrl, grpo, or a sweep file that also has 'arms' and 'targets'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; by default one a core")
    parser.add_argument("--arms", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, nargs="+", help="in the place of the study's")
    parser.add_argument("--output-dir", type=Path, help="for the whole runs; default: runs/study-NAME")
    parser.add_argument("--results", type=Path, help="the archive that gets them, thinned; default: in --output-dir")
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
    args.results = (args.results or args.output_dir / "results.zip").expanduser()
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

    def complete(name: str, overrides: list[str], folder: Path) -> bool:
        ended = sweep(args.file, overrides, folder.parent)
        outcomes = {0: "finished", STOPPED: "stopped"}
        print(f"{name}: {outcomes.get(ended.returncode, 'failed: ' + ended.stdout + ended.stderr)}", flush=True)
        return ended.returncode == 0

    def stop(*_: Any) -> None:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in psutil.Process().children():
            child.terminate()  # `llmv sweep` has its run save first
        sys.exit(STOPPED)

    with ThreadPoolExecutor(args.jobs) as pool:
        signal.signal(signal.SIGTERM, stop)
        finished = list(pool.map(lambda run: complete(*run), args.runs))
    if not any(finished):
        return 1
    archive_runs({name: folder for name, _, folder in compress(args.runs, finished)}, args.results)
    report = [str(args.results), "--targets", *map(str, args.targets)]
    status = subprocess.run([*LLMV, "report", *report, f"--plot={args.output_dir / 'curves.png'}"]).returncode
    return status or int(not all(finished))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # Ctrl-C reaches the runs too, and they have saved by now
        sys.exit(STOPPED)
