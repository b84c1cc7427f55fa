"""One policy for sending a request again. The providers' clients would take any 200 for a success."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from email.utils import parsedate_to_datetime

from ...errors import VerifierError, check_count
from .replies import Refused, Result, UnusableReply, Withheld

LONGEST_WAIT_SECONDS = 120
# Well under the half hour after which the other ranks would stop waiting for this one.
LONGEST_RETRYING_SECONDS = 600
RETRIES_OF_AN_UNUSABLE_REPLY = 8
# A request that starts this soon after another gave up meets the same outage.
OUTAGE_SECONDS = 5
_JITTER = random.SystemRandom()  # The trainer's random state must not depend on the network.

# Set once nobody waits for this thread's request any more.
abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Busy(VerifierError):
    """A passing fault. `wait` is how many seconds the reply's headers asked for, if they did."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.wait = _asked_wait(headers or {})


class Retrier:
    """Retries the requests to one route. Once one of them has used up its retries, the route counts as down.

    Until a request succeeds, those that follow are then sent once, so a caller that goes on group by group does
    not wait out the same outage for each. If several in a row wait long for nothing, the next are not sent at all.
    """

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._answered_at = self._given_up_at = self._silent_until = -math.inf
        self._long_waits = 0

    def __call__(self, request: Callable[[], Result]) -> Result:
        started, done = time.monotonic(), 0
        if started < self._silent_until:
            raise VerifierError("the server has stopped answering, so this request was not sent")
        was_down = self._given_up_at > max(self._answered_at, started - OUTAGE_SECONDS)
        while True:
            sent_at = time.monotonic()
            try:
                result = request()
            except Refused:
                raise
            except VerifierError as error:
                wait = error.wait if isinstance(error, Busy) else None
                if wait is None:
                    wait = 0.5 * 2 ** min(done, 4) * _JITTER.uniform(0.75, 1)
                is_down = was_down and self._answered_at < started
                is_late = time.monotonic() + wait > started + LONGEST_RETRYING_SECONDS
                if is_down or is_late or done >= self._allowed(error):
                    self._give_up(sent_at, error)
                elif not abandoned.get(threading.Event()).wait(wait):
                    done += 1
                    continue
                why = ", as it was already down" if is_down else ""
                raise type(error)(f"{error}, after {done} retries{why}") from None
            self._answered_at, self._silent_until, self._long_waits = time.monotonic(), -math.inf, 0
            return result

    def _allowed(self, error: VerifierError) -> int:
        if not isinstance(error, UnusableReply):
            return self._retries
        # A server that answers is not restarting, and one that has never answered well is the wrong kind.
        doubtful = isinstance(error, Withheld) or self._answered_at == -math.inf
        return min(self._retries, 1 if doubtful else RETRIES_OF_AN_UNUSABLE_REPLY)

    def _give_up(self, sent_at: float, error: VerifierError) -> None:
        if isinstance(error, Withheld):  # That says nothing of other prompts.
            return
        now = time.monotonic()
        if now - sent_at > 1 and sent_at > self._given_up_at:  # Requests that waited side by side count once.
            self._long_waits += 1
            if self._long_waits >= 3:
                self._silent_until = now + min(now - sent_at, OUTAGE_SECONDS)
        self._given_up_at = now


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    for name, as_seconds in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time.time()),
    ):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := as_seconds(headers[name])) > 0:
                return min(seconds, LONGEST_WAIT_SECONDS)
    return None


def check_limits(timeout: float, retries: int, concurrency: int | None, max_error: float) -> None:
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not (isinstance(max_error, int | float) and 0 <= max_error <= 1):
        raise ValueError(f"max_error must be from 0 to 1, not {max_error!r}")
    check_count("retries", retries, 0)
    if concurrency is not None:
        check_count("concurrency", concurrency)
