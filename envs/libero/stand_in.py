"""A small stand-in for pi-zero, so that everything runs without a GPU.

It is a flow-matching MLP that reads true object positions, cloned from scripted demonstrations. Most of them drop
the bottle short of the container, which leaves an agent something to learn.
"""

import os
import pickle
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from tqdm import trange

from .demonstrations import SCRIPTED_TASKS, Demonstration, demonstrate, robot_action
from .environment import LiberoEnv
from .installation import SetupError, cache_folder, first_line
from .noise_space import Scene

# Raise this whenever the script, the network or the training changes.
FORMAT_VERSION = 1
HORIZON, COMMAND_DIM, FEATURE_DIM, WIDTH = 10, 4, 10, 256
FLOW_STEPS = 10
BATCH_SIZE, LEARNING_RATE = 256, 3e-3
GRIP_SPREAD = 0.02


@dataclass(frozen=True)
class Cloning:
    """Each demonstration lets go `shortfall` ± `spread` metres before the middle of the container.

    With `too_high`, each also grips that many metres, ± 2 cm, above the bottle's neck. From 3 cm on, it misses.
    """

    demonstrations: int = 40
    updates: int = 6000
    shortfall: float = 0.14
    spread: float = 0.07
    too_high: float = 0.0

    @property
    def name(self) -> str:
        numbers = [self.demonstrations, self.updates, self.shortfall, self.spread]
        if self.too_high:
            numbers.append(self.too_high)
        return "_".join(map(str, numbers))

    def draw_faults(self, rng: np.random.Generator) -> tuple[float, float]:
        shortfall = rng.normal(self.shortfall, self.spread)
        too_high = rng.normal(self.too_high, GRIP_SPREAD) if self.too_high else 0.0
        return shortfall, too_high


class StandInPolicy(nn.Module):
    horizon = HORIZON
    noise_dim = COMMAND_DIM
    cameras: tuple[str, ...] = ()
    feature_mean: torch.Tensor
    feature_std: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        sizes = [FEATURE_DIM + HORIZON * COMMAND_DIM + 1, WIDTH, WIDTH, WIDTH]
        hidden = [layer for i in range(3) for layer in (nn.Linear(sizes[i], sizes[i + 1]), nn.SiLU())]
        self.network = nn.Sequential(*hidden, nn.Linear(WIDTH, HORIZON * COMMAND_DIM))
        self.register_buffer("feature_mean", torch.zeros(FEATURE_DIM))
        self.register_buffer("feature_std", torch.ones(FEATURE_DIM))

    def forward(self, features: torch.Tensor, chunks: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        """The velocity that carries noise (time 0) to commands (time 1)."""
        inputs = [(features - self.feature_mean) / self.feature_std, chunks.flatten(1), time]
        return self.network(torch.cat(inputs, dim=1)).view_as(chunks)

    @torch.no_grad()
    def act(self, scene: Scene, noise: np.ndarray) -> np.ndarray:
        features = torch.from_numpy(_features(scene.state, scene.objects))[None]
        chunk = torch.from_numpy(noise)[None]
        for step in range(FLOW_STEPS):
            chunk = chunk + self(features, chunk, torch.full((1, 1), step / FLOW_STEPS)) / FLOW_STEPS
        return robot_action(chunk[0].numpy())


def load_stand_in(env: LiberoEnv, cloning: Cloning) -> StandInPolicy:
    """The stand-in for `env`'s task: cloned on first use, then read from the cache. No run's seed changes it."""
    if (env.suite, env.task) not in SCRIPTED_TASKS:
        known = ", ".join(f"{suite} {task}" for suite, task in SCRIPTED_TASKS)
        raise SetupError(
            f"the stand-in policy has no script for {env.suite} {env.task}: use pi-zero, or one of {known}"
        )
    path = cache_folder() / f"stand-in-v{FORMAT_VERSION}" / f"{env.suite}_{env.task}_{cloning.name}.pt"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        policy = StandInPolicy()
        if path.exists():
            try:
                policy.load_state_dict(torch.load(path))
                return policy.eval()
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                warnings.warn(f"{path} is damaged ({first_line(error)}); cloning the stand-in again", stacklevel=2)
        rng = np.random.default_rng(0)
        demonstrations = [
            demonstrate(env, rng, *cloning.draw_faults(rng))
            for _ in trange(cloning.demonstrations, desc="Demonstrations for the stand-in", disable=None)
        ]
        _clone(policy, demonstrations, cloning.updates)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    torch.save(policy.state_dict(), partial)
    partial.replace(path)
    return policy.eval()


def _features(state: np.ndarray, objects: np.ndarray) -> np.ndarray:
    gripper, opening = state[:3], state[6:7] - state[7:8]
    return np.concatenate([gripper, opening, (objects.reshape(2, 3) - gripper).ravel()])


def _clone(policy: StandInPolicy, demonstrations: list[Demonstration], updates: int) -> None:
    rows, windows = [], []
    for observations, commands, _ in demonstrations:
        padded = np.pad(commands, [(0, HORIZON - 1), (0, 0)], mode="edge")
        rows += [_features(seen["state"], seen["objects"]) for seen in observations]
        windows += [padded[step : step + HORIZON] for step in range(len(commands))]
    features, chunks = torch.from_numpy(np.stack(rows)), torch.from_numpy(np.stack(windows))
    policy.feature_mean, policy.feature_std = features.mean(0), features.std(0).clamp_min(1e-3)

    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in trange(updates, desc="Cloning the stand-in", disable=None):
        batch = torch.randint(len(chunks), (BATCH_SIZE,))
        noise = torch.randn(BATCH_SIZE, HORIZON, COMMAND_DIM)
        # DSRL repeats one vector over the horizon. A network this small must have seen such noise to follow it.
        noise[::2] = noise[::2, :1].clone()
        time = torch.rand(BATCH_SIZE, 1)
        mixed = torch.lerp(noise, chunks[batch], time[..., None])
        loss = nn.functional.mse_loss(policy(features[batch], mixed, time), chunks[batch] - noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
