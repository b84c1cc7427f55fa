"""What the adapters of trainers that ask for one sample's reward at a time have in common."""

import math

from ..completions.reward import GuardedReward, VerifierReward


def check_one_at_a_time(reward: VerifierReward, weight: float, trainer: str) -> None:
    """Refuse, at start-up, whatever would pay a lone sample a constant."""
    if not isinstance(reward, VerifierReward):
        raise ValueError(f"reward must be a VerifierReward, not {type(reward).__name__}")
    if not (math.isfinite(weight) and weight > 0):
        raise ValueError(f"weight must be finite and above 0, not {weight!r}")
    needs_groups = {
        "GuardedReward": isinstance(reward, GuardedReward),
        'mode="tournament"': reward.model.mode == "tournament",
        "standardize": reward.standardize,
        "only_tied_groups": reward.only_tied_groups,
        "group_size": reward.group_size is not None,
        "gather": reward.gather is True,
    }
    if used := [name for name, is_used in needs_groups.items() if is_used]:
        raise ValueError(
            f"{trainer} asks for one sample at a time, and {used[0]} needs its whole group; "
            'use a plain VerifierReward with mode="outcome"'
        )
    if getattr(reward.model, "on_error", "raise") != "raise":
        raise ValueError(
            f'with on_error="skip", a failure would be a 0 that {trainer} ranks below the rest of its group'
        )
