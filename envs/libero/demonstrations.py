"""Scripted demonstrations of the ketchup tasks, for cloning the stand-in policy."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from .environment import Observation

SCRIPTED_TASKS = (("libero_90", 48), ("libero_90", 58), ("libero_object", 4))
OPEN, CLOSED = -1.0, 1.0
GAIN = 14.0  # action per metre of error
# Heights in metres above the centre of the standing bottle.
HOVER, GRIP, CARRY = 0.12, 0.05, 0.24
GRIP_STEPS, RELEASE_STEPS = 8, 20
# Not the environment's limit, which differs between runs that share one cached stand-in.
MAX_STEPS = 150
# Pushing the arm off its path shows the clone how to come back.
PUSH = 0.15


class Demonstration(NamedTuple):
    observations: list[Observation]
    commands: np.ndarray  # [steps, 4]: translation and gripper
    success: bool


def robot_action(command: np.ndarray) -> np.ndarray:
    """Commands [..., 4] as actions [..., 7] that never turn the wrist."""
    return np.insert(np.clip(command, -1, 1), [3, 3, 3], 0, axis=-1)


def demonstrate(env: gym.Env, rng: np.random.Generator, shortfall: float, too_high: float = 0.0) -> Demonstration:
    """Grips the bottle `too_high` metres above its neck, and lets go `shortfall` before the container's middle."""
    observation, _ = env.reset(seed=int(rng.integers(2**32)))
    observations, commands, success = [observation], [], False
    for command in islice(_script(observations, shortfall, too_high), MAX_STEPS):
        commands.append(command)
        pushed = command + np.append(rng.normal(0, PUSH, 3), 0)
        observation, _, terminated, _, _ = env.step(robot_action(pushed))
        observations.append(observation)
        success |= terminated
    return Demonstration(observations[:-1], np.array(commands, np.float32), success)


def _script(observations: list[Observation], shortfall: float, too_high: float) -> Iterator[np.ndarray]:
    """Yields a command for the latest of `observations`, which the caller extends."""

    def toward(goal: np.ndarray, gripper: float) -> np.ndarray:
        move = GAIN * (goal - observations[-1]["state"][:3])
        return np.append(move / max(1.0, np.abs(move).max()), gripper)

    def reach(goal: np.ndarray, gripper: float, tolerance: float) -> Iterator[np.ndarray]:
        while np.linalg.norm(goal - observations[-1]["state"][:3]) > tolerance:
            yield toward(goal, gripper)

    bottle, container = observations[0]["objects"].reshape(2, 3)
    up = np.array([0, 0, 1.0])
    way = (container - bottle) * [1, 1, 0]
    drop = bottle + way * (1 - shortfall / np.linalg.norm(way)) + CARRY * up
    grip = bottle + (GRIP + too_high) * up

    yield from reach(bottle + HOVER * up, OPEN, 0.02)
    yield from reach(grip, OPEN, 0.012)
    yield from (toward(grip, CLOSED) for _ in range(GRIP_STEPS))
    yield from reach(bottle + CARRY * up, CLOSED, 0.05)
    yield from reach(drop, CLOSED, 0.02)
    yield from (toward(drop, OPEN) for _ in range(RELEASE_STEPS))
