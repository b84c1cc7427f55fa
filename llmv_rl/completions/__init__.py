"""Batches of prompts and completions become rewards, for any trainer. `reward.py` has the whole pipeline."""

from .batch import replies
from .reward import GuardedReward, VerifierReward

__all__ = ["GuardedReward", "VerifierReward", "replies"]
