"""SAC on FetchReach with a simulated verifier, against placebos. See docs/studies.md. The same command resumes."""

import argparse
import copy
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from study import archive_runs

from llmv_envs import fetch
from llmv_envs.simulated_verifier import Shows, SimulatedBackend
from llmv_recipes.runs.folder import RunFolder
from llmv_rl import RewardModel, Trajectory, Verifier
from llmv_rl.trainers.sb3 import RecordFrames, VerifierCallback, VerifierReplayBuffer

EVAL_EVERY = 100


@dataclass(frozen=True)
class Settings:
    preset: str = "fetch"
    seed: int = 0
    output_dir: str | None = None
    max_steps: int = 3000
    verifier: str = "simulated"
    shows: Shows = "progress"
    weight: float = 1.0
    shaping: str = "absorbing"
    frames: int = 10
    noise: float = 0.14
    correlation: float = 0.45
    time_bias: float = 0.2
    her: bool = False


OURS, SPARSE = Settings(), Settings(weight=0)
STUDIES = {
    "fetch": {
        "sparse": SPARSE,
        "paper": replace(OURS, shaping="additive"),
        "absorbing": OURS,
        "time-placebo": replace(OURS, shows="time"),
        "constant-placebo": replace(OURS, shows="constant"),
        "her": replace(SPARSE, her=True),
    },
    "fetch_judges": {
        f"errors-x{times}": replace(
            OURS, noise=round(OURS.noise * times, 2), time_bias=round(OURS.time_bias * times, 2)
        )
        for times in (0, 2, 3)
    },
}


class GoalOffset(BaseFeaturesExtractor):
    """Shows HER's agent what the others see."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, features_dim=3)

    def forward(self, seen: dict[str, torch.Tensor]) -> torch.Tensor:
        return (seen["desired_goal"] - seen["achieved_goal"]) * fetch.DECIMETRES_PER_METRE


@cache
def simulator(shows: Shows, time_bias: float, for_training: bool) -> fetch.FetchReach:
    return fetch.FetchReach(shows, time_bias)


def rewards_for(settings: Settings) -> RewardModel:
    verifier = Verifier(SimulatedBackend(settings.noise, settings.correlation), "answer", scale="yes_no")
    shaping: dict[str, Any] = {"shaping": settings.shaping, "gamma": fetch.SAC_SETTINGS["gamma"]}
    return RewardModel(verifier, "process", weight=settings.weight, frames=settings.frames, **shaping)


def learner(settings: Settings) -> tuple[SAC, VerifierCallback | None]:
    env = simulator(settings.shows, settings.time_bias, for_training=True)
    sac: dict[str, Any] = copy.deepcopy(fetch.SAC_SETTINGS) | {"seed": settings.seed}
    if settings.her:
        sac["policy_kwargs"]["features_extractor_class"] = GoalOffset
        return SAC("MultiInputPolicy", env.env, replay_buffer_class=HerReplayBuffer, **sac), None
    if not settings.weight:
        return SAC("MlpPolicy", env, **sac), None
    agent = SAC("MlpPolicy", RecordFrames(env, env.gauge), replay_buffer_class=VerifierReplayBuffer, **sac)
    return agent, VerifierCallback(rewards_for(settings), fetch.TASK)


def evaluate(agent: SAC) -> float:
    """Every arm's actor is the same network on the goal's offset, once its features are taken."""
    actor = agent.actor

    @torch.no_grad()
    def act(offset: np.ndarray) -> np.ndarray:
        return torch.tanh(actor.mu(actor.latent_pi(torch.from_numpy(offset)))).numpy()

    return fetch.success_rate(act, simulator("progress", 0.0, for_training=False))


def train(settings: Settings) -> None:
    torch.set_num_threads(1)
    with RunFolder(Path(str(settings.output_dir)), "fetch", asdict(settings)) as run:
        if run.summary():
            return
        run.start()
        agent, callback = learner(settings)
        run.log(0, {"eval/success": evaluate(agent)})
        for episode in range(1, settings.max_steps // fetch.EPISODE_STEPS + 1):
            started = time.perf_counter()
            agent.learn(1, callback, log_interval=10**6, reset_num_timesteps=False)  # SB3 plays a whole episode.
            row = {"episode": episode, "train/seconds": round(time.perf_counter() - started, 2)}
            if callback:
                row["verifier/seconds"] = round(agent.logger.name_to_value.get("verifier/seconds", 0.0), 3)
            if agent.num_timesteps % EVAL_EVERY == 0:
                row["eval/success"] = evaluate(agent)
            run.log(agent.num_timesteps, row)
        run.finish({"steps": settings.max_steps})
    (run.path / ".lock").unlink(missing_ok=True)


def pairwise_accuracy(settings: Settings, episodes: int = 100) -> float:
    """How often the judge's last score is higher for a direct move to the goal than for random moves that miss it."""
    env, rng = simulator(settings.shows, settings.time_bias, for_training=True), np.random.default_rng(0)
    last: dict[bool, list[float]] = {True: [], False: []}
    for seed, direct in product(range(episodes), (True, False)):
        (offset, info), frames = env.reset(seed=seed), []
        for _ in range(fetch.EPISODE_STEPS):
            offset, _, _, _, info = env.step(np.append(offset, 0) if direct else rng.uniform(-1, 1, 4))
            frames.append(env.gauge())
        [result] = rewards_for(settings).evaluate([[Trajectory(fetch.TASK, frames)]])
        last[bool(info["is_success"])].append(result.scores[0])
    return float((np.sign(np.subtract.outer(last[True], last[False])).mean() + 1) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once; by default one a core")
    parser.add_argument("--output-dir", type=Path, default=Path("runs"), help="gets a folder for each study")
    parser.add_argument("--results", type=Path, help="gets a thinned copy of each study's folder")
    parser.add_argument("--judges", action="store_true", help="train nothing, and print how good each judge is")
    args = parser.parse_args()
    if args.judges:
        for name, settings in ({"realistic": OURS} | STUDIES["fetch_judges"]).items():
            print(f"{name}: pairwise accuracy {pairwise_accuracy(settings):.2f}")
        return
    runs = {
        name: replace(settings, seed=seed, output_dir=str(args.output_dir / name))
        for study, seed in product(args.studies, args.seeds)
        for arm, settings in STUDIES[study].items()
        for name in [Path(study, f"{arm}-seed{seed}")]
    }
    with ProcessPoolExecutor(args.jobs) as pool:
        for run, _ in zip(runs, pool.map(train, runs.values()), strict=True):
            if args.results:
                archive_runs({run.name: args.output_dir / run}, args.results / f"{run.parent}.zip")
            print(f"{run}: finished", flush=True)


if __name__ == "__main__":
    main()
