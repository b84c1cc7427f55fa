"""A corridor with a sparse reward at its end: the smallest task on which a bonus can pay for delay."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from .simulated_verifier import gauge_frame

TASK = "Walk to the end of the corridor."


class Corridor(gym.Env):
    """The agent moves by up to 1 a step. Reaching the end finishes the episode, and pays 1 if the last move works.

    `render` gives a gauge of the true progress, for `SimulatedBackend`.

    Args:
        length: how many full steps lead to the end.
        last_move_works: the chance that it does. Otherwise the episode ends in failure.
        legs: its straight parts, each along another axis of the observation. With one, PPO often reaches the end
            with no reward at all, because its untrained critic happens to slope that way.
    """

    render_mode = "rgb_array"
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length: int = 6, last_move_works: float = 1.0, max_steps: int = 50, legs: int = 1) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (legs,), np.float32)
        self.length = length
        self.legs = legs
        self.last_move_works = last_move_works
        self.max_steps = max_steps
        self._position = 0.0
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(0, 1)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        self._position = min(max(self._position + float(action[0]), 0.0), self.length)
        at_end = self._position == self.length
        success = at_end and self.np_random.random() < self.last_move_works
        if at_end and not success:
            self._position = 0.0  # It fell, which a judge can see.
        return self._observe(), float(success), at_end, self._steps >= self.max_steps, {"is_success": success}

    def render(self) -> Any:
        return gauge_frame(self._position / self.length, [self._position, self._steps])

    def _observe(self) -> np.ndarray:
        along_each_leg = np.clip(self._position / self.length * self.legs - np.arange(self.legs), 0, 1)
        return (2 * along_each_leg - 1).astype(np.float32)


def success_rate(act: Callable[[np.ndarray], np.ndarray], env: Corridor, starts: int = 5) -> float:
    """The chance of success from some fixed starts. It counts the last move at its odds, so it has no luck in it."""
    arrivals = 0
    for seed in range(starts):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(act(observation))
        arrivals += terminated
    return env.last_move_works * arrivals / starts
