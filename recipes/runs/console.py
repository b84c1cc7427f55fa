"""A recipe and its terminal: messages, one-line errors, and Ctrl-C as a request to save and stop."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from llmv_rl import VerifierError

from .folder import is_main_process

EXIT_STATUS = 130
# A launcher passes the terminal's signal on, so one key press can arrive twice.
_ECHO_SECONDS = 1.0


def say(message: str) -> None:
    """Print a message once, however many processes there are."""
    if is_main_process():
        print(message, flush=True)


def fail(message: str) -> NoReturn:
    """Print an error as one line, and exit with status 2."""
    print("error:", " ".join(message.split()), file=sys.stderr, flush=True)
    raise SystemExit(2)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Report bad input with `fail`, in place of a traceback."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        fail(str(error))


class StopRequest:
    """While this is entered, the first SIGINT or SIGTERM only sets `requested`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._requested_at: float | None = None

    @property
    def requested(self) -> bool:
        return self._requested_at is not None

    def __enter__(self) -> "StopRequest":
        self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
            print("\nStopping after this step, or at once on another Ctrl-C.", file=sys.stderr, flush=True)
        elif number == signal.SIGINT and time.monotonic() - self._requested_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
