"""Ranks a group of 8 on one vLLM server, with this package and with `llm-verifier`, one after the other.

    VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --config recipes/configs/servers/vllm.yaml   # lets the cache be reset
    pip install llm-verifier==0.3.0
    python benchmarks/served.py http://127.0.0.1:8000/v1 MODEL

Both hold the same tournament on the same criteria, each with its own prompt, and every analysis is forced to
the same length. They never overlap: requests by token id corrupt the top-k ones in their batch.
"""

import argparse
import importlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import openai
from transformers import AutoTokenizer
from workloads import Texts

from llmv_rl import Verifier
from llmv_rl.backends.served.server import ServerBackend
from llmv_rl.criteria import load_criteria


def counters(client: openai.OpenAI, root: str) -> dict[str, float]:
    """The server's own counts, so that both sides are measured alike."""
    lines = client.get(f"{root}/metrics", cast_to=bytes).decode().splitlines()
    names = ("prefix_cache_queries", "prefix_cache_hits", "generation_tokens", "request_success")
    return {n: sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{n}_total")) for n in names}


def measure(client: openai.OpenAI, rank: Callable[[], int]) -> dict[str, float]:
    root = str(client.base_url).removesuffix("/v1/")
    client.post(f"{root}/reset_prefix_cache", cast_to=bytes)
    before, started = counters(client, root), time.perf_counter()
    comparisons = rank()
    seconds = time.perf_counter() - started
    used = {name: count - before[name] for name, count in counters(client, root).items()}
    hit_rate = used["prefix_cache_hits"] / used["prefix_cache_queries"]
    return {"seconds": seconds, "comparisons": comparisons, "hit_rate": hit_rate, **used}


def with_analyses_of(length: int, client: openai.OpenAI) -> Any:
    def create(**request: Any) -> Any:
        if request["max_tokens"] > 1:
            request |= {"max_tokens": length, "extra_body": request.get("extra_body", {}) | {"min_tokens": length}}
        return client.chat.completions.create(**request)

    return SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)), models=client.models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, help="a MATH file to cut the texts from")
    parser.add_argument("--solution-tokens", type=int, default=300)
    parser.add_argument("--analysis-tokens", type=int, default=256)
    args = parser.parse_args()
    texts = Texts(AutoTokenizer.from_pretrained(args.model), args.data)
    task = texts.cut(80)
    candidates = [texts.cut(args.solution_tokens) for _ in range(8)]
    client = openai.OpenAI(base_url=args.url, api_key="none", timeout=3600)

    def theirs() -> int:
        options = {"criteria": {each.id: each.description for each in load_criteria("math").items}, "n_evaluations": 1}
        options |= {"client": with_analyses_of(args.analysis_tokens, client), "model": args.model, "on_error": "raise"}
        return importlib.import_module("llm_verifier").select(task, candidates, progress=False, **options).n_comparisons

    def ours(length: int) -> Callable[[], int]:
        options: dict[str, Any] = {"model": args.model, "timeout": 3600}
        if length:
            analyst = ServerBackend(args.url, **options, extra_body={"min_tokens": length})
            options |= {"reasoning_tokens": length, "analyst": analyst}
        verifier = Verifier.from_server(args.url, criteria="math", style="paper", min_mass=0, **options)
        return lambda: len(verifier.rank(task, candidates, schedule="pivot").comparisons)

    arms = {"no_analysis": ours(0), "same_analysis": ours(args.analysis_tokens), "llm_verifier": theirs}
    figures = {name: measure(client, rank) for name, rank in arms.items()}
    for name in ("no_analysis", "same_analysis"):
        figures[name]["vs_llm_verifier"] = figures["llm_verifier"]["seconds"] / figures[name]["seconds"]
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
