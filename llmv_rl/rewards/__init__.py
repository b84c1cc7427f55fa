"""Scores become rewards."""

from .metrics import mean_or_none, merge_logged
from .model import MODES, RewardModel
from .protocol import Group, GroupResult, RewardSource

__all__ = [
    "MODES",
    "Group",
    "GroupResult",
    "RewardModel",
    "RewardSource",
    "mean_or_none",
    "merge_logged",
]
