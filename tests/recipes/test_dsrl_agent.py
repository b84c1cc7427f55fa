import gymnasium as gym
import numpy as np
import pytest
import torch

from llmv_recipes.dsrl import networks
from llmv_recipes.dsrl.agent import DsrlSAC
from llmv_recipes.dsrl.networks import DsrlPolicy, Encoder, augment

pytestmark = pytest.mark.slow

BEST = np.array([0.6, -0.4], np.float32)


class Aim(gym.Env):
    """One step an episode, which pays `base` less the distance from the best noise."""

    observation_space = gym.spaces.Dict({"state": gym.spaces.Box(0, 1, (1,), np.float32)})
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, times_out=False, base=0.0, slope=1.0):
        self.times_out, self.base, self.slope = times_out, base, slope

    def reset(self, *, seed=None, options=None):
        return {"state": np.ones(1, np.float32)}, {}

    def step(self, action):
        reward = self.base - self.slope * float(np.abs(action - BEST).sum())
        return self.reset()[0], reward, not self.times_out, self.times_out, {}


def make_agent(env, **settings):
    policy = {"net_arch": [32, 32], "n_critics": 3, "features_extractor_class": Encoder}
    defaults = {"learning_rate": 5e-3, "actor_learning_rate": 5e-3, "batch_size": 64, "learning_starts": 60}
    return DsrlSAC(DsrlPolicy, env, buffer_size=1000, policy_kwargs=policy, seed=0, **defaults | settings)


def test_it_finds_the_best_noise():
    agent = make_agent(Aim(), updates_per_transition=5, ent_coef="auto_0.02").learn(120)
    np.testing.assert_allclose(agent.predict(Aim().reset()[0], deterministic=True)[0], BEST, atol=0.15)
    assert agent._n_updates == 60 * 5


@pytest.mark.parametrize(("times_out", "value"), [(False, -1), (True, -2)])
def test_time_outs_bootstrap_and_entropy_stays_out_of_the_value(times_out, value):
    agent = make_agent(Aim(times_out, base=-1, slope=0), gamma=0.5, tau=0.2).learn(70)
    assert agent.logger.name_to_value["train/value"] == pytest.approx(value, abs=0.1)


def test_warm_up_noise_is_gaussian_and_not_clipped():
    noise = make_agent(Aim(), learning_starts=500).learn(500).replay_buffer.actions[:500]
    assert noise.std() == pytest.approx(1, abs=0.1) and np.abs(noise).max() > 2


def test_the_actor_has_its_own_learning_rate():
    agent = make_agent(Aim(), actor_learning_rate=1e-4, learning_starts=0).learn(1)
    assert [part.optimizer.param_groups[0]["lr"] for part in (agent.actor, agent.critic)] == [1e-4, 5e-3]


def test_augmentation_shifts_each_image_by_itself(monkeypatch):
    torch.manual_seed(0)
    pixels = torch.zeros(300, 3, 16, 16, dtype=torch.uint8)
    pixels[:, :, 8, 8] = 200
    assert augment({"pixels": pixels})["pixels"].amax((1, 2, 3)).std() > 5
    monkeypatch.setattr(networks, "JITTER", 0.0)
    lit = (augment({"pixels": pixels})["pixels"][:, 0] > 1).nonzero()
    assert lit[:, 0].tolist() == list(range(300))
    assert set(lit[:, 1].tolist()) == set(lit[:, 2].tolist()) == set(range(4, 13))
