"""Ctrl-C and a scheduler's SIGTERM as a request to save and stop."""

import signal
import sys
import time
from types import FrameType

EXIT_STATUS = 130
# A launcher passes the terminal's signal on, so one key press can arrive twice.
_ECHO_SECONDS = 1.0


class StopRequest:
    """While this is entered, the first signal only sets `requested`. A second Ctrl-C stops at once."""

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
