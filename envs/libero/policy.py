"""What the noise-space wrapper asks of a frozen flow policy."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Scene:
    """What a policy may look at: `LiberoEnv`'s observation, and an upright uint8 frame from each of its cameras."""

    instruction: str
    state: np.ndarray
    objects: np.ndarray
    images: dict[str, np.ndarray]


class FlowPolicy(Protocol):
    horizon: int
    noise_dim: int
    cameras: tuple[str, ...]

    def act(self, scene: Scene, noise: np.ndarray) -> np.ndarray:
        """Turns noise [horizon, noise_dim] into actions [horizon, 7], with no randomness of its own."""
        ...
