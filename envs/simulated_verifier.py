"""A simulated verifier, for studies in which no vision model that carries signal can run. It sees no picture.

An environment writes a number into a tiny frame, and `SimulatedBackend` reads it back with errors. All that lies
between them is what a real verifier gets: frame sampling, prompts, the scale, shaping and relabelling.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.scale import Scale

GAUGE_SHAPE = (8, 8, 3)
# The last two are placebos.
Shows = Literal["progress", "time", "constant"]
CONSTANT = 0.5


def gauge_frame(value: float, state: ArrayLike) -> np.ndarray:
    """The robot's `state` makes each moment's frame, and so its error, its own."""
    numbers = np.zeros(np.prod(GAUGE_SHAPE) // 8)
    numbers[: 1 + np.size(state)] = np.append(value, state)
    return numbers.view(np.uint8).reshape(GAUGE_SHAPE)


def biased(progress: float, elapsed: float, time_bias: float) -> float:
    """A judge that has seen more frames tends to say that more was done."""
    return (1 - time_bias) * progress + time_bias * elapsed


class SimulatedBackend:
    """Scores a prompt as its last gauge's value plus a Gaussian error of standard deviation `noise`, clipped.

    `correlation` is that between the errors of one scored frame and the next. The errors follow from the frames
    alone, so criteria and repeats do not average them away, and a run can be repeated.
    """

    def __init__(self, noise: float, correlation: float = 0.0) -> None:
        if not 0 <= correlation < 1:
            raise ValueError(f"the errors' correlation must be from 0 to under 1, not {correlation!r}")
        self.noise, self.correlation = noise, correlation

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        return [Reading(_spread(self._score(prompt), scale), mass=1.0) for prompt in prompts]

    def _score(self, prompt: Prompt) -> float:
        if not prompt.frames or prompt.frames[-1].pixels.shape != GAUGE_SHAPE:
            raise ValueError("the simulated verifier reads only a Gauge's frames, and no text or pictures")
        gauges = [frame.pixels.ravel() for frame in prompt.frames[0 if self.correlation else -1 :]]
        error, *later = (np.random.default_rng(each.view(np.uint32)).normal(0, self.noise) for each in gauges)
        for fresh in later:
            error = self.correlation * error + (1 - self.correlation**2) ** 0.5 * fresh
        return float(gauges[-1].view(np.float64)[0] + error)


def _spread(score: float, scale: Scale) -> list[float]:
    """Probabilities of the two tokens around `score`, whose expectation it is."""
    return [float(np.interp(score, scale.values, token)) for token in np.eye(len(scale))]
