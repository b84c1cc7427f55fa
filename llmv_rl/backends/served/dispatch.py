"""Sending a batch's requests from many threads, in an order that a prefix cache can serve, and safely across forks."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any, Generic, TypeVar

from ..base import Prompt

T = TypeVar("T")
# The indices of prompts that are sent one after the other.
Chain = list[int]

SECONDS_AFTER_AN_INTERRUPT = 2

# Set once nobody waits for this thread's request any more.
batch_ended: ContextVar[threading.Event] = ContextVar("batch_ended")


def chains_by_stem(prompts: Sequence[Prompt], destinations: int = 1) -> list[Chain]:
    """Chain the prompts that share a stem. Sent at once, they would all miss the server's cache."""
    chains: dict[object, Chain] = {}
    for index in _sorted_by_prefix(prompts):
        prompt = prompts[index]
        stem = (prompt.group, prompt.parts[: prompt.stem]) if prompt.stem else index
        chains.setdefault(stem, []).append(index)
    return _interleave(list(chains.values()), prompts, destinations)


def unchained(prompts: Sequence[Prompt], destinations: int = 1) -> list[Chain]:
    """Let no prompt wait for another, which suits requests that spend their time decoding."""
    return _interleave([[index] for index in _sorted_by_prefix(prompts)], prompts, destinations)


def _sorted_by_prefix(prompts: Sequence[Prompt]) -> list[int]:
    return sorted(range(len(prompts)), key=lambda i: (prompts[i].group, prompts[i].text, prompts[i].prefill))


def _interleave(chains: Sequence[Chain], prompts: Sequence[Prompt], destinations: int) -> list[Chain]:
    """Let the destinations take turns. A group keeps to one, so in the groups' order the others would stand idle."""
    queues: list[list[Chain]] = [[] for _ in range(destinations)]
    for chain in chains:
        queues[prompts[chain[0]].group % destinations].append(chain)
    return [chain for turn in zip_longest(*queues) for chain in turn if chain is not None]


def dispatch(
    chains: Sequence[Chain], send: Callable[[int], T], concurrency: int, finished: dict[int, T] | None = None
) -> list[T]:
    """Call `send` on every index, following `concurrency` chains at once. The first failure ends them all.

    `finished` gets each result as it comes. Requests that are already open are paid for, so it gets those too.
    """
    results = {} if finished is None else finished
    failures: list[BaseException] = []
    ended = threading.Event()

    def follow(chain: Chain) -> None:
        batch_ended.set(ended)
        try:
            for index in chain:
                if not ended.is_set():
                    results[index] = send(index)
        except BaseException as error:
            failures.append(error)
            ended.set()
            raise

    workers = ThreadPoolExecutor(concurrency, "llmv-request")
    futures: list[Future[None]] = []
    try:
        for chain in chains:
            futures.append(workers.submit(follow, chain))
        for future in as_completed(futures):
            if future.exception():
                raise failures[0]  # The later ones may only have been given up because of it.
    finally:
        ended.set()
        workers.shutdown(wait=False, cancel_futures=True)
        if finished is not None:
            still_open = [future for future in futures if future.running()]
            wait(still_open, timeout=None if failures else SECONDS_AFTER_AN_INTERRUPT)
    return [results[index] for index in range(len(results))]


class PerProcess(Generic[T]):
    """Gives each process a connection or a lock of its own, made on first use.

    A forked child keeps its parent's and never closes it, since closing may wait for a lock that no thread will free.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> T:
        process = os.getpid()
        if process not in self._values:
            with self._locks.setdefault(process, threading.Lock()):
                if process not in self._values:
                    self._values[process] = self._make()
        return self._values[process]


class locked_property(Generic[T]):
    """A `cached_property` for threads and forks. Python 3.11's can hand a child a held lock, and 3.12's has none."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        attributes, name = vars(instance), self._compute.__name__
        lock = attributes.setdefault(f"_lock_of_{name}", PerProcess(threading.RLock))
        with lock():
            if name not in attributes:
                attributes[name] = self._compute(instance)
            return attributes[name]
