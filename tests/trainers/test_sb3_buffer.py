import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

from llmv_rl.trainers.sb3 import VerifierCallback
from llmv_rl.trainers.sb3_buffer import CompactDictReplayBuffer, CompactReplayBuffer, VerifierDictReplayBuffer
from support.painted import TASK, Painted, brightness_rewards

STORED = Path(__file__).with_name("stored")
PICTURE, NOISE = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Box(-1, 1, (32,))


def fill(buffer, count):
    for _ in range(count):
        seen = buffer.observation_space.sample(), buffer.observation_space.sample()
        buffer.add(*seen, NOISE.sample(), np.ones(1), np.zeros(1), [{}])
    return buffer


@pytest.mark.parametrize("kind", [CompactDictReplayBuffer, VerifierDictReplayBuffer])
@pytest.mark.slow
def test_an_empty_buffer_of_the_gpu_presets_size_is_saved_in_kilobytes(kind):
    assert len(pickle.dumps(kind(100_000, spaces.Dict(pixels=PICTURE), NOISE, "cpu"))) < 200_000


@pytest.mark.parametrize("count", [0, 3, 7, 8, 11])
@pytest.mark.parametrize("layout", ["dictionary", "array", "shared"])
def test_a_saved_buffer_comes_back_whole_and_goes_on(layout, count):
    if layout == "dictionary":
        buffer = CompactDictReplayBuffer(8, spaces.Dict(pixels=PICTURE), NOISE, "cpu")
    else:
        shared = {"optimize_memory_usage": layout == "shared", "handle_timeout_termination": False}
        buffer = CompactReplayBuffer(8, PICTURE, NOISE, "cpu", **shared)
    loaded = pickle.loads(pickle.dumps(fill(buffer, count)))
    np.testing.assert_equal(vars(loaded), vars(buffer))
    assert fill(loaded, 8).full


@pytest.mark.parametrize("layout", ["array", "dictionary"])
@pytest.mark.parametrize("release", ["49526e0", "3c97f8e"])
def test_a_released_buffer_opens_whole_and_its_waiting_episode_is_scored(release, layout):
    """Each was saved, with additive shaping, when the scoring of its fourth episode failed."""
    env = Painted(dictionary=layout == "dictionary")
    agent = SAC("MultiInputPolicy" if env.dictionary else "MlpPolicy", env, learning_starts=1000, seed=0)
    agent.load_replay_buffer(STORED / f"{release}-{layout}.pkl")
    stored = agent.replay_buffer.size()
    before = agent.replay_buffer.rewards[:stored].copy()
    [waiting] = agent.replay_buffer.pending
    scored = stored - len(waiting.recording)
    assert (before[:scored] > agent.replay_buffer.env_rewards[:scored]).all()

    # The same seed plays the same episodes, so an unbroken run of today is what it must come to.
    agent.learn(stored, VerifierCallback(brightness_rewards(frames=3), TASK))
    rewards = agent.replay_buffer.rewards
    np.testing.assert_array_equal(rewards[:scored], before[:scored])
    assert (rewards[scored:stored] > before[scored:]).all()
    again = np.arange(stored, 2 * stored)
    np.testing.assert_allclose(rewards[again[again < 50]], rewards[: min(stored, 50 - stored)], atol=1e-6)


def test_a_buffer_from_a_later_version_is_refused(monkeypatch):
    saved = pickle.dumps(CompactReplayBuffer(8, PICTURE, NOISE, "cpu"))
    monkeypatch.setattr("llmv_rl.trainers.sb3_buffer.FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="upgrade llmv-rl"):
        pickle.loads(saved)
