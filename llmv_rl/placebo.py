"""A control for studies: the verifier's rewards, paid to the wrong trajectories."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .rewards import Group, GroupScores, RewardModel
from .rewards.model import on_last_steps
from .trajectory import Attempt


class ShuffledRewardModel(RewardModel):
    """A `RewardModel` whose scores are shuffled within each group, so they keep their size and lose their meaning.

    The order follows from `seed` and the group's content, so every rank and a resumed run draw the same.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.mode == "process":
            raise ValueError("only whole trajectories' scores can be shuffled: use the outcome or tournament mode")

    def _score(self, groups: Sequence[Group]) -> list[GroupScores]:
        return [self._shuffle(group, scored) for group, scored in zip(groups, super()._score(groups), strict=True)]

    def _shuffle(self, group: Group, scored: GroupScores) -> GroupScores:
        content = b"".join(self.verifier.as_read(Attempt.of(trajectory)).fingerprint() for trajectory in group)
        order = np.random.default_rng([self.rules.seed, *np.frombuffer(content, np.uint32)]).permutation(len(group))
        scores = scored.scores[order]
        explanations = [scored.explanations[index] for index in order]
        return replace(scored, scores=scores, step_scores=on_last_steps(group, scores), explanations=explanations)
