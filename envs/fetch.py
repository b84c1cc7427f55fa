"""FetchReach with a simulated verifier: a test of shaping that takes seconds, since nothing is drawn."""

from collections.abc import Callable
from itertools import count, islice
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from llmv_rl.errors import needs_extra

from .simulated_verifier import CONSTANT, Shows, biased, gauge_frame

with needs_extra("fetch"):
    import gymnasium_robotics

TASK = "Move the gripper to the red dot."
EPISODE_STEPS = 50
# A direct move to any goal takes at most five steps.
EVALUATION_STEPS, FIRST_EVALUATION_SEED = 15, 1_000_000
NEAR, FAR = 0.05, 0.5  # Metres from the goal at which it counts as met, and at which progress is 0.
DECIMETRES_PER_METRE = 10
LOWEST, HIGHEST = 0.4, 0.9  # Metres above the floor between which the gripper can move.
# Besides true progress and the placebos, a gauge can show the opposite of progress, or the gripper's height.
FetchShows = Shows | Literal["inverted", "height"]
SAC_SETTINGS: dict[str, Any] = {
    "gamma": 0.9,
    "tau": 0.05,
    "learning_rate": 3e-3,
    "batch_size": 128,
    "buffer_size": 10_000,
    "learning_starts": 250,
    "train_freq": (1, "episode"),
    "gradient_steps": 25,
    "ent_coef": "auto_0.02",
    "device": "cpu",
    "policy_kwargs": {"net_arch": [32, 32], "optimizer_kwargs": {"fused": True}},
}


class FetchReach(gym.ObservationWrapper):
    """Stock `FetchReach-v4`, in which the agent sees the goal's offset. A step costs -1 unless it ends at the goal."""

    def __init__(self, shows: FetchShows = "progress", time_bias: float = 0.0) -> None:
        gym.register_envs(gymnasium_robotics)
        super().__init__(gym.make("FetchReach-v4"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self._shows = shows
        self._time_bias = time_bias
        self._offset = np.zeros(3)
        self._height = 0.0

    def observation(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        self._offset = observation["desired_goal"] - observation["achieved_goal"]
        self._height = float(observation["achieved_goal"][2])
        return (self._offset * DECIMETRES_PER_METRE).astype(np.float32)

    def gauge(self) -> np.ndarray:
        """A frame for `SimulatedBackend`."""
        elapsed = self.get_wrapper_attr("_elapsed_steps") / EPISODE_STEPS
        progress = max(0.0, 1 - float(np.linalg.norm(self._offset)) / FAR)
        values = {
            "progress": biased(progress, elapsed, self._time_bias),
            "inverted": biased(1 - progress, elapsed, self._time_bias),
            "height": biased((self._height - LOWEST) / (HIGHEST - LOWEST), elapsed, self._time_bias),
            "time": elapsed,
            "constant": CONSTANT,
        }
        return gauge_frame(values[self._shows], [*self._offset, elapsed])


def success_rate(act: Callable[[np.ndarray], np.ndarray], env: FetchReach, goals: int = 10) -> float:
    """The share of some fixed goals, none of them met at the start, that are met after `EVALUATION_STEPS` steps."""
    starts = (env.reset(seed=seed)[0] for seed in count(FIRST_EVALUATION_SEED))
    successes = 0
    for observation in islice((each for each in starts if np.linalg.norm(each) > NEAR * DECIMETRES_PER_METRE), goals):
        for _ in range(EVALUATION_STEPS):
            observation, _, _, _, info = env.step(act(observation))
        successes += bool(info["is_success"])
    return successes / goals
