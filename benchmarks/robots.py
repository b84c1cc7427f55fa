"""`add_reward` with good and bad SIMULATED judges, on FetchReach and in corridors. The same command resumes."""

import argparse
import copy
import json
import logging
import zipfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from study import archive_runs

from llmv_envs import corridor, fetch
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_recipes.runs.folder import RunFolder
from llmv_recipes.runs.statistics import cost_to_reach
from llmv_rl import Verifier
from llmv_rl.trainers.sb3 import RecordFrames, add_reward

TARGET = 0.8
KEPT_METRICS = ("step", "eval/success", "verifier/prompts", "verifier/trust", "verifier/fade")
CORRIDORS: dict[str, dict[str, Any]] = {
    "corridor": {"length": 6},
    "risky": {"length": 6, "last_move_works": 0.7},
    "long": {"length": 32, "legs": 8},
}
CORRIDOR_SAC = fetch.SAC_SETTINGS | {"gamma": 0.95, "train_freq": 25, "gradient_steps": 10}
CORRIDOR_PPO = {"gamma": 0.95, "n_steps": 500, "batch_size": 250, "n_epochs": 5, "learning_rate": 3e-3, "device": "cpu"}


@dataclass(frozen=True)
class Settings:
    preset: str = "fetch"
    algorithm: str = "sac"
    seed: int = 0
    max_steps: int = 3000
    eval_every: int = 100
    stop_at_target: bool = False
    verifier: str = "simulated"
    weight: float = 1.0
    guard: bool = True
    shows: fetch.FetchShows = "progress"
    noise: float = 0.14
    correlation: float = 0.45
    time_bias: float = 0.2


def arms() -> dict[str, Settings]:
    to_target = Settings(stop_at_target=True)
    found = {
        "fetch-sparse": replace(to_target, weight=0),
        "fetch-good": Settings(),
        "fetch-inverted": replace(to_target, shows="inverted"),
        "fetch-height": replace(to_target, shows="height"),
        "fetch-random": replace(to_target, shows="constant", noise=0.3, correlation=0),
    }
    controls = {"fetch-inverted-unguarded": replace(to_target, shows="inverted", guard=False)}
    perfect = Settings(noise=0, correlation=0, time_bias=0, eval_every=500)
    for algorithm, steps in (("sac", 3000), ("ppo", 15_000)):
        short = replace(perfect, preset="corridor", algorithm=algorithm, max_steps=steps)
        risky = replace(short, preset="risky")
        long = replace(short, preset="long", stop_at_target=True)
        found[f"long-{algorithm}-perfect"] = long
        for settings in (risky, short):
            found[f"{settings.preset}-{algorithm}-sparse"] = replace(settings, weight=0)
            found[f"{settings.preset}-{algorithm}-perfect"] = settings
        controls[f"long-{algorithm}-sparse"] = replace(long, weight=0)
        controls[f"risky-{algorithm}-unguarded"] = replace(risky, guard=False)
    return found | controls


@cache
def fetch_simulator(shows: fetch.FetchShows, time_bias: float, for_training: bool) -> fetch.FetchReach:
    return fetch.FetchReach(shows, time_bias)


def build(settings: Settings) -> tuple[Any, str, Callable[[], float]]:
    """An agent, its task, and a function that evaluates it."""

    def act(observation: np.ndarray) -> np.ndarray:
        return agent.predict(observation, deterministic=True)[0]

    agent: Any
    if settings.preset == "fetch":
        env = fetch_simulator(settings.shows, settings.time_bias, for_training=True)
        agent = SAC("MlpPolicy", RecordFrames(env, env.gauge), seed=settings.seed, **copy.deepcopy(fetch.SAC_SETTINGS))
        return agent, fetch.TASK, lambda: fetch.success_rate(act, fetch_simulator("progress", 0, for_training=False))
    shape = CORRIDORS[settings.preset]
    kind, options = (SAC, CORRIDOR_SAC) if settings.algorithm == "sac" else (PPO, CORRIDOR_PPO)
    agent = kind("MlpPolicy", corridor.Corridor(**shape), seed=settings.seed, **copy.deepcopy(options))
    return agent, corridor.TASK, lambda: corridor.success_rate(act, corridor.Corridor(**shape))


def train(settings: Settings, folder: Path) -> None:
    with RunFolder(folder, "robots", asdict(settings)) as run:
        if run.summary():
            return
        run.start()
        agent, task, evaluate = build(settings)
        agent.set_logger(Logger(None, []))
        callback = None
        if settings.weight:
            verifier = Verifier(SimulatedBackend(settings.noise, settings.correlation))
            callback = add_reward(agent, verifier, task, weight=settings.weight, guard=settings.guard)
        run.log(0, {"eval/success": evaluate()})
        while agent.num_timesteps < settings.max_steps:
            agent.learn(settings.eval_every, callback, log_interval=None, reset_num_timesteps=False)
            success = evaluate()
            run.log(agent.num_timesteps, {**agent.logger.name_to_value, "eval/success": success})
            agent.logger.dump()
            if settings.stop_at_target and success >= TARGET:
                break
        run.finish({"steps": agent.num_timesteps})


def summarize(archive: Path) -> dict[str, dict[str, Any]]:
    """For each arm, by seed: the steps to 80% success (infinite if never), the final success and the frames scored."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with zipfile.ZipFile(archive) as files:
        for name in sorted(name for name in files.namelist() if name.endswith("metrics.jsonl")):
            rows = [json.loads(line) for line in files.read(name).splitlines()]
            steps, success = (np.array([row[key] for row in rows]) for key in ("step", "eval/success"))
            cost = cost_to_reach(TARGET, steps, success)
            arm = found[name.rpartition("-seed")[0]]
            arm["steps"].append(cost.spent if cost.reached else np.inf)
            arm["final"].append(float(success[-1]))
            arm["frames"].append(sum(row.get("verifier/prompts", 0) for row in rows))
    return dict(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="*", choices=list(arms()), default=list(arms()), help="none only prints")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(40, 50))
    parser.add_argument("--output-dir", type=Path, default=Path("runs/study-robots"), help="for the whole runs")
    parser.add_argument("--results", type=Path, help="the archive that gets them, thinned; default: in --output-dir")
    args = parser.parse_args()
    results = args.results or args.output_dir / "results.zip"
    torch.set_num_threads(1)
    logging.getLogger("llmv_rl").setLevel(logging.ERROR)
    for arm in args.arms:
        for seed in args.seeds:
            name = f"{arm}-seed{seed}"
            train(replace(arms()[arm], seed=seed), args.output_dir / name)
            archive_runs({name: args.output_dir / name}, results, KEPT_METRICS)
            print(f"{name}: finished", flush=True)
    print(f"{'The judges are simulated.':26} seeds  at 80%  median steps  slowest  final success  frames scored")
    for arm, values in summarize(results).items():
        steps = values["steps"]
        print(
            f"{arm:26} {len(steps):5} {np.isfinite(steps).sum():7} {np.median(steps):13.0f} {max(steps):8.0f}"
            f" {np.mean(values['final']):14.0%} {np.mean(values['frames']):14.0f}"
        )


if __name__ == "__main__":
    main()
