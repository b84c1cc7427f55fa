"""Groups that arrive together go to the judge together, and one group's fault costs the others nothing."""

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..backends import PromptRefused, Refused
from ..errors import VerifierError
from ..rewards import Group, GroupScores, RewardModel

# A batch starts when no request has come for the first time, or at the latest after the second.
QUIET_SECONDS, LONGEST_WAIT_SECONDS = 0.005, 0.1
# A batch cannot be stopped if its callers leave. So after a pause batches start small, and grow while callers wait.
FIRST_BATCH, GROWTH, LARGEST_BATCH = 32, 4, 2048
# So many groups in a row that fail by themselves, through no fault of their prompts, show that the judge is failing.
FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class _Job:
    group: Group
    caller_left: threading.Event
    scores: Future[GroupScores] = field(default_factory=Future)


class Batcher:
    """Scores the groups of many threads on one of its own. It never retries: a backend has already done that."""

    def __init__(self, model: RewardModel) -> None:
        self._model = model
        self._requests = queue.SimpleQueue[list[_Job] | None]()
        self._failures_in_a_row = 0
        # Why the judge is failing, if it is.
        self.fault: str | None = None
        self.is_busy = False
        threading.Thread(target=self._work, name="llmv-batcher", daemon=True).start()

    def submit(self, groups: Sequence[Group], caller_left: threading.Event) -> list[Future[GroupScores]]:
        """Queue one request's groups. Once `caller_left` is set, those that have not been started are cancelled."""
        jobs = [_Job(group, caller_left) for group in groups]
        self._requests.put(jobs)
        return [job.scores for job in jobs]

    def close(self) -> None:
        """Call it when no request is open."""
        self._requests.put(None)

    def _work(self) -> None:
        size = FIRST_BATCH
        while (first := self._requests.get()) is not None:
            self.is_busy = True
            self._score(self._fill_batch(first, size))
            self.is_busy = False
            size = FIRST_BATCH if self._requests.empty() else min(GROWTH * size, LARGEST_BATCH)

    def _fill_batch(self, first: list[_Job], size: int) -> list[_Job]:
        jobs = _still_wanted(first)
        completions = sum(len(job.group) for job in jobs)
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while completions < size:
            try:
                request = self._requests.get(timeout=QUIET_SECONDS if time.monotonic() < deadline else 0)
            except queue.Empty:
                break
            if request is None:
                self.close()
                break
            wanted = _still_wanted(request)
            jobs += wanted
            completions += sum(len(job.group) for job in wanted)
        return jobs

    def _score(self, jobs: list[_Job]) -> None:
        """Answer every job. If the batch fails, halve it until each fault is alone."""
        if not (jobs := _still_wanted(jobs)):
            return
        try:
            results = self._model.evaluate([job.group for job in jobs])
        except Exception as error:
            if len(jobs) == 1 or _refuses_everything(error):
                self._fail(jobs, error)
                return
        else:
            self._failures_in_a_row, self.fault = 0, None
            for job, scores in zip(jobs, results, strict=True):
                job.scores.set_result(scores)
            return
        self._score(jobs[: len(jobs) // 2])
        self._score(jobs[len(jobs) // 2 :])

    def _fail(self, jobs: Sequence[_Job], error: Exception) -> None:
        if not isinstance(error, ValueError | PromptRefused):
            self._failures_in_a_row += 1
            if _refuses_everything(error) or self._failures_in_a_row >= FAILURES_IN_A_ROW:
                self.fault = str(error)
            error = VerifierError(f"the judge failed with {type(error).__name__}: {error}")
        for job in jobs:
            job.scores.set_exception(error)


def _refuses_everything(error: Exception) -> bool:
    """Whether the judge's server turned down the key, the quota or the model, and not some one prompt."""
    return isinstance(error, Refused) and not isinstance(error, PromptRefused) and error.status is not None


def _still_wanted(jobs: Sequence[_Job]) -> list[_Job]:
    """Cancel the jobs whose caller has left, and give the others."""
    for job in jobs:
        if job.caller_left.is_set():
            job.scores.cancel()
    return [job for job in jobs if not job.scores.cancelled()]
