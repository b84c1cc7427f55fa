"""One model's part of the score cache, for the length of one batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ..backends.base import Replaceable
from ..errors import VerifierError
from .cache import ScoreCache, cache_key

Result = TypeVar("Result")


class Shelf:
    """`name` goes into every key. It follows the weights that a server has now."""

    def __init__(self, cache: ScoreCache, model: object, identity: str | None) -> None:
        self._cache, self._model, self._edition, self.name = cache, model, None, identity
        if isinstance(model, Replaceable):
            self._edition = model.weights_version()
            # The first weights that the cache meets keep the bare identity, which is all that the first release stored.
            key = cache_key(["edition", model.identity])
            digest = cache_key(self._edition).hex()
            first = (cache.get([key]) or cache.add({key: digest}))[key]
            self.name = model.identity if first == digest else f"{model.identity} {digest}"

    def fill(
        self,
        keys: Sequence[bytes],
        ask: Callable[..., Sequence[Result]],
        arguments: Sequence[Any],
        content: Callable[[Result], Any],
    ) -> tuple[list[Result], dict[bytes, Any]]:
        """Call `ask` for one result a key, and store their `content`. If that fails, what was paid for is kept."""
        finished: dict[int, Result] = {}
        try:
            partly = {"finished": finished} if "finished" in inspect.signature(ask).parameters else {}
            results = list(ask(*arguments, **partly))
            check_length(results, keys)
            finished = dict(enumerate(results))
            return results, self._add({key: content(result) for key, result in zip(keys, results, strict=True)})
        except BaseException:
            sound = {}
            for index, result in finished.copy().items():
                with suppress(VerifierError):
                    sound[keys[index]] = content(result)
            with suppress(VerifierError):  # The first failure is the one to report.
                self._add(sound)
            raise

    def _add(self, entries: Mapping[bytes, Any]) -> dict[bytes, Any]:
        if entries and isinstance(self._model, Replaceable) and self._model.weights_version() != self._edition:
            raise VerifierError("the server's weights changed in the middle of a batch, so its scores are not kept")
        return self._cache.add(entries) if entries else {}


def check_length(results: Sequence[object], prompts: Sequence[object]) -> None:
    if len(results) != len(prompts):
        raise VerifierError(f"the backend gave {len(results)} results for {len(prompts)} prompts")
