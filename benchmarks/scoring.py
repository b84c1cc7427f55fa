"""The in-process scorer against one forward pass a prompt. See docs/performance.md."""

import argparse
import json
import random
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import TEXT_WORKLOADS, Recorder, Texts, Workload, episodes, qwen_vl_processor, random_qwen3_8b

from llmv_rl import RewardModel, Verifier
from llmv_rl.backends.local.backend import TransformersBackend
from llmv_rl.errors import VerifierWarning
from llmv_rl.scale import SCALES

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*TEXT_WORKLOADS, "frames", "scaling"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=["tournament", "frames", "scaling"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu", help="cuda times Qwen3-8B's shapes with --model's tokenizer")
    parser.add_argument("--dtype", choices=TOLERANCE, help="float32 on the CPU, bfloat16 on CUDA")
    parser.add_argument("--data", type=Path, help="a MATH file to cut the text from")
    parser.add_argument("--groups", type=int, default=1, help="groups or episodes in each workload")
    parser.add_argument("--runs", type=int, default=3, help="interleaved runs, of which the median is reported")
    parser.add_argument("--flat-prompts", type=int, default=8, help="text prompts a run for the flat peer; 0 for all")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    args.dtype = args.dtype or ("float32" if args.device == "cpu" else "bfloat16")
    return args


def load(args: argparse.Namespace, vision: bool) -> Any:
    if args.device == "cpu":
        name = args.vision_model if vision else args.model
        return Verifier.from_pretrained(name, device="cpu", dtype=args.dtype).backend
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = random_qwen3_8b(len(tokenizer), vision, args.device, getattr(torch, args.dtype))
    return Verifier.from_model(model, qwen_vl_processor(tokenizer, model.config) if vision else tokenizer).backend


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()  # Scores come back to the host, so the device has finished.
    return time.perf_counter() - started, result


def against_flat(backend: Any, workload: Workload, args: argparse.Namespace) -> dict[str, float]:
    """The flat peer reads a sample of the same prompts, and its time is scaled up by their tokens."""
    flat = TransformersBackend(backend.source)
    flat.engine = None
    scale, rng = SCALES["letters"], random.Random(0)
    ours, theirs, errors = [], [], []
    for _ in range(args.runs):
        recorder = Recorder(backend)
        seconds, results = timed(partial(workload.run, recorder))
        usage = RewardModel.metrics(results)
        if workload.mode == "process":
            # One criterion's prefixes: every length once, since a frame costs more than its tokens suggest.
            sample = recorder.record[::3] if args.flat_prompts else recorder.record
        else:
            sample = rng.sample(recorder.record, min(args.flat_prompts or sys.maxsize, len(recorder.record)))
        flat_seconds, readings = timed(partial(flat.read, [prompt for prompt, _ in sample], scale))
        ours.append(seconds)
        theirs.append(flat_seconds * usage["verifier/prompt_tokens"] / sum(r.prompt_tokens for r in readings))
        scores = [scale.expectation([r.probabilities for r in each]) for each in ([r for _, r in sample], readings)]
        errors.append(float(abs(scores[0] - scores[1]).max()))
    if not max(errors) <= TOLERANCE[args.dtype]:
        raise SystemExit(f"the scores differ from the flat peer's by {max(errors):.2g}, so no speed is reported")
    return {
        "vs_flat": statistics.median(theirs) / statistics.median(ours),
        "seconds": statistics.median(ours),
        "flat_seconds": statistics.median(theirs),
        "max_error": max(errors),
        **{name: usage[f"verifier/{name}"] for name in ("prompts", "prompt_tokens", "computed_tokens")},
    }


def scaling(backend: Any, workload: Workload, args: argparse.Namespace) -> dict[str, float]:
    """Ten times the groups against the first tenth of them, which is timed before and after."""
    tenth = replace(workload, groups=workload.groups[: args.groups])
    before, _ = timed(partial(tenth.run, backend))
    low_peak = peak_memory(args.device)
    seconds, _ = timed(partial(workload.run, backend))
    high_peak = peak_memory(args.device)
    after, _ = timed(partial(tenth.run, backend))
    return {"time_ratio": 2 * seconds / (before + after), "memory_ratio": high_peak / low_peak, "seconds": seconds}


def peak_memory(device: str) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if device == "cpu" else torch.cuda.max_memory_allocated()


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    backend = load(args, vision=name == "frames")
    if name == "frames":
        workload = Workload("process", "robot", episodes(args.groups))
    elif name == "scaling":
        workload = TEXT_WORKLOADS["tournament"](Texts(backend.encoder.tokenizer, args.data), 10 * args.groups)
    else:
        workload = TEXT_WORKLOADS[name](Texts(backend.encoder.tokenizer, args.data), args.groups)
    first = workload.groups[0][0]
    Verifier(backend, "answer", min_mass=0).score("Warm up", [first.steps[:1]])
    return (scaling if name == "scaling" else against_flat)(backend, workload, args)


def main() -> None:
    args = parse()
    warnings.filterwarnings("ignore", "only .* is on the scale", VerifierWarning)
    report = {}
    # Peak memory never falls, so scaling goes before anything else can raise it.
    for name in sorted(args.workloads, key=lambda name: name != "scaling"):
        report[name] = measure(name, args)
        line = ", ".join(f"{key} {value:.6g}" for key, value in report[name].items())
        print(f"{name}: {line}", file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
