"""The async form of `VerifierReward`, which a trainer can overlap with its other rewards."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TYPE_CHECKING, Any

from .ranks import OverlappingRanks

if TYPE_CHECKING:
    from .verifier_reward import VerifierReward

_NUMBERS = count()


class AsyncReward:
    """`await reward(prompts=prompts, completions=completions)`, with the work done in a thread.

    Ranks pair their calls up by counting, so each must create its async rewards in the same order.
    """

    def __init__(self, reward: "VerifierReward") -> None:
        self.reward = reward
        self.__name__ = reward.__name__
        self._number = next(_NUMBERS) if reward.gather else None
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
