"""The in-process scorer against one forward pass a prompt, vLLM and the bare matmuls."""

import argparse
import copy
import json
import random
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from peers import Flat, Limit, Timing, Vllm, largest_error, linear_layers, timed
from qwen import TEXT_SHAPES, qwen_config, qwen_processor, qwen_tokenizer, random_model
from workloads import TEXT_WORKLOADS, OneGroupAtATime, PassCounter, Recorder, Rounds, Texts, Workload, episodes

from llmv_rl import RewardModel, Verifier
from llmv_rl.errors import VerifierWarning
from llmv_rl.scale import Scale

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}
# vLLM's CPU environment has no torchvision, so it resizes frames with another library.
RESIZING_TOLERANCE = 0.01
# Dense bfloat16, from NVIDIA's data sheets, by the name that the driver gives.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989, "NVIDIA A100-SXM4-80GB": 312}
# Blocks of 32 are the smallest that vLLM takes on a CPU. Its default of 128 shares far less of each prompt.
VLLM_SETTINGS = {"block_size": 32, "enforce_eager": True, "max_model_len": 4096, "max_logprobs": 128}
VLLM_SETTINGS |= {"enable_prefix_caching": True}

COUNTS = ("prompts", "prompt_tokens", "computed_tokens")

Figures = dict[str, float]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*TEXT_WORKLOADS, "frames", "scaling", "precision"]
    usual = ["default", "short", "tournament", "outcome", "steps", "frames"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=usual)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--shapes", choices=TEXT_SHAPES, help="a random Qwen3 in place of the models; 8b on a GPU")
    parser.add_argument("--dtype", choices=TOLERANCE, help="bfloat16 where the hardware has it, or else float32")
    parser.add_argument("--data", type=Path, help="a MATH file to cut the text from")
    parser.add_argument("--groups", type=int, default=1, help="how many times the groups of each workload")
    parser.add_argument("--runs", type=int, default=3, help="interleaved runs, of which the median is reported")
    parser.add_argument("--flat-prompts", type=int, default=8, help="text prompts a run for the flat peer; 0 for all")
    parser.add_argument("--vllm-python", help="the Python of an environment with vLLM's CPU build")
    parser.add_argument("--vllm-settings", type=json.loads, default={}, help="JSON: other arguments for vllm.LLM")
    parser.add_argument("--batch-tokens", type=int, help="the most tokens in one forward pass")
    parser.add_argument("--count", action="store_true", help="time nothing; count passes and tokens on a tiny model")
    parser.add_argument("--profile", action="store_true", help="also show where the scorer's time goes")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.groups, args.runs) < 1 or args.flat_prompts < 0:
        parser.error("--groups and --runs must be at least 1, and --flat-prompts at least 0")
    args.shapes = args.shapes or (None if args.device == "cpu" else "8b")
    if args.vllm_python and args.shapes:
        parser.error("--vllm-python needs --device cpu and no --shapes, as it loads the model by name")
    if args.count and not set(args.workloads) <= set(TEXT_WORKLOADS):
        parser.error(f"--count takes only --workloads of text: {', '.join(TEXT_WORKLOADS)}")
    has_bfloat16 = args.device != "cpu" or torch.cpu._is_avx512_bf16_supported()
    args.dtype = args.dtype or ("bfloat16" if has_bfloat16 else "float32")
    return args


@lru_cache(maxsize=1)
def load(name: str, vision: bool, device: str, dtype: str, shapes: str | None) -> Any:
    if shapes is None:
        return Verifier.from_pretrained(name, device="cpu", dtype=dtype).backend
    model = random_model(qwen_config(shapes, vision), device, getattr(torch, dtype))
    return Verifier.from_model(model, qwen_processor() if vision else qwen_tokenizer()).backend


def tiny_backend(name: str) -> Any:
    """Give a one-layer model with the tokenizer of `name`. It takes the same passes over the same tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    )
    return Verifier.from_model(model.eval(), tokenizer).backend


def count(backend: Any, workload: Workload) -> Figures:
    """Count forward passes and computed tokens with the groups packed together, and with one group at a time."""
    backend.strategy()  # Its self-check takes passes too, once.
    packed, apart = PassCounter(backend), PassCounter(backend)
    with packed:
        workload.run(Recorder(backend))  # Behind a wrapper like the other, so that both are asked the same.
    with apart:
        workload.run(OneGroupAtATime(backend))
    return {
        "passes": packed.passes,
        "passes_by_group": apart.passes,
        "times_fewer_passes": apart.passes / packed.passes,
        "computed_tokens": packed.tokens,
        "computed_tokens_by_group": apart.tokens,
    }


def against_peers(backend: Any, workload: Workload, vllm: Vllm | None, args: argparse.Namespace) -> Figures:
    # A GPU compiles kernels for the shapes that it meets.
    short = workload.warm_up() if args.device == "cpu" else replace(workload, groups=workload.groups[:1])
    warm_up = Recorder(backend)
    results = short.run(warm_up)
    peers: dict[str, Callable[[Rounds, Scale], Timing]] = {"flat": Flat(backend, args.flat_prompts)}
    if vllm is not None:
        peers["vllm"] = vllm
    for peer in peers.values():
        peer([warm_up.rounds[0][:6]], workload.scale)
    ours, limit = [], None
    theirs: dict[str, list[Timing]] = {}
    for _ in range(args.runs):
        recorder = Recorder(backend)
        with PassCounter(backend) as counter:
            seconds, results = timed(partial(workload.run, recorder))
        ours.append(seconds)
        if limit is None and not recorder.rounds[0][0][0].frames:
            peers["limit"] = limit = Limit(backend, recorder.rounds)
        for name, peer in peers.items():
            timing = peer(recorder.rounds, workload.scale)
            resized = name == "vllm" and limit is None
            if timing.error is not None and not timing.error <= TOLERANCE[args.dtype] + resized * RESIZING_TOLERANCE:
                raise SystemExit(f"the {name} peer's scores differ by {timing.error:.2g}, so no speed is reported")
            theirs.setdefault(name, []).append(timing)
    usage = RewardModel.metrics(results)
    figures = {"seconds": median(ours), "passes": counter.passes}
    figures |= {name: usage[f"verifier/{name}"] for name in COUNTS}
    for name, timings in theirs.items():
        figures |= peer_figures(name, timings, median(ours))
    if limit is not None:
        figures["distinct_tokens"] = limit.tokens
    if limit is not None or args.shapes:
        operations = limit.operations if limit else frame_operations(backend, workload, figures["computed_tokens"])
        figures["tflops"] = operations / median(ours) / 1e12
    if args.device != "cpu" and (peak := PEAK_TFLOPS.get(torch.cuda.get_device_name(args.device))):
        figures["share_of_peak"] = figures["tflops"] / peak
    return figures | {"peak_gigabytes": peak_memory(args.device) / 1e9}


def frame_operations(backend: Any, workload: Workload, tokens: float) -> float:
    """Those of Qwen3-VL's weight matmuls: the decoder's on `tokens`, and the vision tower's in one more run."""
    model, counts = backend.source.model, []

    def note(layer: Any, _: Any, output: torch.Tensor) -> None:
        counts.append(2 * output.numel() * layer.in_features)

    with ExitStack() as hooks:
        for layer in linear_layers(model.model.visual):
            hooks.enter_context(layer.register_forward_hook(note))
        workload.run(backend)
    return sum(counts) + 2 * tokens * sum(layer.weight.numel() for layer in linear_layers(model.get_decoder()))


def peer_figures(name: str, timings: list[Timing], our_seconds: float) -> Figures:
    seconds = median(timing.seconds for timing in timings)
    figures = {"share_of_limit" if name == "limit" else f"vs_{name}": seconds / our_seconds, f"{name}_seconds": seconds}
    if errors := [timing.error for timing in timings if timing.error is not None]:
        figures["max_error" if name == "flat" else f"{name}_error"] = max(errors)
    if timings[0].computed_tokens is not None:
        figures[f"{name}_tokens"] = timings[0].computed_tokens
    return figures


def scaling(backend: Any, workload: Workload, args: argparse.Namespace) -> Figures:
    """Ten times the groups against the first tenth of them, which is timed before and after."""
    tenth = replace(workload, groups=workload.groups[: args.groups])
    tenth.run(backend)
    before, _ = timed(partial(tenth.run, backend))
    low_peak = peak_memory(args.device)
    seconds, _ = timed(partial(workload.run, backend))
    high_peak = peak_memory(args.device)
    after, _ = timed(partial(tenth.run, backend))
    figures = {"time_ratio": 2 * seconds / (before + after), "memory_ratio": high_peak / low_peak}
    return figures | {"seconds": seconds, "peak_gigabytes": high_peak / 1e9}


def peak_memory(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def precision(backend: Any, workload: Workload, sample: int) -> Figures:
    """How far the scorer's expected scores, and plain passes' in the same precision, are from float32 passes'."""
    recorder = Recorder(backend)
    workload.run(recorder)
    pairs = [pair for each in recorder.rounds for pair in each]
    prompts, ours = zip(*random.Random(0).sample(pairs, min(sample or len(pairs), len(pairs))), strict=True)
    wide = Verifier.from_model(copy.deepcopy(backend.source.model).float(), backend.source.processor).backend
    flat, exact = (Flat(each, 0).read(prompts, workload.scale) for each in (backend, wide))
    truth = [reading.probabilities for reading in exact]
    return {
        "max_error": largest_error(ours, truth, workload.scale),
        "flat_max_error": largest_error(flat, truth, workload.scale),
    }


def show_profile(backend: Any, workload: Workload, device: str) -> None:
    with torch.profiler.profile() as profile:
        replace(workload, groups=workload.groups[:1]).run(backend)
    order = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    print(profile.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=50), file=sys.stderr)


def main() -> None:
    args = parse()
    warnings.filterwarnings("ignore", "only .* is on the scale", VerifierWarning)
    report: dict[str, Figures] = {}
    engines: dict[bool, Vllm] = {}
    with ExitStack() as stack:
        # Peak memory never falls, so scaling goes before anything else can raise it. Frames need another model.
        for name in sorted(args.workloads, key=lambda name: (name != "scaling", name == "frames")):
            vision = name == "frames"
            model = args.vision_model if vision else args.model
            backend = tiny_backend(model) if args.count else load(model, vision, args.device, args.dtype, args.shapes)
            backend.batch_tokens = args.batch_tokens
            if vision:
                workload = Workload("process", "robot", episodes(args.groups))
            else:
                groups = args.groups * (10 if name == "scaling" else 1)
                build = TEXT_WORKLOADS.get(name, TEXT_WORKLOADS["tournament"])
                workload = build(Texts(backend.encoder.tokenizer, args.data), groups)
            if args.count:
                report[name] = count(backend, workload)
            elif name == "scaling":
                report[name] = scaling(backend, workload, args)
            elif name == "precision":
                report[name] = precision(backend, workload, args.flat_prompts)
            else:
                if args.vllm_python and vision not in engines:
                    stack.close()  # Two engines' caches would not fit.
                    engine = Vllm(args.vllm_python, backend, VLLM_SETTINGS | args.vllm_settings)
                    engines[vision] = stack.enter_context(closing(engine))
                report[name] = against_peers(backend, workload, engines.get(vision), args)
            if name == "seeded_16" and (slower := report.get("tournament_16", {}).get("vllm_seconds")):
                report[name]["vs_tournament_16_on_vllm"] = slower / report[name]["seconds"]
            line = ", ".join(f"{key} {value:.6g}" for key, value in report[name].items())
            print(f"{name}: {line}", file=sys.stderr if args.json else sys.stdout, flush=True)
            if args.profile:
                show_profile(backend, workload, args.device)
    if args.json:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
