"""The agent, which is SB3's SAC with the changes that DSRL makes to it, and its checkpoints.

A checkpoint is a folder `checkpoint-<step>` that appears whole or not at all. Only the latest is kept.
"""

import io
import json
import pickle
import shutil
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import polyak_update, update_learning_rate

from llmv_rl.trainers.sb3_buffer import CompactDictReplayBuffer

from .networks import DsrlPolicy, Encoder, augment
from .settings import Settings

FORMAT_VERSION = 1
DAMAGE = (OSError, ValueError, EOFError, KeyError, pickle.UnpicklingError, zipfile.BadZipFile)
MAX_WEIGHT_BYTES = 2**31


class DsrlSAC(SAC):
    """Unlike SAC, it averages its critics, leaves entropy out of the backup, augments images, gives the actor its
    own learning rate, and warms up on Gaussian noise, which is the base policy. Use it with `DsrlPolicy`.
    """

    def __init__(
        self, *args: Any, actor_learning_rate: float = 1e-4, updates_per_transition: int = 20, **kwargs: Any
    ) -> None:
        self.actor_learning_rate = actor_learning_rate
        self.updates_per_transition = updates_per_transition
        super().__init__(*args, **{**kwargs, "train_freq": (1, "episode"), "gradient_steps": -1})

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps >= learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        noise = np.random.standard_normal((n_envs, *self.action_space.shape)).astype(np.float32)  # type: ignore[misc]
        return noise, noise

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """SB3 calls this after each episode, with the episode's length as `gradient_steps`."""
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        update_learning_rate(self.actor.optimizer, self.actor_learning_rate)
        updates = gradient_steps * self.updates_per_transition
        totals = torch.stack([self._update(self.replay_buffer.sample(batch_size)) for _ in range(updates)])
        self._n_updates += updates
        for name, mean in zip(("critic_loss", "value", "entropy", "temperature"), totals.mean(0), strict=True):
            self.logger.record(f"train/{name}", mean.item())

    def _update(self, batch: Any) -> torch.Tensor:
        assert self.log_ent_coef is not None and self.ent_coef_optimizer is not None
        critic: Any = self.critic
        target: Any = self.critic_target
        observations, next_observations = augment(batch.observations), augment(batch.next_observations)

        with torch.no_grad():
            next_value = target(target.encode(next_observations), self.actor(next_observations)).mean(0)
            backup = batch.rewards + (1 - batch.dones) * self.gamma * next_value
        features = critic.encode(observations)
        critic_loss = (critic(features, batch.actions) - backup).square().mean()
        _descend(critic.optimizer, critic_loss)
        polyak_update(critic.parameters(), target.parameters(), self.tau)

        actions, log_probability = self.actor.action_log_prob(observations)
        entropy = -log_probability.mean()
        temperature = self.log_ent_coef.exp()[0]
        value = critic(features.detach(), actions).mean()
        _descend(self.actor.optimizer, -value - temperature.detach() * entropy)
        _descend(self.ent_coef_optimizer, temperature * (entropy.detach() - float(self.target_entropy)))
        return torch.stack([critic_loss, value, entropy, temperature]).detach()


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def new_agent(settings: Settings, env: gym.Env) -> DsrlSAC:
    return DsrlSAC(
        DsrlPolicy,
        env,
        learning_rate=settings.critic_learning_rate,
        actor_learning_rate=settings.actor_learning_rate,
        updates_per_transition=settings.updates_per_transition,
        learning_starts=settings.warm_up,
        batch_size=settings.batch_size,
        buffer_size=settings.buffer_size,
        replay_buffer_class=CompactDictReplayBuffer,
        gamma=settings.gamma,
        tau=settings.tau,
        ent_coef=f"auto_{settings.temperature}",
        target_entropy=-gym.spaces.flatdim(env.action_space) / 2,
        policy_kwargs={
            "net_arch": [128] * 3,
            "n_critics": settings.critics,
            "features_extractor_class": Encoder,
            "optimizer_kwargs": {"fused": True},
        },
        seed=settings.seed,
        device=settings.device,
    )


@dataclass
class Position:
    """How far training has come, in simulator steps and finished episodes."""

    step: int = 0
    episodes: int = 0


def save_checkpoint(run: Path, agent: DsrlSAC, position: Position) -> None:
    folder = run / f"checkpoint-{position.step}"
    if folder.exists() or position.step == 0:
        return
    draft = run / ".checkpoint.draft"
    draft.mkdir(exist_ok=True)
    with (draft / "agent.zip").open("wb") as agent_file, (draft / "buffer.pkl").open("wb") as buffer_file:
        agent.save(agent_file)
        agent.save_replay_buffer(buffer_file)
    (draft / "position.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(position)}))
    draft.rename(folder)
    for older in _checkpoints(run)[:-1]:
        shutil.rmtree(older)


def resume_agent(run: Path, env: gym.Env, device: str) -> tuple[DsrlSAC, Position] | None:
    """Loads the latest checkpoint whole, if there is one. This unpickles it, so the run must be one's own."""
    folders = _checkpoints(run)
    if not folders:
        return None
    folder = folders[-1]
    try:
        position = _read_position(folder)
        agent = DsrlSAC.load(folder / "agent.zip", env, device)
        agent.load_replay_buffer(folder / "buffer.pkl")
    except DAMAGE as error:
        raise ValueError(f"cannot resume from {folder} ({error}); to start again, give another --output-dir") from error
    return agent, position


def load_actor(run: Path, settings: Settings, env: gym.Env) -> tuple[DsrlSAC, Position]:
    """Builds an agent that only acts, with the latest checkpoint's actor. Only tensors are read, and no code is run."""
    folders = _checkpoints(run)
    if not folders:
        raise ValueError(f"{run} has no checkpoint")
    folder = folders[-1]
    try:
        position = _read_position(folder)
        with zipfile.ZipFile(folder / "agent.zip") as archive:
            if archive.getinfo("policy.pth").file_size > MAX_WEIGHT_BYTES:
                raise ValueError(f"its weights are over the limit of {MAX_WEIGHT_BYTES:,} bytes")
            weights = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"cannot load {folder}: its policy.pth holds something other than weights") from None
    except (*DAMAGE, RuntimeError) as error:
        raise ValueError(f"cannot load {folder} ({error})") from error

    agent = new_agent(replace(settings, buffer_size=1, critics=1), env)
    actor = {name.removeprefix("actor."): value for name, value in weights.items() if name.startswith("actor.")}
    try:
        agent.actor.load_state_dict(actor)
    except RuntimeError as error:
        if settings.observe == "objects":
            message = "the agent reads the objects' positions, and this task has another number of objects"
            raise ValueError(message) from error
        raise ValueError(f"the weights in {folder} do not fit the run's settings") from error
    return agent, position


def _read_position(folder: Path) -> Position:
    stored = json.loads((folder / "position.json").read_text())
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"it has format {stored['format_version']}, and this llmv-rl reads {FORMAT_VERSION}")
    return Position(int(stored["step"]), int(stored["episodes"]))


def _checkpoints(run: Path) -> list[Path]:
    numbered = [path for path in run.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(numbered, key=lambda path: int(path.name.removeprefix("checkpoint-")))
