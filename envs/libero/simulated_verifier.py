"""What the simulated verifier reads in LIBERO: the true progress, or a placebo."""

import numpy as np

from ..simulated_verifier import CONSTANT, Shows, biased, gauge_frame
from .demonstrations import GRIP, SCRIPTED_TASKS
from .environment import LiberoEnv, Observation
from .installation import SetupError

LIFT = 0.15  # metres that the bottle must rise to clear the container's rim


def remaining_path(observation: Observation, standing_height: float) -> float:
    """Metres that the gripper has yet to travel: to the bottle, up with it, and across to the container."""
    bottle, container = observation["objects"].reshape(2, 3)
    reach = np.linalg.norm(bottle + np.array([0, 0, GRIP]) - observation["state"][:3])
    return float(reach + max(0, standing_height + LIFT - bottle[2]) + np.linalg.norm((container - bottle)[:2]))


class Gauge:
    """Captures frames that show `"progress"`, the share of the path covered, or a placebo.

    That is the share of the `"time"` limit or a `"constant"`. `time_bias` mixes the time into the progress.
    """

    def __init__(self, libero: LiberoEnv, shows: Shows, time_bias: float = 0.0) -> None:
        if shows == "progress" and (libero.suite, libero.task) not in SCRIPTED_TASKS:
            known = ", ".join(f"{suite} {task}" for suite, task in SCRIPTED_TASKS)
            raise SetupError(f"the simulated verifier knows progress in {known}, not {libero.suite} {libero.task}")
        self._libero = libero
        self._shows = shows
        self._time_bias = time_bias

    def value(self) -> float:
        elapsed = self._libero.episode.steps / self._libero.max_steps
        if self._shows == "progress":
            return biased(self._progress(), elapsed, self._time_bias)
        return elapsed if self._shows == "time" else CONSTANT

    def __call__(self) -> np.ndarray:
        return gauge_frame(self.value(), self._libero.episode.latest["state"])

    def _progress(self) -> float:
        episode = self._libero.episode
        if episode.success:
            return 1.0
        standing = episode.first["objects"][2]
        return max(0.0, 1 - remaining_path(episode.latest, standing) / remaining_path(episode.first, standing))
