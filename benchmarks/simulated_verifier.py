"""The simulated verifier's VOC at each noise, on scripted episodes that succeed. See docs/dsrl.md."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.stats import sem, spearmanr

from llmv_envs.libero import LiberoEnv
from llmv_envs.libero.demonstrations import demonstrate
from llmv_envs.libero.simulated_verifier import Gauge
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_rl import Verifier
from llmv_rl.rewards.shaping import sample_steps

FRAMES = 10


class Successes(gym.Wrapper):
    """Keeps evenly spaced frames of each episode up to the step that succeeds, after which the script goes on."""

    def __init__(self, libero: LiberoEnv) -> None:
        super().__init__(libero)
        self._gauge = Gauge(libero, "progress")
        self.episodes: list[list[np.ndarray]] = []

    def reset(self, **options: Any) -> Any:
        self._frames: list[np.ndarray] = []
        self._kept = False
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        result = self.env.step(action)
        self._frames.append(self._gauge())
        if result[2] and not self._kept:
            self._kept = True
            self.episodes.append([self._frames[index] for index in sample_steps(len(self._frames), FRAMES)])
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.05, 0.085, 0.2])
    parser.add_argument("--episodes", type=int, default=100)
    args = parser.parse_args()
    libero, rng = LiberoEnv(), np.random.default_rng(0)
    env = Successes(libero)
    for _ in range(args.episodes):
        demonstrate(env, rng, shortfall=0)
    for noise in args.noise:
        verifier = Verifier(SimulatedBackend(noise), "robot")
        curves = [verifier.progress(libero.instruction, frames) for frames in env.episodes]
        voc = [spearmanr(np.arange(FRAMES), curve).statistic for curve in curves]
        print(f"noise {noise:g}: VOC {np.mean(voc):.3f} ± {1.96 * sem(voc):.3f} on {len(voc)} episodes")


if __name__ == "__main__":
    main()
