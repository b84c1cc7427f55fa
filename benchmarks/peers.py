"""What `scoring.py` compares the scorer with. Each peer repeats the prompts that the scorer was given."""

import os
import pickle
import random
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from workloads import Rounds

from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.backends.encoding import Tokens
from llmv_rl.backends.local.backend import TransformersBackend
from llmv_rl.backends.local.kernels.plain import Kernels
from llmv_rl.backends.local.plan import plan_prefixes
from llmv_rl.scale import Scale

MOST_LIMIT_TOKENS = 16_384
VLLM_ENVIRONMENT = {
    # In GB. With less, vLLM evicts prefixes of the default workload before their second question comes.
    "VLLM_CPU_KVCACHE_SPACE": "12",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "GLOO_SOCKET_IFNAME": "lo",
}

T = TypeVar("T")


class Timing(NamedTuple):
    """`error` is the largest difference from the scorer's expected scores."""

    seconds: float
    error: float | None = None
    computed_tokens: int | None = None


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()  # Each kind of work ends by bringing a result to the host, so the device has finished.
    return time.perf_counter() - started, result


def largest_error(ours: Sequence[Reading], theirs: Sequence[Sequence[float]], scale: Scale) -> float:
    our_scores = scale.expectation([reading.probabilities for reading in ours])
    return float(np.abs(our_scores - scale.expectation(theirs)).max())


def token_ids(backend: Any, prompts: Sequence[Prompt]) -> list[Tokens]:
    return [each.tokens for each in backend.encoder.encode(prompts)]


def linear_layers(module: torch.nn.Module) -> list[torch.nn.Linear]:
    return [each for each in module.modules() if isinstance(each, torch.nn.Linear)]


class Flat:
    """The model's own forward pass on a sample of the prompts, one at a time, scaled up by their tokens."""

    def __init__(self, backend: Any, sample: int) -> None:
        self._backend = TransformersBackend(backend.source, share_prefixes=False)
        self._sample, self._rng = sample, random.Random(0)

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        self._backend.forget()
        return self._backend.read(prompts, scale)

    def __call__(self, rounds: Rounds, scale: Scale) -> Timing:
        sample = everything = [pair for each in rounds for pair in each]
        if self._sample and everything[0][0].frames:
            # A frame costs more than its tokens suggest, so the sample has the mean length: a prefix and its mirror.
            by_length = sorted(everything, key=lambda pair: len(pair[0].frames))
            index = self._rng.randrange(len(by_length))
            sample = [by_length[index], by_length[~index]]
        elif self._sample:
            sample = self._rng.sample(everything, min(self._sample, len(everything)))
        seconds, readings = timed(lambda: self.read([prompt for prompt, _ in sample], scale))
        share = sum(r.prompt_tokens for r in readings) / sum(r.prompt_tokens for _, r in everything)
        error = largest_error([ours for _, ours in sample], [reading.probabilities for reading in readings], scale)
        return Timing(seconds / share, error)


class Limit:
    """The decoder layers' weight matmuls on the distinct tokens, and nothing else."""

    def __init__(self, backend: Any, rounds: Rounds) -> None:
        model = backend.source.model
        self._layers = linear_layers(model.get_decoder())
        self.tokens = len(plan_prefixes(token_ids(backend, [prompt for each in rounds for prompt, _ in each])))
        self.operations = 2 * self.tokens * sum(layer.weight.numel() for layer in self._layers)
        self._timed_tokens = min(self.tokens, MOST_LIMIT_TOKENS)
        self._passes = -(-self._timed_tokens // (MOST_LIMIT_TOKENS if model.device.type == "cuda" else 1024))
        rows, widths = self._timed_tokens // self._passes, {layer.in_features for layer in self._layers}
        self._inputs = {width: torch.randn(rows, width, device=model.device, dtype=model.dtype) for width in widths}
        self._share = rows * self._passes / self.tokens
        self._multiply(1)

    def __call__(self, rounds: Rounds, scale: Scale) -> Timing:
        return Timing(timed(lambda: self._multiply(self._passes))[0] / self._share)

    @torch.no_grad()
    def _multiply(self, passes: int) -> float:
        for layer in self._layers * passes:
            product = Kernels().project(self._inputs[layer.in_features], layer)
        return product[0, 0].item()


class Vllm:
    """vLLM's offline engine in its own environment. It gets each round whole, as token ids, and times itself."""

    def __init__(self, python: str, backend: Any, settings: dict[str, Any]) -> None:
        self._backend = backend
        source, threads = backend.source, str(torch.get_num_threads())
        environment = VLLM_ENVIRONMENT | {"OMP_NUM_THREADS": threads} | dict(os.environ)
        environment.pop("PYTHONPATH", None)
        command = [python, str(Path(__file__).with_name("vllm_worker.py"))]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        if images := getattr(source.processor, "image_processor", None):
            same = {name: getattr(images, name) for name in ("do_image_splitting", "size") if hasattr(images, name)}
            same["size"] = {name: edge for name, edge in dict(same["size"]).items() if edge}
            settings = {"mm_processor_kwargs": same, "limit_mm_per_prompt": {"image": 10}} | settings
        self._ask({"model": source.name, "dtype": str(source.model.dtype).removeprefix("torch.")} | settings)

    def __call__(self, rounds: Rounds, scale: Scale) -> Timing:
        requests = [[self._request(prompt) for prompt, _ in each] for each in rounds]
        seconds, probabilities, sent, cached = self._ask((requests, self._backend.encoder.score_ids(scale)))
        ours = [reading for each in rounds for _, reading in each]
        if sent != sum(reading.prompt_tokens for reading in ours):
            raise SystemExit("vLLM read other tokens than the scorer, so no speed is reported")
        return Timing(seconds, largest_error(ours, probabilities, scale), sent - cached)

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, message: object) -> Any:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit("vLLM failed; its error is above") from None

    def _request(self, prompt: Prompt) -> tuple[list[int], list[tuple[str, tuple[int, ...], bytes]]]:
        encoder = self._backend.encoder
        frames = [(frame.digest, frame.pixels.shape, frame.pixels.tobytes()) for frame in prompt.frames]
        return encoder.tokenizer.encode(encoder.render(prompt), add_special_tokens=False), frames
