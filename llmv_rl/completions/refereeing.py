"""Asking a guard's referee: each answer of a drawn group is scored on its criteria, and once more with none."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from ..criteria import Criteria, load_criteria
from ..errors import VerifierError
from ..rewards import Group, GroupScores, RewardModel, RewardSource
from ..rewards.scores import RefereeScores
from ..trajectory import Trajectory
from ..verifier import Verifier
from .distributed import Ranks
from .groups import SampleGroup

logger = logging.getLogger(__name__)

RefereeSource = Verifier | RewardSource | str | os.PathLike[str]


def check_referee(source: RefereeSource | None, share: float) -> None:
    if not (isinstance(share, Real) and 0 <= share <= 1):
        raise ValueError(f"referee_share must be from 0 to 1, not {share!r}")
    if not isinstance(source, Verifier | RewardSource | str | os.PathLike | None) or source == "":
        raise ValueError(f"referee must be a Verifier, a RewardClient or the name of a model, not {source!r:.80}")
    if isinstance(source, RewardSource) and source.mode != "outcome":
        raise ValueError(f'a referee scores each answer by itself, so it needs mode="outcome", not {source.mode!r}')


class Referee:
    """Scores groups on each row's rubric, or else on its own criteria, or else on the judge's.

    Stuffing an answer with what a rubric asks for fools strong models too, so it is also asked whether the answer does
    its task. An answer gets the lower of the two scores.
    """

    def __init__(self, source: RefereeSource, judges_criteria: Criteria | None, on_error: str) -> None:
        if isinstance(source, str | os.PathLike):
            source = Verifier.from_pretrained(source)
        self.model = RewardModel(source) if isinstance(source, Verifier) else source
        self.on_error = on_error
        self._overall = load_criteria("general")
        # This stays None for a service, which has criteria of its own.
        self._criteria: Criteria | None = None
        if isinstance(self.model, RewardModel):
            self._criteria = self.model.verifier.criteria or judges_criteria or self._overall

    def add_scores(
        self, ranks: Ranks, groups: Sequence[SampleGroup], scores: Sequence[GroupScores], drawn: Sequence[bool]
    ) -> list[GroupScores]:
        """Referee the `drawn` groups that the judge has scored. Ranks take them in turn, and each gets all results."""
        numbers = [number for number, group in enumerate(scores) if drawn[number] and group.scored]
        if not numbers:
            return list(scores)

        def score_own_share() -> dict[int, RefereeScores]:
            own = numbers[ranks.index :: ranks.count]
            trajectories = [[sample.trajectory for sample in groups[number]] for number in own]
            return dict(zip(own, self.evaluate(trajectories), strict=True))

        verdicts = {number: verdict for share in ranks.gather(score_own_share) for number, verdict in share.items()}
        return [replace(group, referee=verdicts.get(number)) for number, group in enumerate(scores)]

    def evaluate(self, groups: Sequence[Group]) -> list[RefereeScores]:
        try:
            results = self.model.evaluate([self._questions(group) for group in groups]) if groups else []
        except VerifierError as error:
            if len(groups) > 1 and self.on_error == "skip":  # One group's failure must not cost the others.
                return [self.evaluate([group])[0] for group in groups]
            return [self._failed(group, str(error)) for group in groups]
        return [self._read(group, result) for group, result in zip(groups, results, strict=True)]

    def _questions(self, group: Group) -> list[Trajectory]:
        """Each answer on its criteria, and then each with none, unless those are the same question."""
        on_criteria = [
            trajectory
            if trajectory.criteria and trajectory.criteria.items
            else replace(trajectory, criteria=self._criteria)
            for trajectory in group
        ]
        if all(trajectory.criteria == self._overall for trajectory in on_criteria):
            return on_criteria
        return [*on_criteria, *(replace(trajectory, criteria=self._overall) for trajectory in group)]

    def _read(self, group: Group, result: GroupScores) -> RefereeScores:
        if result.error is not None:
            return self._failed(group, result.error)
        on_criteria, overall = result.scores[: len(group)], result.scores[-len(group) :]
        return RefereeScores(np.minimum(on_criteria, overall), overall, result.usage)

    def _failed(self, group: Group, error: str) -> RefereeScores:
        if self.on_error == "raise":
            raise VerifierError(f"the referee failed: {error}")
        logger.warning("the referee failed, so a group of %d is paid by the corrected judge: %s", len(group), error)
        unread = np.full(len(group), np.nan)
        return RefereeScores(unread, unread, error=f"the referee failed: {error}")
