"""One policy for sending a request again. The providers' clients would take any 200 for a success."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from email.utils import parsedate_to_datetime

from ...errors import VerifierError
from .replies import Refused, Result

LONGEST_WAIT_SECONDS = 120
# Well under the half hour after which the other ranks would stop waiting for this one.
LONGEST_RETRYING_SECONDS = 600
_JITTER = random.SystemRandom()  # The trainer's random state must not depend on the network.

# Set once nobody waits for this thread's request any more.
abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


class Busy(VerifierError):
    """A passing fault. `wait` is how many seconds the reply's headers asked for, if they did."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.wait = _asked_wait(headers or {})


def with_retries(request: Callable[[], Result], retries: int) -> Result:
    deadline, done = time.monotonic() + LONGEST_RETRYING_SECONDS, 0
    while True:
        try:
            return request()
        except Refused:
            raise
        except VerifierError as error:
            wait = error.wait if isinstance(error, Busy) else None
            if wait is None:
                wait = 0.5 * 2 ** min(done, 4) * _JITTER.uniform(0.75, 1)
            if done == retries or time.monotonic() + wait > deadline or abandoned.get(threading.Event()).wait(wait):
                raise type(error)(f"{error}, after {done} retries") from None
        done += 1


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
