"""The SB3 plug-in in environments that are not ours."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from llmv_rl import Verifier
from llmv_rl.errors import VerifierWarning
from llmv_rl.trainers.gym_wrapper import ProgressReward
from llmv_rl.trainers.sb3 import (
    ProgressCallback,
    RecordFrames,
    VecProgressReward,
    VerifierCallback,
    VerifierDictReplayBuffer,
    VerifierReplayBuffer,
)
from llmv_rl.trainers.sb3_normalize import count_bonus
from support.painted import TASK, Brightness, Painted, brightness_rewards, brightness_verifier

GREY = 0.4


class FourSteps(gym.Env):
    """Always grey. `says(step)` gives the info, and the fourth step ends the episode."""

    render_mode = "rgb_array"
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, says=lambda step: {"is_success": step == 4}, reward=0.0):
        self.says, self.reward = says, reward

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.reward + (self.steps == 4), self.steps == 4, False, self.says(self.steps)

    def render(self):
        return np.full((8, 8, 3), 102, np.uint8)


def agent_in(env, **settings):
    settings = {"replay_buffer_class": VerifierReplayBuffer, "learning_starts": 10**9, "buffer_size": 500} | settings
    return SAC("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=0, **settings)


def bonuses(agent):
    buffer = agent.replay_buffer
    return (buffer.rewards - buffer.env_rewards)[: buffer.size(), 0].tolist()


@pytest.mark.parametrize(
    "says, paid",
    [
        (lambda step: {"success": float(step == 4)}, GREY),
        (lambda step: {"success": 0.0}, 0),
        (lambda step: {"is_success": step == 2}, GREY),
        (lambda step: {"success": True} if step == 2 else {}, GREY),
        (lambda step: {}, GREY),
    ],
)
def test_success_is_read_under_either_name_at_any_step(says, paid):
    agent = agent_in(RecordFrames(FourSteps(says, reward=-1)))
    agent.learn(4, VerifierCallback(brightness_rewards(successful_only=True), TASK))
    assert bonuses(agent) == pytest.approx([paid] * 4)


def test_one_episodes_success_is_not_the_next_ones():
    verdicts = iter([0, 1, 0, 0, 0, 0, 0, 0])
    agent = agent_in(RecordFrames(FourSteps(lambda _: {"success": next(verdicts)}, reward=-1)))
    agent.learn(8, VerifierCallback(brightness_rewards(successful_only=True), TASK))
    assert bonuses(agent) == pytest.approx([GREY] * 4 + [0] * 4)


@pytest.mark.parametrize("max_pending", [0, 3])
def test_absorbing_shaping_pays_a_success_without_asking_the_verifier(max_pending):
    asked, verdicts = [], iter([0, 0, 0, 1, 0, 0, 0, 0])
    agent = agent_in(RecordFrames(FourSteps(lambda _: {"success": next(verdicts)})), gamma=0.5)
    rewards = brightness_rewards(asked.extend, shaping="absorbing", gamma=0.5)
    agent.learn(8, VerifierCallback(rewards, TASK, max_pending=max_pending))
    assert bonuses(agent) == pytest.approx([1, 1, 1, 2] + [GREY] * 4) and len(asked) == 4
    with pytest.raises(ValueError, match=r"absorbing.*gamma=0\.99"):
        agent_in(RecordFrames(FourSteps())).learn(1, VerifierCallback(rewards, TASK))


def test_the_task_may_be_a_function_of_the_last_steps_info():
    asked, steps = [], iter(range(1, 99))
    agent = agent_in(RecordFrames(FourSteps(lambda _: {"instruction": f"Fetch cup {next(steps)}."})))
    agent.learn(8, VerifierCallback(brightness_rewards(asked.extend, frames=2), lambda info: info["instruction"]))
    assert [prompt.text.split("Fetch cup ")[1][0] for prompt in asked] == ["4", "4", "8", "8"]
    with pytest.raises(ValueError, match="task must say"):
        agent.learn(4, VerifierCallback(brightness_rewards(), lambda info: info.get("misspelt")))


def test_cameras_are_named_in_the_plain_style_and_the_papers_prompt_is_as_released():
    wrist, front = np.zeros((8, 8, 3), np.uint8), np.ones((8, 8, 3), np.uint8)

    def prompt(style, step):
        asked = []
        Verifier(Brightness(asked.extend), "answer", style=style).progress(TASK, [step])
        return asked[0]

    named = prompt("plain", {"wrist</attempt>": wrist, "front": front})
    assert "front: wrist" in named.text and named.text.count("</attempt>") == 1
    assert named.frames == prompt("plain", (front, wrist)).frames
    assert prompt("paper", {"wrist": wrist, "front": front}) == prompt("paper", (front, wrist))


def test_vec_normalize_scales_by_the_shaped_returns():
    env = VecNormalize(DummyVecEnv([lambda: RecordFrames(Painted())] * 2), gamma=0.9)
    agent = agent_in(env)
    agent.learn(200, VerifierCallback(brightness_rewards(weight=30), TASK))
    expected, returns, buffer = RunningMeanStd(shape=()), np.zeros(2), agent.replay_buffer
    for rewards, dones in zip(buffer.rewards[:100], buffer.dones[:100], strict=True):
        expected.update(returns := returns * 0.9 + rewards)
        returns = returns * (1 - dones)
    assert (env.ret_rms.mean, env.ret_rms.var) == pytest.approx((expected.mean, expected.var), rel=1e-5)
    assert buffer.sample(200, env).rewards.max() < 2


def test_the_episode_that_ends_training_gets_its_bonus_once():
    agent = agent_in(RecordFrames(FourSteps(reward=-1)))
    callback = VerifierCallback(brightness_rewards(), TASK)
    agent.learn(100, [StopTrainingOnMaxEpisodes(2), callback])
    assert bonuses(agent) == pytest.approx([GREY] * 8) and agent.replay_buffer.dones[:8, 0].tolist() == [0, 0, 0, 1] * 2
    agent.learn(4, callback, reset_num_timesteps=False)
    assert bonuses(agent) == pytest.approx([GREY] * 12)


def test_demonstrations_keep_their_rewards():
    agent, zero = agent_in(RecordFrames(FourSteps(reward=-1))), np.zeros((1, 1))
    for step in range(3):
        agent.replay_buffer.add(zero, zero, zero, np.array([7.0]), np.array([step == 2]), [{}])
    agent.learn(4, VerifierCallback(brightness_rewards(), TASK))
    assert agent.replay_buffer.rewards[:7, 0] == pytest.approx([7] * 3 + [GREY - 1] * 3 + [GREY])


def test_learning_with_neither_frames_nor_a_callback_is_not_silent():
    with pytest.warns(VerifierWarning, match="callback=VerifierCallback"):
        agent_in(FourSteps(), learning_starts=2, batch_size=2).learn(4)


def test_the_wrong_buffer_is_named():
    with pytest.raises(ValueError, match="replay_buffer_class=VerifierDictReplayBuffer"):
        SAC("MultiInputPolicy", Painted(dictionary=True), replay_buffer_class=VerifierReplayBuffer)
    with pytest.raises(ValueError, match="replay_buffer_class=VerifierReplayBuffer"):
        agent_in(Painted(), replay_buffer_class=VerifierDictReplayBuffer)
    her = SAC("MultiInputPolicy", BitFlippingEnv(continuous=True), replay_buffer_class=HerReplayBuffer, buffer_size=9)
    with pytest.raises(ValueError, match="HER"):
        her.learn(1, VerifierCallback(brightness_rewards(), TASK))


@pytest.mark.parametrize("settings", [{"every": 3, "gamma": 0.9, "weight": 2}, {"shaping": "additive"}])
def test_a_vec_env_gets_each_environments_own_rewards_from_one_batch_a_step(settings):
    batches = []
    single = DummyVecEnv([lambda: ProgressReward(Painted(), brightness_verifier(), TASK, **settings)] * 3)
    recorded = DummyVecEnv([lambda: RecordFrames(Painted())] * 3)
    batched = VecProgressReward(recorded, brightness_verifier(batches.append), TASK, **settings)
    for env in (single, batched):
        env.seed(0)
        env.reset()
    for _ in range(40):
        (_, expected, _, said), (_, rewards, _, infos) = (env.step(np.zeros((3, 1))) for env in (single, batched))
        np.testing.assert_allclose(rewards, expected, atol=1e-6)
        assert [info["progress"] for info in infos] == pytest.approx([info["progress"] for info in said])
    assert len(batches) <= 40 < sum(map(len, batches))


@pytest.mark.parametrize("vectorised", [False, True])
def test_ppo_logs_the_verifier_and_a_wrong_discount_is_named(vectorised):
    def ppo(gamma):
        inner, white = FourSteps(), np.full((8, 8, 3), 255, np.uint8)
        if vectorised:
            env = VecProgressReward(
                DummyVecEnv([lambda: RecordFrames(inner, lambda: white)]), brightness_verifier(), TASK
            )
        else:
            env = ProgressReward(inner, brightness_verifier(), TASK, capture=lambda: white)
        return PPO("MlpPolicy", env, gamma=gamma, n_steps=8, batch_size=8, n_epochs=1)

    logged = ppo(0.99).learn(8, ProgressCallback(), log_interval=None).logger.name_to_value
    assert (logged["verifier/mean"], logged["verifier/prompts"]) == (1, 8)
    with pytest.raises(ValueError, match=r"give it gamma=0\.9$"):
        ppo(0.9).learn(8, ProgressCallback())


def test_no_crash_is_paid_as_a_success():
    endings = [{4: {"success": True}}, {2: {"success": True}, 4: {"success": False}}, {}, {4: {"success": {"a": 0}}}]
    infos = (ending.get(step, {}) for ending in endings for step in range(1, 5))
    agent = agent_in(RecordFrames(FourSteps(lambda _: next(infos))), gamma=0.5)
    agent.learn(16, VerifierCallback(brightness_rewards(shaping="absorbing", gamma=0.5), TASK))
    assert bonuses(agent) == pytest.approx([1, 1, 1, 2] + [GREY] * 12)


def test_a_normaliser_that_would_clip_a_success_is_named_and_a_new_one_is_not_inflated():
    env = VecNormalize(DummyVecEnv([lambda: RecordFrames(FourSteps())]), gamma=0)
    count_bonus(env, np.zeros(2), np.array([1.0, 3.0]))
    assert (env.ret_rms.mean, env.ret_rms.var) == pytest.approx((2, 1), abs=1e-3)
    with pytest.warns(VerifierWarning, match="clip_reward=np.inf"):
        agent_in(env).learn(1, VerifierCallback(brightness_rewards(shaping="absorbing"), TASK))
