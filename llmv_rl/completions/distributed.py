"""Sharing values and failures among the ranks of a distributed run, in plain calls and in async ones."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import count
from typing import Any, Protocol, TypeVar

from ..errors import VerifierError
from .columns import Batch

T = TypeVar("T")

WAIT_SECONDS = 1800  # As long as a collective waits.
_ONE_CALL = threading.Lock()
_OPENING = threading.Lock()
_ASYNC_REWARDS = count()


class Ranks:
    """This process's place in `torch.distributed`'s default group, or a group of one."""

    def __init__(self, gather: bool) -> None:
        # A run that has not imported torch cannot be distributed, and should not pay to import it.
        distributed: Any = sys.modules.get("torch.distributed")
        active = gather and distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._distributed = distributed
        self.index: int = distributed.get_rank() if active else 0
        self.count: int = distributed.get_world_size() if active else 1

    def turn(self) -> AbstractContextManager[Any]:
        """Held for a whole call, so that two threads cannot interleave their collectives."""
        return _ONE_CALL if self.count > 1 else nullcontext()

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


class OverlappingRanks(Ranks):
    """The ranks of one among several calls under way. `call` names it, the same on every rank."""

    def __init__(self, gather: bool, call: Hashable) -> None:
        super().__init__(gather)
        self._call, self._exchanges = call, count()

    def turn(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        with _OPENING:
            mailbox = _mailbox_of(self._distributed, weakref.ref(self._distributed.group.WORLD))
        return mailbox.exchange((self._call, next(self._exchanges)), (result, failure))


class _Mailbox:
    """Carries overlapping calls' messages, which become ready in another order on each rank.

    Every rank runs one and the same collective, one at a time, with whichever message it has ready, and sorts what
    arrives by address. Its own gloo group keeps it clear of the trainer's collectives, and needs no current GPU,
    which a new thread does not inherit.

    Groups are held weakly. One that outlived `destroy_process_group` would keep its threads, and those can abort
    the process as Python exits.
    """

    def __init__(self, distributed: Any) -> None:
        self._distributed, self._count = distributed, distributed.get_world_size()
        self._group = weakref.ref(distributed.new_group(backend="gloo"))
        self._sending, self._arrival = threading.Lock(), threading.Condition()
        self._boxes: dict[Hashable, dict[int, Any]] = {}
        self._fault: Exception | None = None

    def exchange(self, address: Hashable, message: Any) -> list[Any]:
        self._send(address, message)
        with self._arrival:
            self._arrival.wait_for(lambda: self._fault or len(self._boxes[address]) == self._count, WAIT_SECONDS)
            box = self._boxes.pop(address, {})
        if len(box) < self._count:
            cause = self._fault or "every rank must create and call the same async rewards"
            raise VerifierError(f"not every rank answered: {cause}") from self._fault
        return [box[rank] for rank in range(self._count)]

    def _send(self, address: Hashable, message: Any) -> None:
        arrived: list[Any] = [None] * self._count
        with self._sending:
            try:
                self._distributed.all_gather_object(arrived, (address, message), group=self._group())
            except RuntimeError as error:  # A rank has died, which the calls that are waiting must hear too.
                self._fault, arrived = error, []
            with self._arrival:
                for rank, (their_address, their_message) in enumerate(arrived):
                    self._boxes.setdefault(their_address, {})[rank] = their_message
                self._arrival.notify_all()


@cache
def _mailbox_of(distributed: Any, world: weakref.ref[Any]) -> _Mailbox:
    """`world` is only the key: a new default group needs a new mailbox."""
    return _Mailbox(distributed)


class _Reward(Protocol):
    __name__: str
    gather: bool | str

    def gathers(self, batch: Batch) -> bool: ...

    def rewards_among(self, ranks: Ranks, batch: Batch) -> list[float]: ...


class AsyncReward:
    """`await reward(prompts=prompts, completions=completions)`, with the work done in a thread.

    Ranks pair their calls up by counting, so each must create its async rewards in the same order.
    """

    def __init__(self, reward: _Reward) -> None:
        self.reward = reward
        self.__name__ = reward.__name__
        self._number = next(_ASYNC_REWARDS) if reward.gather else None
        self._calls = count()

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncReward, (self.reward,)

    async def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        batch = {"prompts": prompts, "completions": completions, **columns}
        gathers = self.reward.gathers(batch)
        ranks = OverlappingRanks(gathers, (self._number, next(self._calls) if gathers else None))
        # In a shared pool, a call could queue behind others that are waiting for it on another rank.
        thread = ThreadPoolExecutor(1, "llmv-reward")
        work = asyncio.wrap_future(thread.submit(self.reward.rewards_among, ranks, batch))
        thread.shutdown(wait=False)
        # A call that is cancelled must still make its collectives.
        return await asyncio.shield(work)
