"""What the adapters of verl, slime, OpenRLHF and tinker have in common."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..completions.batch import Sample
from ..completions.combine import reduce_scores
from ..completions.reward import GuardedReward, VerifierReward


@dataclass(frozen=True)
class Weighted:
    """A reward, and how it is added to the trainer's own. A guard is the whole reward, and has a weight of its own."""

    reward: VerifierReward
    weight: float
    is_beside_another: bool

    @classmethod
    def of(cls, reward: VerifierReward, is_beside_another: bool, weight: float | None) -> "Weighted":
        if not isinstance(reward, VerifierReward):
            raise ValueError(f"reward must be a VerifierReward or a GuardedReward, not {type(reward).__name__}")
        if isinstance(reward, GuardedReward) and weight is not None:
            raise ValueError("a GuardedReward is the whole reward, so give the weight to it")
        if isinstance(reward, GuardedReward) and is_beside_another and not reward.reader.correctness:
            raise ValueError(
                "a GuardedReward is the whole reward, and this one would ignore the checker; name the checker's "
                'column, as in GuardedReward(..., correctness="acc") for verl or "env_reward" for slime'
            )
        if weight is None:
            weight = 0.1 if is_beside_another else 1.0
        if not (math.isfinite(weight) and weight > 0):
            raise ValueError(f"weight must be finite and above 0, not {weight!r}")
        return cls(reward, weight, is_beside_another)

    @property
    def needs_unscaled_advantages(self) -> bool:
        """Whether the judge's part is meant to be small, which a trainer that standardises its groups would undo."""
        return self.is_beside_another or isinstance(self.reward, GuardedReward)

    def total(self, value: float, own: float) -> float:
        """A sample's reward, from our reward's `value` and the trainer's `own`."""
        return value if isinstance(self.reward, GuardedReward) else own + self.weight * value


def score_early(reward: VerifierReward, row: Mapping[str, Any]) -> Sample:
    """Read one row and score it, before the rest of its group has ended. This changes nothing in `reward`."""
    [sample] = reward.reader.read({name: [value] for name, value in row.items()})
    if reward.model.mode == "tournament":
        return sample
    [scores] = reward.model.evaluate([[sample.trajectory]])
    return replace(sample, early_scores=replace(scores, source=None))


def pay_groups(
    reward: VerifierReward, samples: Sequence[Sample], group_ids: Sequence[Hashable]
) -> tuple[list[float], dict[str, float]]:
    """The rewards that one plain call would give these samples, and its metrics."""
    metrics: dict[str, float] = {}
    grouped = [replace(sample, group_id=group_id) for sample, group_id in zip(samples, group_ids, strict=True)]
    return reward.rewards_of(grouped, metrics.__setitem__), metrics


def lone_reward(reward: VerifierReward, sample: Sample) -> float:
    """What a sample earns with no group: under a guard with a checker its correctness, and otherwise its score."""
    if isinstance(reward, GuardedReward) and reward.reader.correctness:
        return 0.0 if math.isnan(sample.correct) else sample.correct
    scores = sample.early_scores
    if scores is None or not scores.scored:
        return 0.0
    return scores.weight * float(reduce_scores([sample], scores, reward.combiner.reduce)[0])


def needs_groups(reward: VerifierReward) -> bool:
    return reward.compares or reward.combiner.only_tied_groups or reward.group_size is not None or reward.gather is True


def check_one_at_a_time(reward: VerifierReward, trainer: str, advice: str) -> None:
    """Refuse whatever would pay a lone sample a constant."""
    if needs_groups(reward):
        raise ValueError(f"{trainer} asks for one sample at a time, and this reward needs its whole group; {advice}")
    if getattr(reward.model, "on_error", "raise") != "raise":
        raise ValueError(f'with on_error="skip", a failure is a 0 that {trainer} ranks below the rest of its group')


def load_tokenizer(tokenizer: Any, **options: Any) -> Any:
    """A tokenizer as it is, or else the one that a Hub id or a folder names."""
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer, **options)
