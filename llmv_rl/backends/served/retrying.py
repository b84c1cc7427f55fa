"""The one place where a request to a model is sent again. Nothing above a backend needs to retry."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

import tenacity

from ...errors import VerifierError, check_count
from ..base import PromptRefused, Refused
from .dispatch import batch_ended
from .replies import FilteredReply, TransientError, UnusableReply

T = TypeVar("T")

# Our own waits double from the first to the longest. A server may ask for a longer one.
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 8
LONGEST_WAIT_SECONDS = 120
# Well under the half hour after which the other ranks would stop waiting for this one.
LONGEST_RETRYING_SECONDS = 600
RETRIES_OF_AN_UNUSABLE_REPLY = 8
# A request that starts this soon after another gave up meets the same outage.
OUTAGE_SECONDS = 5

# tenacity's own jitter draws from the global generator, and a trainer's random state must not depend on the network.
_JITTER = random.SystemRandom()


class Retrier:
    """Retries the requests to one route. Once one of them has used up its retries, the route counts as down.

    Until a request succeeds, those that follow are then sent once, so a caller that goes on group by group does
    not wait out the same outage for each. If several in a row wait long for nothing, the next are not sent at all.
    """

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._answered_at = -math.inf
        self._given_up_at = -math.inf
        self._silent_until = -math.inf
        self._long_waits = 0

    def __call__(self, request: Callable[[], T]) -> T:
        started = sent_at = time.monotonic()
        if started < self._silent_until:
            raise VerifierError("the server has stopped answering, so this request was not sent")
        began_in_an_outage = self._given_up_at > max(self._answered_at, started - OUTAGE_SECONDS)

        def note_sending(state: tenacity.RetryCallState) -> None:
            nonlocal sent_at
            sent_at = time.monotonic()

        def is_still_down(state: tenacity.RetryCallState) -> bool:
            return began_in_an_outage and self._answered_at < started

        def should_stop(state: tenacity.RetryCallState) -> bool:
            is_late = tenacity.stop_before_delay(LONGEST_RETRYING_SECONDS)(state)
            return is_late or is_still_down(state) or state.attempt_number > self._retries_of(_error(state))

        def give_up(state: tenacity.RetryCallState) -> NoReturn:
            error = _error(state)
            message = f"{error}, after {state.attempt_number - 1} retries"
            if isinstance(error, FilteredReply):  # That says nothing of other prompts.
                raise PromptRefused(message) from None
            self._note_outage(sent_at)
            if is_still_down(state):
                message += ", as it was already down"
            raise type(error)(message) from None

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            before=note_sending,
            wait=_seconds_to_wait,
            sleep=_sleep_unless_the_batch_ends,
            stop=should_stop,
            retry_error_callback=give_up,
        )
        result = retrying(request)
        self._answered_at = time.monotonic()
        self._silent_until = -math.inf
        self._long_waits = 0
        return result

    def _retries_of(self, error: BaseException) -> int:
        if not isinstance(error, UnusableReply):
            return self._retries
        # A server that answers is not restarting, and one that has never answered well is the wrong kind.
        if isinstance(error, FilteredReply) or self._answered_at == -math.inf:
            return min(self._retries, 1)
        return min(self._retries, RETRIES_OF_AN_UNUSABLE_REPLY)

    def _note_outage(self, sent_at: float) -> None:
        now = time.monotonic()
        waited = now - sent_at
        if waited > 1 and sent_at > self._given_up_at:  # Requests that waited side by side count once.
            self._long_waits += 1
            if self._long_waits >= 3:
                self._silent_until = now + min(waited, OUTAGE_SECONDS)
        self._given_up_at = now


def check_limits(timeout: float, retries: int, concurrency: int | None, max_error: float) -> None:
    """Raise `ValueError` for a wrong value of the arguments that all served backends take."""
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not (isinstance(max_error, int | float) and 0 <= max_error <= 1):
        raise ValueError(f"max_error must be from 0 to 1, not {max_error!r}")
    check_count("retries", retries, 0)
    if concurrency is not None:
        check_count("concurrency", concurrency)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, VerifierError) and not isinstance(error, Refused)


def _error(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None  # tenacity waits, stops and gives up only after a failure.
    return error


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    error = _error(state)
    if isinstance(error, TransientError) and error.retry_after is not None and error.retry_after > 0:
        return min(error.retry_after, LONGEST_WAIT_SECONDS)
    backoff = tenacity.wait_exponential(multiplier=FIRST_BACKOFF_SECONDS, max=LONGEST_BACKOFF_SECONDS)
    return backoff(state) * _JITTER.uniform(0.75, 1)


def _sleep_unless_the_batch_ends(seconds: float) -> None:
    if batch_ended.get(threading.Event()).wait(seconds):
        raise VerifierError("the request was given up, as its batch had ended")
