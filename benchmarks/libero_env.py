"""How fast the LIBERO environment steps beside stock LIBERO, and whether its memory stays flat.

python benchmarks/libero_env.py

Both sides run the same actions from the same state at 256 px. Ours draws what the `gpu` preset needs, both
cameras once in 20 steps; stock LIBERO draws both at every step. Resets are left out of the rates, though they
favour ours.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from llmv_envs.libero import LiberoEnv, NoiseSpace, Scene
from llmv_envs.libero.environment import AGENT_CAMERA, WRIST_CAMERA
from llmv_rl.trainers.gym_wrapper import RecordFrames

CHUNK = 20


class NoiseAsActions:
    """Costs nothing itself, and asks for the frames that pi-zero does."""

    horizon, noise_dim = CHUNK, 7
    cameras: tuple[str, ...] = (AGENT_CAMERA, WRIST_CAMERA)

    def act(self, scene: Scene, noise: np.ndarray) -> np.ndarray:
        return noise


def rate(step: Callable[[np.ndarray], Any], actions: np.ndarray, steps: int) -> float:
    step(actions[0])  # builds the GL context and compiles the controller
    start = time.perf_counter()
    for action in actions:
        step(action)
    return steps / (time.perf_counter() - start)


def stock_rate(libero: LiberoEnv, chunks: np.ndarray) -> float:
    from libero.libero.envs import OffScreenRenderEnv

    stock = OffScreenRenderEnv(bddl_file_name=str(libero.task_file), camera_heights=256, camera_widths=256)
    stock.reset()
    stock.set_init_state(libero.initial_states[0])
    speed = rate(stock.step, chunks.reshape(-1, 7), len(chunks) * CHUNK)
    stock.close()
    return speed


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="steps to time on each side")
    parser.add_argument(
        "--episodes", type=int, default=10, help="memory is read after this many, and ten times as many"
    )
    parser.add_argument("--assets")
    args = parser.parse_args()

    chunks = np.random.default_rng(0).uniform(-0.5, 0.5, (args.steps // CHUNK, CHUNK, 7))
    libero = LiberoEnv(assets=args.assets, max_steps=args.steps + CHUNK)
    env = RecordFrames(NoiseSpace(libero, NoiseAsActions(), chunk=CHUNK), capture=libero.deferred_render)
    env.reset(options={"initial_state": 0})
    ours = rate(env.step, chunks, len(chunks) * CHUNK)

    libero.max_steps = 2 * CHUNK
    memory = {}
    for episode in range(1, 10 * args.episodes + 1):
        env.reset(seed=episode)
        env.step(chunks[0]), env.step(chunks[-1])
        memory[episode] = resident_megabytes()
    env.close()

    stock = stock_rate(libero, chunks)
    print(f"steps a second: stock {stock:.1f}, ours {ours:.1f}, ratio {ours / stock:.1f}")
    for episodes in (args.episodes, 10 * args.episodes):
        print(f"memory after {episodes} episodes: {memory[episodes]:.0f} MB")


if __name__ == "__main__":
    main()
