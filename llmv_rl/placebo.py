"""A control for studies: the verifier's rewards, paid to the wrong trajectories."""

from typing import Any

import numpy as np

from .rewards.model import RewardModel
from .rewards.protocol import Group, GroupResult
from .trajectory import Attempt


class ShuffledRewardModel(RewardModel):
    """A `RewardModel` whose scores are shuffled within each group, so they keep their size and lose their meaning.

    The order follows from `seed` and the group's content, so every rank and a resumed run draw the same.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.mode == "process":
            raise ValueError("only whole trajectories' scores can be shuffled: use the outcome or tournament mode")

    def _paid_at_the_end(self, group: Group, scores: np.ndarray, **details: Any) -> GroupResult:
        content = b"".join(Attempt.of(trajectory).fingerprint() for trajectory in group)
        rng = np.random.default_rng([self.rules.seed, *np.frombuffer(content, np.uint32)])
        order = rng.permutation(len(scores))
        details["explanations"] = [details["explanations"][seat] for seat in order]
        return super()._paid_at_the_end(group, scores[order], **details)
