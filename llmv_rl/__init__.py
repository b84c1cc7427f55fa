"""Dense RL rewards from a model's probabilities over an ordered scale of score tokens."""

from .backends.base import Backend
from .errors import VerifierError
from .rewards import RewardModel
from .scale import Scale
from .trainers.verifier_reward import VerifierReward
from .trajectory import Trajectory
from .verifier import Verifier

__all__ = ["Backend", "RewardModel", "Scale", "Trajectory", "Verifier", "VerifierError", "VerifierReward"]
