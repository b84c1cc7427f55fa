"""Requests that arrive together are scored together, so that one-sample callers still share prefixes."""

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import VerifierError
from ..rewards import Group, GroupScores, RewardModel
from ..usage import Usage

# A batch starts when no request has come for the first time, or at the latest after the second.
QUIET_SECONDS, LONGEST_WAIT_SECONDS = 0.005, 0.1
TRIES, PAUSE_SECONDS = 4, 0.02
# Once so many requests have failed by themselves, one after another, the judge is likely down, and each gets one try.
FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class _Job:
    groups: Sequence[Group]
    results: Future[list[GroupScores]] = field(default_factory=Future)


class Batcher:
    """A `RewardSource` for many threads. One request's fault costs the others in its batch nothing."""

    def __init__(self, model: RewardModel) -> None:
        self._model, self._jobs = model, queue.SimpleQueue[_Job | None]()
        self.mode, self.frames, self.metrics = model.mode, model.frames, model.metrics
        self.reads_thinking, self.text_shaping = model.reads_thinking, model.text_shaping
        threading.Thread(target=self._work, name="llmv-batcher", daemon=True).start()

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        self._jobs.put(job := _Job(groups))
        return job.results.result()

    def close(self) -> None:
        """Call it when no request is open."""
        self._jobs.put(None)

    def _work(self) -> None:
        while (first := self._jobs.get()) is not None:
            jobs, latest = [first], time.monotonic() + LONGEST_WAIT_SECONDS
            with suppress(queue.Empty):
                while job := self._jobs.get(timeout=QUIET_SECONDS * (time.monotonic() < latest)):
                    jobs.append(job)
            if len(jobs) == 1 or self._failure(jobs, tries=2):
                self._one_by_one(jobs)

    def _one_by_one(self, jobs: Sequence[_Job]) -> None:
        in_a_row = 0
        for job in jobs:
            failure = self._failure([job], TRIES if in_a_row < FAILURES_IN_A_ROW else 1)
            if isinstance(failure, ValueError):
                job.results.set_exception(failure)
            elif failure is None:
                in_a_row = 0
            else:
                job.results.set_exception(VerifierError(f"the judge failed with {type(failure).__name__}: {failure}"))
                in_a_row += 1

    def _failure(self, jobs: Sequence[_Job], tries: int) -> Exception | None:
        """Answer the jobs, or say why that could not be done."""
        try:
            results = iter(self._together([group for job in jobs for group in job.groups]))
        except Exception as error:
            if tries == 1 or isinstance(error, ValueError):
                return error
        else:
            for job in jobs:
                job.results.set_result([next(results) for _ in job.groups])
            return None
        time.sleep(PAUSE_SECONDS)
        return self._failure(jobs, tries - 1)

    def _together(self, groups: Sequence[Group]) -> list[GroupScores]:
        """A backend shares prefixes only within a group, so lone trajectories form one where that moves no score."""
        lone = [len(group) == 1 and self.mode != "tournament" for group in groups]
        if sum(lone) < 2:
            return self._model.evaluate(groups)
        pooled = [group[0] for group, is_lone in zip(groups, lone, strict=True) if is_lone]
        whole = [group for group, is_lone in zip(groups, lone, strict=True) if not is_lone]
        pool, *rest = self._model.evaluate([pooled, *whole])
        sources = {True: (_member(pool, seat) for seat in range(len(pooled))), False: iter(rest)}
        return [next(sources[is_lone]) for is_lone in lone]


def _member(pool: GroupScores, seat: int) -> GroupScores:
    """The first is charged the whole cost."""
    names = ("rewards", "scores", "progress", "starts", "unweighted", "explanations")
    own = replace(pool, **{name: getattr(pool, name)[seat : seat + 1] for name in names})
    level = None if np.isnan(own.scores[0]) else float(own.scores[0])
    return replace(own, level=level, usage=Usage() if seat else pool.usage)
