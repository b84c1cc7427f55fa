"""A simulated verifier, for studies in which no vision model that carries signal can run. It sees no picture.

A `Gauge` writes a number from the simulator into a tiny frame, and `SimulatedBackend` reads it back with noise. All
that lies between them is what a real verifier gets: frame sampling, prompts, the scale, shaping and relabelling.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.scale import Scale

from .demonstrations import GRIP, SCRIPTED_TASKS
from .environment import LiberoEnv, Observation
from .installation import SetupError

LIFT = 0.15  # metres that the bottle must rise to clear the container's rim
GAUGE_SHAPE = (8, 8, 3)


def remaining_path(observation: Observation, standing_height: float) -> float:
    """Metres that the gripper has yet to travel: to the bottle, up with it, and across to the container."""
    bottle, container = observation["objects"].reshape(2, 3)
    reach = np.linalg.norm(bottle + np.array([0, 0, GRIP]) - observation["state"][:3])
    return float(reach + max(0, standing_height + LIFT - bottle[2]) + np.linalg.norm((container - bottle)[:2]))


class Gauge:
    """Captures frames that show `"progress"`, the share of the path covered, or the share of the `"time"` limit."""

    def __init__(self, libero: LiberoEnv, shows: Literal["progress", "time"]) -> None:
        if shows == "progress" and (libero.suite, libero.task) not in SCRIPTED_TASKS:
            known = ", ".join(f"{suite} {task}" for suite, task in SCRIPTED_TASKS)
            raise SetupError(f"the simulated verifier knows progress in {known}, not {libero.suite} {libero.task}")
        self._libero, self._shows = libero, shows

    def value(self) -> float:
        episode = self._libero.episode
        if self._shows == "time":
            return episode.steps / self._libero.max_steps
        if episode.success:
            return 1.0
        standing = episode.first["objects"][2]
        return max(0.0, 1 - remaining_path(episode.latest, standing) / remaining_path(episode.first, standing))

    def __call__(self) -> np.ndarray:
        # The robot's state makes each moment's frame, and so its noise, its own.
        numbers = np.zeros(np.prod(GAUGE_SHAPE) // 8)
        numbers[:9] = self.value(), *self._libero.episode.latest["state"]
        return numbers.view(np.uint8).reshape(GAUGE_SHAPE)


class SimulatedBackend:
    """Scores a prompt as its last gauge's value plus Gaussian noise of deviation `noise`, clipped to the scale.

    The noise follows from the frame alone, so criteria and repeats do not average it away, and a run can be repeated.
    """

    def __init__(self, noise: float) -> None:
        self.noise = noise

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        return [Reading(_spread(self._score(prompt), scale), mass=1.0) for prompt in prompts]

    def _score(self, prompt: Prompt) -> float:
        if not prompt.frames or prompt.frames[-1].pixels.shape != GAUGE_SHAPE:
            raise ValueError("the simulated verifier reads only a Gauge's frames, and no text or pictures")
        pixels = prompt.frames[-1].pixels.ravel()
        return float(pixels.view(np.float64)[0] + np.random.default_rng(pixels.view(np.uint32)).normal(0, self.noise))


def _spread(score: float, scale: Scale) -> list[float]:
    """Probabilities of the two tokens around `score`, whose expectation it is."""
    return [float(np.interp(score, scale.values, token)) for token in np.eye(len(scale))]
