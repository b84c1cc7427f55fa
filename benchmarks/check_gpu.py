"""Runs every GPU path with random weights and no network, and writes one JSON of times, memory and share of peak.

Start it with scripts/check-gpu. Each part has a process and a time limit of its own, so one that fails or hangs
costs only itself. The exit status is 1 if any part failed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("torch", "transformers", "triton", "trl", "peft", "vllm", "dashscope")
SCORER_NEEDS = ("transformers", "accelerate", "jinja2")
SECONDS_IN_ALL = 570


@dataclass(frozen=True)
class Part:
    """`arguments` are Python's. `read` gets the figures from what it prints."""

    needs: tuple[str, ...]
    seconds: int
    arguments: list[str]
    read: Callable[[str], dict[str, Any]] = lambda printed: json.loads(printed.splitlines()[-1])


def parts(device: str, shapes: str, work: Path) -> dict[str, Part]:
    def scoring(workload: str, groups: int) -> list[str]:
        size = [f"--groups={groups}", "--runs=3"] if shapes == "8b" else ["--runs=1", "--flat-prompts=2"]
        where = [f"--device={device}", f"--shapes={shapes}"]
        return ["benchmarks/scoring.py", f"--workloads={workload}", *where, *size, "--json"]

    report = work / "tests.xml"
    tests = ["-m", "pytest", "-q", "tests/backends/local", "-k", "cuda or a_gpu", f"--junitxml={report}"]
    dsrl = ["benchmarks/dsrl_steps.py", f"--shapes={shapes}", f"--folder={work}"]
    grpo = ["benchmarks/grpo_steps.py", f"--shapes={shapes}", f"--folder={work}"]
    # The longest part is last, and gets the time that the others leave.
    return {
        "cuda_tests": Part((*SCORER_NEEDS, "pytest", "torchvision", "PIL"), 200, tests, lambda _: counts(report)),
        "benchmark": Part(SCORER_NEEDS, 120, scoring("tournament_16" if shapes == "8b" else "tournament", 2)),
        "frame_scorer": Part((*SCORER_NEEDS, "torchvision", "PIL"), 120, scoring("frames", 8)),
        "rendering": Part(("mujoco", "gymnasium", "OpenGL"), 60, ["benchmarks/draw_beside_cuda.py"]),
        "dsrl": Part((*SCORER_NEEDS, "lerobot", "libero", "stable_baselines3", "pytest"), 300, dsrl),
        "grpo": Part((*SCORER_NEEDS, "trl", "peft", "datasets", "math_verify", "yaml"), 540, grpo),
    }


def counts(report: Path) -> dict[str, Any]:
    [suite] = ElementTree.parse(report).getroot()
    skipped = int(suite.attrib["skipped"])
    found = {"tests_passed": int(suite.attrib["tests"]) - skipped, "tests_skipped": skipped}
    return found if torch.cuda.is_available() else found | {"status": "skipped", "reason": "no CUDA device"}


def run_part(part: Part, seconds: float, log: Path) -> dict[str, Any]:
    if missing := [name for name in part.needs if find_spec(name) is None]:
        return {"status": "skipped", "reason": f"not installed: {', '.join(missing)}"}
    started, command = time.perf_counter(), [sys.executable, *part.arguments]
    with log.open("w") as errors, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=errors, start_new_session=True)
        try:
            failure = f"exit status {process.returncode}" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            failure = f"not finished after {seconds:.0f} s"
            if seconds < part.seconds:
                failure += ", which was all the time left; name it alone in --parts to give it more"
        finally:
            with contextlib.suppress(ProcessLookupError):  # vLLM's workers would keep their memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        errors.write(printed := output.read())
    took = {"wall_seconds": round(time.perf_counter() - started, 1)}
    if failure:
        return {"status": "failed", "reason": failure, "log": str(log), **took}
    return {"status": "passed", **took, **part.read(printed)}


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def main() -> int:
    started, device = time.perf_counter(), "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--shapes", choices=["8b", "toy"], help="by default 8b on a GPU, and toy without one")
    names = list(parts(device, "toy", ROOT))
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="by default all")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/check-gpu.json"), help="each part's log goes beside it"
    )
    args = parser.parse_args()
    shapes = args.shapes or ("8b" if device == "cuda" else "toy")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    report: dict[str, Any] = {"format_version": 1, "shapes": shapes, "parts": {}}
    report["device"] = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    report["versions"] = {name: installed(name) for name in PACKAGES}
    for name in args.parts:
        left = max(1, SECONDS_IN_ALL - (time.perf_counter() - started))
        log = args.output.with_name(f"{args.output.stem}-{name}.log")
        with tempfile.TemporaryDirectory(prefix="check-gpu-") as work:
            part = parts(device, shapes, Path(work))[name]
            result = run_part(part, min(part.seconds, left), log)
        reason = f" ({result['reason']})" if "reason" in result else ""
        print(f"{name}: {result['status']}{reason}", flush=True)
        report["parts"][name] = result
        report["wall_seconds"] = round(time.perf_counter() - started, 1)
        args.output.write_text(json.dumps(report, indent=2) + "\n")
    print(f"The figures, for {shapes} shapes on {report['device']}, are in {args.output}.")
    return any(result["status"] == "failed" for result in report["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
