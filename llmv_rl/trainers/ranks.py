"""Sharing values and failures among the ranks of a distributed run."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import VerifierError

T = TypeVar("T")


class Ranks:
    """This process's place in `torch.distributed`'s default group, or a group of one."""

    def __init__(self, gather: bool) -> None:
        # A run that has not imported torch cannot be distributed, and should not pay to import it.
        distributed: Any = sys.modules.get("torch.distributed")
        active = gather and distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._distributed = distributed
        self.index: int = distributed.get_rank() if active else 0
        self.count: int = distributed.get_world_size() if active else 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and give each all the results. If one raises, all raise, and none hangs."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._exchange(None, f"{type(error).__name__}: {error}")
            raise
        outcomes = self._exchange(result, None)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise VerifierError(f"rank {rank} failed with {failure}")
        return [value for value, _ in outcomes]

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        outcomes = [None] * self.count
        self._distributed.all_gather_object(outcomes, (result, failure))
        return outcomes
