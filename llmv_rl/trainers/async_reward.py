"""`Remembered`: grading once a step, where TRL and an async reward both ask for the grades."""

from collections.abc import Callable, Sequence
from typing import Any

from ..completions.columns import awaited


class Remembered:
    """A reward function that answers again from memory when it is given the very same list of completions.

    So unit tests that are both one of TRL's rewards and another's `correctness` run once a step. The function may be
    async. TRL calls this on the main thread, before any async reward, which a grader such as math-verify needs.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._latest: tuple[Any, Any, Sequence[Any]] = None, None, ()

    def __call__(self, completions: Sequence[Any], **columns: Any) -> Sequence[Any]:
        given, contents, values = self._latest
        if completions is not given or list(completions) != contents:
            values = awaited(self.function(completions=completions, **columns))
            self._latest = completions, list(completions), values
        return values
