"""Runs in vLLM's environment for `peers.Vllm`: pickled settings and then workloads come in, and timings go out."""

import importlib
import math
import os
import pickle
import sys
import time
from typing import Any


def request(ids: list[int], frames: list[tuple[str, tuple[int, ...], bytes]]) -> dict[str, Any]:
    from PIL import Image

    if not frames:
        return {"prompt_token_ids": ids}
    images = [Image.frombytes("RGB", (shape[1], shape[0]), pixels) for _, shape, pixels in frames]
    names = [name for name, _, _ in frames]  # These save vLLM from hashing a frame each time that it comes.
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": images}, "multi_modal_uuids": {"image": names}}


def score(engine: Any, rounds: list[list[Any]], spellings: list[list[int]]) -> tuple[Any, ...]:
    """Seconds from cold caches, each prompt's probabilities, and the tokens that were sent and found cached."""
    vllm = sys.modules["vllm"]
    sampling = vllm.SamplingParams(
        max_tokens=1, temperature=0, detokenize=False, logprob_token_ids=[i for ids in spellings for i in ids]
    )
    requests = [[request(*prompt) for prompt in each] for each in rounds]
    if not engine.reset_prefix_cache():
        raise RuntimeError("the prefix cache was not cleared")
    engine.reset_mm_cache()
    engine.llm_engine.reset_encoder_cache()
    started = time.perf_counter()
    outputs = [output for each in requests for output in engine.generate(each, sampling, use_tqdm=False)]
    seconds = time.perf_counter() - started
    found = [output.outputs[0].logprobs[0] for output in outputs]
    probabilities = [[sum(math.exp(each[i].logprob) for i in ids) for ids in spellings] for each in found]
    sent = sum(len(output.prompt_token_ids) for output in outputs)
    return seconds, probabilities, sent, sum(output.num_cached_tokens for output in outputs)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # vLLM logs to the standard output, from the moment that it is imported.
    engine = importlib.import_module("vllm").LLM(**pickle.load(sys.stdin.buffer))
    pickle.dump("ready", replies)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(score(engine, *pickle.load(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    main()
