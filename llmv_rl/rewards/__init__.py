"""Scores become rewards."""

from .model import MODES, RewardModel
from .monitor import mean_or_none, merge_logged
from .scores import Group, GroupScores, RewardSource

__all__ = ["MODES", "Group", "GroupScores", "RewardModel", "RewardSource", "mean_or_none", "merge_logged"]
