"""The reward service under many one-sample callers: right scores, flat memory, and speed. See docs/service.md."""

import argparse
import http.client
import json
import multiprocessing
import random
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from statistics import median
from typing import Any

import psutil
import uvicorn

from llmv_rl import RewardModel, Verifier, VerifierReward
from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.scale import Scale
from llmv_rl.service.server import build_app

CLIENTS = 64


class Unsteady(ScriptedBackend):
    """An attempt's score is the number that it holds. Every fifth call fails."""

    def __init__(self) -> None:
        super().__init__(lambda prompt: float(prompt.text.split("<attempt>")[1].partition("<")[0]))
        self.calls = 0

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        self.calls += 1
        if self.calls % 5 == 0:
            raise OSError("the judge is away")
        return super().read(prompts, scale)


def scripted() -> RewardModel:
    return RewardModel(Verifier(Unsteady(), "answer"))


def real(name: str) -> RewardModel:
    warnings.filterwarnings("ignore", "only .* is on the scale")
    return RewardModel(Verifier.from_pretrained(name, "math", min_mass=0))


def serve(build: Callable[[], RewardModel], listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(build_app(build()), log_level="error")).run([listener])


@contextmanager
def service(build: Callable[[], RewardModel]) -> Iterator[tuple[Callable[[str, str], float], psutil.Process]]:
    """In a process of its own. Gives a function that asks for one reward, and never asks twice."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(build, listener))
        server.start()

        def ask(task: str, completion: str) -> float:
            with closing(http.client.HTTPConnection("127.0.0.1", listener.getsockname()[1], timeout=600)) as connection:
                connection.request("POST", "/v1/rewards", json.dumps({"prompts": [task], "completions": [completion]}))
                return json.load(connection.getresponse())["rewards"][0]

        try:
            yield ask, psutil.Process(server.pid)
        finally:
            server.terminate()
            server.join()


def load(requests: int) -> dict[str, Any]:
    wanted, megabytes, right = [number / requests for number in range(requests)], [], 0
    with service(scripted) as (ask, server), ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, requests, tenth := -(-requests // 10)):
            part = wanted[start : start + tenth]
            found = pool.map(partial(ask, "task"), map(str, part))
            right += sum(abs(a - b) < 1e-12 for a, b in zip(part, found, strict=True))
            megabytes.append(round(server.memory_info().rss / 1e6))
    return {"requests": requests, "right": right, "megabytes after each tenth": megabytes}


def throughput(name: str, runs: int) -> dict[str, Any]:
    """Eight groups of eight, with tasks of 80 tokens and completions of 100. Each run has new ones."""
    from transformers import AutoTokenizer
    from workloads import Texts

    texts, local = Texts(AutoTokenizer.from_pretrained(name)), VerifierReward(real(name))
    shares, errors = [], []
    with service(partial(real, name)) as (ask, _), ThreadPoolExecutor(CLIENTS) as pool:
        ask("warm", "up")
        local(["warm"], ["up"])
        for run in range(runs):
            samples = [(each.task, each.steps[0]) for group in texts.groups(8, 8, 100) for each in group]
            shuffled, started = random.Random(run).sample(samples, len(samples)), time.perf_counter()
            expected = local([task for task, _ in samples], [completion for _, completion in samples])
            between = time.perf_counter()
            found = dict(zip(shuffled, pool.map(lambda each: ask(*each), shuffled), strict=True))
            shares.append((between - started) / (time.perf_counter() - between))
            errors += [abs(found[sample] - each) for sample, each in zip(samples, expected, strict=True)]
    return {"share of one batch's throughput": median(shares), "largest difference": max(errors)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["load", "throughput"])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for part in args.parts:
        print(json.dumps(load(args.requests) if part == "load" else throughput(args.model, args.runs)))


if __name__ == "__main__":
    main()
