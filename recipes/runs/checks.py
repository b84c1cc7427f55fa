"""Running a recipe's checks. `llmv doctor` shows them all, and a recipe shows those that did not pass."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from .console import say

SKIP_VARIABLE = "LLMV_SKIP_CHECKS"

# A check gives what it found, or None if it does not apply. To fail, it raises the cause and the fix.
Checks = Mapping[str, Callable[[], str | None]]


class Caution(Exception):
    """The run can start, but it is probably not the run that the user wants."""


class Unchecked(Exception):
    """A check lacks what another, which failed, should have found."""


class Finding(NamedTuple):
    status: Literal["ok", "warning", "error", "skipped"]
    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.status}: {self.name}: {' '.join(self.text.split())}"


def findings(checks: Checks) -> Iterator[Finding]:
    """Run the checks in order, and yield what each one that applies found."""
    waived = {name.strip().lower() for name in os.environ.get(SKIP_VARIABLE, "").split(",")}
    for name, check in checks.items():
        try:
            if name.lower() in waived:
                raise Unchecked(f"it is named in {SKIP_VARIABLE}")
            if (text := check()) is not None:
                yield Finding("ok", name, text)
        except Caution as caution:
            yield Finding("warning", name, str(caution))
        except Unchecked as reason:
            yield Finding("skipped", name, str(reason))
        except Exception as error:  # One check's failure, of whatever kind, must not hide the others.
            yield Finding("error", name, str(error) or type(error).__name__)


def require(checks: Checks) -> None:
    """Run all the checks, print the warnings and errors, and exit with status 2 if there was an error."""
    failed = False
    for finding in findings(checks):
        if finding.status == "warning":
            say(str(finding))
        elif finding.status == "error":
            failed = True
            print(finding, file=sys.stderr, flush=True)
    if failed:
        raise SystemExit(2)
