"""SB3's SAC with the changes that DSRL makes to it."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.utils import polyak_update, update_learning_rate

from .networks import augment


class DsrlSAC(SAC):
    """Unlike SAC, it averages its critics, leaves entropy out of the backup, augments images, gives the actor its
    own learning rate, and warms up on Gaussian noise, which is the base policy. Use it with `DsrlPolicy`.
    """

    def __init__(
        self, *args: Any, actor_learning_rate: float = 1e-4, updates_per_transition: int = 20, **kwargs: Any
    ) -> None:
        self.actor_learning_rate, self.updates_per_transition = actor_learning_rate, updates_per_transition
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
        entropy, temperature = -log_probability.mean(), self.log_ent_coef.exp()[0]
        value = critic(features.detach(), actions).mean()
        _descend(self.actor.optimizer, -value - temperature.detach() * entropy)
        _descend(self.ent_coef_optimizer, temperature * (entropy.detach() - float(self.target_entropy)))
        return torch.stack([critic_loss, value, entropy, temperature]).detach()


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
