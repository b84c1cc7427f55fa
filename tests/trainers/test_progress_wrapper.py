import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

from llmv_rl import VerifierError
from llmv_rl.trainers.gym_wrapper import ProgressReward
from support.painted import TASK, Painted, brightness_verifier


def bonuses_of_an_episode(env, seed):
    env.reset(seed=seed)
    env.unwrapped.history.clear()
    bonuses, over = [], False
    while not over:
        _, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert info["env_reward"] == env.unwrapped.history[-1]["reward"]
        bonuses.append(reward - info["env_reward"])
        over = terminated or truncated
    return np.array(bonuses), env.unwrapped.history


@pytest.mark.parametrize("every", [1, 3])
def test_potential_shaping_telescopes(every):
    env = ProgressReward(Painted(), brightness_verifier(), TASK, weight=2, gamma=0.9, every=every)
    endings = set()
    for seed in range(25):
        bonuses, history = bonuses_of_an_episode(env, seed)
        endings.add(history[-1]["ending"])
        last_potential = history[-1]["progress"] if history[-1]["ending"] == "time-out" else 0
        discounted = bonuses @ 0.9 ** np.arange(len(bonuses))
        assert discounted == pytest.approx(2 * 0.9 ** len(bonuses) * last_potential, abs=1e-9)
    assert len(endings) == 3


def test_additive_shaping_holds_progress_between_the_frames_it_scores():
    shown = []
    verifier = brightness_verifier(lambda prompts: shown.append(len(prompts[0].frames)))
    bonuses, history = bonuses_of_an_episode(ProgressReward(Painted(), verifier, TASK, shaping="additive", every=4), 0)
    assert (len(history), history[-1]["ending"]) == (11, "success")
    fourth, eighth = (history[step]["progress"] for step in (3, 7))
    np.testing.assert_allclose(bonuses, [0] * 3 + [fourth] * 4 + [eighth] * 3 + [1 / (1 - 0.99)], atol=1e-9)
    assert shown == [1, 2, 3]


def test_ppo_learns_from_shaped_rewards_and_reports_plain_ones():
    painted = Painted()
    env = ProgressReward(Monitor(painted), brightness_verifier(), TASK, shaping="additive")
    agent = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(32)
    first = agent.ep_info_buffer[0]
    assert first["r"] == sum(step["reward"] for step in painted.history[: first["l"]])
    running = [index for index, step in enumerate(painted.history) if not step["ending"]]
    shaped = [painted.history[index]["reward"] + painted.history[index]["progress"] for index in running]
    np.testing.assert_allclose(agent.rollout_buffer.rewards[running, 0], shaped, atol=1e-5)


def test_a_failed_score_is_no_reward():
    def down(prompts):
        raise VerifierError("down")

    with pytest.raises(VerifierError):
        bonuses_of_an_episode(ProgressReward(Painted(), brightness_verifier(down), TASK), 0)
