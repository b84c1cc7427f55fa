"""Sending a batch of prompts a few at a time, in an order that a prefix cache can serve."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from ..base import Prompt
from .retrying import abandoned

Result = TypeVar("Result")


def chains(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Indices of the prompts that share a stem, sorted so that neighbours share most.

    Sent at once, such prompts would all miss the cache, or land in different slots of llama.cpp.
    """
    by_stem: dict[object, list[int]] = {}
    for index in sorted(range(len(prompts)), key=lambda i: (prompts[i].group, prompts[i].text, prompts[i].prefill)):
        prompt = prompts[index]
        by_stem.setdefault((prompt.group, prompt.parts[: prompt.stem]) if prompt.stem else index, []).append(index)
    return list(by_stem.values())


def singly(prompts: Sequence[Prompt]) -> list[list[int]]:
    """The same order with no waiting, for requests that spend their time decoding."""
    return [[index] for chain in chains(prompts) for index in chain]


def dispatch(order: Sequence[Sequence[int]], send: Callable[[int], Result], concurrency: int) -> list[Result]:
    """Each chain goes in order, and `concurrency` chains at once. The first failure ends them all."""
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    ended = threading.Event()

    def follow(chain: Sequence[int]) -> None:
        abandoned.set(ended)
        try:
            for index in chain:
                if not ended.is_set():
                    results[index] = send(index)
        except BaseException as error:
            failures.append(error)
            ended.set()
            raise

    workers = ThreadPoolExecutor(concurrency, "llmv-request")
    try:
        for finished in as_completed([workers.submit(follow, chain) for chain in order]):
            if finished.exception():
                raise failures[0]  # The later ones may only have been given up because of it.
    finally:
        ended.set()
        workers.shutdown(wait=False, cancel_futures=True)
    return [results[index] for index in range(len(results))]
