"""Dense RL rewards from a model's probabilities over an ordered scale of score tokens."""

from .backends import Backend, check_backend
from .completions import GuardedReward, VerifierReward, replies
from .errors import VerifierError
from .rewards import RewardModel
from .scale import Scale
from .service.client import RewardClient
from .trajectory import Trajectory
from .verifier import Verifier

__all__ = [
    "Backend",
    "GuardedReward",
    "RewardClient",
    "RewardModel",
    "Scale",
    "Trajectory",
    "Verifier",
    "VerifierError",
    "VerifierReward",
    "check_backend",
    "replies",
]
