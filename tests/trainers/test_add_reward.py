"""What agents are paid, in environments and wrappers that are not ours."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.callbacks import ConvertCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from llmv_envs import corridor
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_rl import RewardModel, Verifier
from llmv_rl.analysis import read_tasks
from llmv_rl.errors import VerifierWarning
from llmv_rl.trainers.gym_wrapper import ProgressReward
from llmv_rl.trainers.sb3 import (
    ProgressCallback,
    RecordFrames,
    VecProgressReward,
    VerifierCallback,
    VerifierDictReplayBuffer,
    VerifierReplayBuffer,
    add_reward,
)
from support.painted import TASK, Painted, Scripted, brightness_rewards, brightness_verifier, script, success

ZERO = np.zeros((1, 1))


def sac(env, kind=SAC, **settings):
    settings = {"learning_starts": 10**9, "buffer_size": 3000, "train_freq": 1, "seed": 0, **settings}
    return kind("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **settings)


def ppo(env, n_steps, **settings):
    settings = {"batch_size": n_steps, "n_epochs": 1, "seed": 0, **settings}
    agent = PPO("MlpPolicy", env, n_steps=n_steps, learning_rate=0, policy_kwargs={"net_arch": []}, **settings)
    # A critic that has learnt to expect nothing, so that a time-out adds nothing to its reward.
    torch.nn.init.zeros_(agent.policy.value_net.weight)
    agent._n_updates = 1
    return agent


def learn(agent, steps, asked=None, task=TASK, **settings):
    verifier = brightness_verifier(asked.extend) if asked is not None else brightness_verifier()
    return agent.learn(steps, add_reward(agent, verifier, task, **settings), log_interval=None)


def paid(agent):
    buffer = agent.rollout_buffer if isinstance(agent, PPO) else agent.replay_buffer
    return buffer.rewards[: buffer.size(), 0]


def discounted(rewards, gamma=0.99):
    return rewards @ gamma ** np.arange(len(rewards))


def paid_for(episode, kind="sac", **settings):
    length = len(episode["steps"])
    agent = sac(Scripted(episode)) if kind == "sac" else ppo(Scripted(episode), length)
    return paid(learn(agent, length, **settings))


@pytest.mark.parametrize("kind", ["sac", "ppo", "documented classes"])
def test_a_sooner_success_is_paid_more(kind):
    returns = []
    for length in (10, 50, 200):
        episode = success(np.linspace(0, 1, length))
        if kind == "documented classes":
            agent = sac(RecordFrames(Scripted(episode)), replay_buffer_class=VerifierReplayBuffer)
            agent.learn(length, VerifierCallback(RewardModel(brightness_verifier(), "process"), TASK))
            returns.append(discounted(paid(agent)))
        else:
            returns.append(discounted(paid_for(episode, kind)))
    assert returns == pytest.approx([100 + 0.99**9, 100 + 0.99**49, 100 + 0.99**199], rel=1e-5)


def test_a_success_that_does_not_end_the_episode_beats_stalling_under_an_inverted_judge():
    reached = np.arange(600) >= 10
    arrival = script(np.clip(1 - np.arange(600) / 10, 0, 1), reached, [{"is_success": flag} for flag in reached])
    stalling, arriving = (discounted(paid_for(each, weight=2, guard=False)) for each in (script([1] * 600), arrival))
    assert stalling == pytest.approx(200, abs=1) and arriving > 270


@pytest.mark.parametrize("kind", ["sac", "ppo"])
@pytest.mark.parametrize(
    "infos",
    [
        [{"is_success": {"task": False}}] * 9,
        [{"is_success": {"grasp": True}}] * 9,
        [{"goal_met": False}] * 9,
        [{}] * 9,
        [{"success": np.nan}] * 9,
        [{"success": -1}] * 9,
    ],
)
def test_an_ending_is_paid_like_any_step_unless_it_is_known_to_be_a_success(infos, kind):
    assert paid_for(script([0.4] * 9, -1, infos, terminates=True), kind) == pytest.approx([-0.6] * 9)


@pytest.mark.parametrize("last", [{}, {"success": False}])
def test_a_crash_after_touching_the_goal_is_no_success(last):
    episode = script([0.4, 1, 0.4], 0, [{}, {"success": True}, last], terminates=True)
    assert paid_for(episode) == pytest.approx([0.4, 1, 0.4])


@pytest.mark.parametrize(
    "info, named",
    [
        ({"success": 1.0}, None),
        ({"is_success": {"task": True}}, None),
        ({"is_success": torch.tensor([True])}, None),
        ({"won": True, "is_success": False}, "won"),
        ({"distance": 0.01}, lambda info: info.get("distance", 1) < 0.05),
    ],
)
def test_success_is_read_from_the_usual_keys_or_as_the_user_says(info, named):
    episode = script([0, 1], 0, [{}, info], terminates=True)
    assert paid_for(episode, success=named) == pytest.approx([1, 100])


def test_with_no_verdict_the_judge_stays_on_and_that_is_said_once(caplog):
    agent = sac(Scripted(script([0.4] * 2, 0, [{}] * 2)), learning_starts=0, batch_size=2, train_freq=10)
    for _ in range(2):
        learn(agent, 150)
    assert paid(agent) == pytest.approx([0.4] * 300)
    assert ["only signal" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("kind", [sac, ppo])
def test_a_success_beats_hovering_under_a_stock_vec_normalize(kind):
    env = VecNormalize(DummyVecEnv([lambda: Scripted(script([0.9] * 500), success(np.linspace(0, 1, 10)))]))
    if kind is ppo:
        rewards = paid(learn(ppo(env, 510), 510))
    else:
        buffer = learn(sac(env), 510).replay_buffer
        rewards = buffer._get_samples(np.arange(510), env).rewards[:, 0].numpy()
    assert discounted(rewards[500:]) > discounted(rewards[:500]) > 1


def test_a_demonstration_is_paid_as_the_same_episode_is_online():
    episodes = success([0.2, 0.6, 1]), script([0.2, 0.4, 0.2], terminates=True)
    agent = sac(Scripted(*episodes))
    callback = add_reward(agent, brightness_verifier(), TASK)
    demonstrator = Scripted(*episodes)
    for _ in episodes:
        demonstrator.reset()
        for _ in range(3):
            _, reward, done, _, info = demonstrator.step(None)
            infos = [info | {"frame": demonstrator.render()}]
            agent.replay_buffer.add(ZERO, ZERO, ZERO, np.array([reward]), np.array([done]), infos)
    agent.learn(6, callback)
    assert paid(agent) == pytest.approx([1, 1, 101, 0.2, 0.4, 0.2] * 2)


def test_earlier_transitions_are_kept_unless_they_may_hide_a_success():
    agent = sac(Scripted(script([0.4] * 3, -1, terminates=True))).learn(3)
    assert paid(learn(agent, 3)) == pytest.approx([-1] * 3 + [-0.6] * 3)
    with pytest.raises(ValueError, match="after add_reward"):
        learn(sac(Scripted(success([0, 1]))).learn(2), 2)


def test_the_agents_discount_is_used():
    agent = sac(RecordFrames(Scripted(success([0, 1]))), replay_buffer_class=VerifierReplayBuffer, gamma=0.5)
    agent.learn(2, VerifierCallback(brightness_rewards(shaping="absorbing", gamma=0.99), TASK))
    assert paid(agent) == pytest.approx([1, 3])


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("settings", [{}, {"replay_buffer_class": VerifierReplayBuffer}])
def test_n_step_returns_hold_the_bonus(settings):
    agent = learn(sac(Scripted(script([0.2, 0.4, 0.8, 1])), n_steps=3, gamma=0.5, **settings), 4)
    batch = agent.replay_buffer.sample(100)
    assert sorted(set(batch.rewards[:, 0].tolist())) == pytest.approx([0.6, 1, 1.05, 1.3])
    assert batch.discounts.min() == 0.125


class Lives(gym.Wrapper):
    """An Atari game that costs a life every third step."""

    def __init__(self):
        super().__init__(Scripted(script(np.arange(1, 13) / 15, terminates=True)))
        self.action_space = gym.spaces.Discrete(2)
        self.unwrapped.ale = self

    def lives(self):
        return 4 - self.unwrapped.steps // 3


@pytest.mark.parametrize("inner", [RecordFrames, lambda env: env])
def test_a_wrapper_may_end_episodes_that_go_on_inside(inner):
    agent = learn(sac(EpisodicLifeEnv(inner(Lives())), DQN), 18)
    # After each lost life, the wrapper takes a step of its own.
    assert paid(agent) == pytest.approx(np.array([1, 2, 3, 5, 6, 8, 9, 11, 12] * 2) / 15)


class Batched(DummyVecEnv):
    """A simulator that has no environments to wrap or to ask."""

    def get_images(self):
        return [env.render() for env in self.envs]

    def env_method(self, *args, **kwargs):
        raise NotImplementedError

    env_is_wrapped = env_method


@pytest.mark.parametrize("kind", [Batched, lambda makers: SubprocVecEnv(makers, start_method="fork")])
def test_frames_may_come_from_get_images_alone(kind):
    env = kind([lambda: Scripted(script([0.2, 0.4, 0.6, 0.8])), lambda: Scripted(script([1, 0.8]))])
    rewards = learn(sac(env), 16).replay_buffer.rewards[:8]
    env.close()
    # The last frame is gone with the reset, and the next episode's first must not stand for it.
    assert pytest.approx(np.array([[0.2, 0.4, 0.6, 0.6] * 2, [1] * 8])) == rewards.T


def test_a_long_episode_has_about_ten_frames_drawn():
    episode = script(np.linspace(0, 1, 500))
    env = Scripted(episode)
    env.spec = gym.envs.registration.EnvSpec("Long-v0", max_episode_steps=500)
    assert paid(learn(sac(env), 500)) == pytest.approx(np.linspace(0, 1, 500), abs=0.003)
    assert env.drawn == 1 + 10  # One is checked before training.

    unknown_length = Scripted(episode)
    agent = sac(unknown_length)
    assert paid(learn(agent, 500)) == pytest.approx(np.linspace(0, 1, 500), abs=0.003)
    first = unknown_length.drawn
    learn(agent, 500)
    assert first < 70 and unknown_length.drawn - first == 1 + 10


def test_ppo_scores_about_ten_frames_an_episode_in_one_batch_a_rollout():
    batches, progress = [], np.linspace(0, 1, 100)
    agent = ppo(DummyVecEnv([lambda: Scripted(script(progress))] * 2), 150, gamma=0.5, gae_lambda=1)
    agent.learn(600, add_reward(agent, brightness_verifier(batches.append), TASK))
    assert [len(batch) for batch in batches] == [30, 30]
    rewards = np.concatenate([progress[50:], progress])
    # Training has flattened the buffer's returns, an environment at a time.
    assert agent.rollout_buffer.rewards[:, 1] == pytest.approx(rewards, abs=0.003)
    assert agent.rollout_buffer.returns[0, 0] == pytest.approx(discounted(rewards[:50], 0.5), abs=0.01)


@pytest.mark.parametrize("kind", ["sac", "ppo", "wrapper", "vector wrapper"])
def test_the_task_may_vary_by_episode(kind):
    asked = []
    env = Scripted(*(script([0.4] * 2, 0, [{"instruction": f"Fetch cup {cup}."}] * 2) for cup in (4, 8)))
    verifier = brightness_verifier(asked.extend)

    def task(info):
        return info["instruction"]

    if kind == "wrapper":
        ppo(ProgressReward(env, verifier, task), 4).learn(4)
    elif kind == "vector wrapper":
        ppo(VecProgressReward(DummyVecEnv([lambda: env]), verifier, task), 4).learn(4)
    else:
        learn(sac(env) if kind == "sac" else ppo(env, 4), 4, asked, task)
    assert [prompt.text.split("Fetch cup ")[1][0] for prompt in asked] == ["4", "4", "8", "8"]


def test_an_episode_may_outlast_its_callback_and_a_stop_loses_no_step():
    agent = sac(Scripted(script([0.4] * 4)))
    for _ in range(4):
        agent.learn(3, add_reward(agent, brightness_verifier(), TASK), reset_num_timesteps=False)
    agent.learn(99, [StopTrainingOnMaxEpisodes(2), add_reward(agent, brightness_verifier(), TASK)])
    assert paid(agent) == pytest.approx([0.4] * 20)


@pytest.mark.parametrize("kind", [SAC, TD3, DQN, PPO, A2C])
def test_every_algorithm_trains_and_logs_the_environments_own_return(kind):
    env = Painted(discrete=kind is DQN)
    small = {"n_steps": 16} if kind in (PPO, A2C) else {"learning_starts": 20, "batch_size": 4, "buffer_size": 99}
    small |= {"batch_size": 16, "n_epochs": 1} if kind is PPO else {}
    agent = learn(kind("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=0, **small), 32)
    logged = list(agent.ep_info_buffer)
    finished = env.history[: sum(episode["l"] for episode in logged)]
    assert sum(episode["r"] for episode in logged) == sum(step["reward"] for step in finished)
    assert agent.logger.name_to_value["verifier/episodes"] == len(logged) > 1


def test_saved_episodes_are_read_by_the_audit(tmp_path):
    learn(sac(Scripted(script([0.2, 0.4, 0]), success([0.2, 0.6, 1]))), 6, save_episodes=tmp_path)
    [task] = read_tasks(tmp_path / "rollouts.jsonl")
    assert [candidate.label for candidate in task.candidates] == [False, True]
    attempts = task.attempts(frames=10, use_reference=False)
    assert [[step[0].pixels.max() for step in each.steps] for each in attempts] == [[51, 102, 0], [51, 153, 255]]


def test_trust_reaches_old_episodes_at_once_and_is_saved_with_the_agent(tmp_path):
    episodes = script([1, 0.8, 0.6]), success([0.8, 0.4, 0])
    agent = learn(sac(Scripted(*episodes)), 3)
    assert agent.logger.name_to_value["verifier/trust"] == 1 and paid(agent) == pytest.approx([1, 0.8, 0.6])
    learn(agent, 3)
    assert agent.logger.name_to_value["verifier/trust"] == 0 and paid(agent).tolist() == [0] * 5 + [1]

    agent.save(tmp_path / "agent")
    asked = []
    loaded = learn(SAC.load(tmp_path / "agent", Scripted(episodes[0])), 30, asked)
    assert loaded.logger.name_to_value["verifier/trust"] == 0 and not paid(loaded).any() and not asked


def test_what_a_misleading_judge_taught_is_undone():
    episodes = [script([0.8, 0.8])] * 8 + [success([0.8, 0]), script([0.8, 0.8])]
    agent = sac(Scripted(*episodes), learning_starts=0, batch_size=2)
    untrained = torch.nn.utils.parameters_to_vector(agent.policy.parameters()).clone()
    callback = add_reward(agent, brightness_verifier(), TASK)
    agent.learn(20, callback)
    assert not torch.equal(torch.nn.utils.parameters_to_vector(agent.policy.parameters()), untrained)
    agent.gradient_steps = 0
    agent.learn(1, callback, reset_num_timesteps=False)
    assert torch.equal(torch.nn.utils.parameters_to_vector(agent.policy.parameters()), untrained)
    assert agent.log_ent_coef == 0


@pytest.mark.parametrize("kind", [TD3, DQN, PPO])
def test_the_guided_weights_come_back_if_the_agent_is_stuck_without_them_too(kind, tmp_path):
    env = Scripted(*[script([0.2])] * 5, script([0.6]))
    if kind is PPO:
        agent = PPO("MlpPolicy", env, n_steps=5, batch_size=5, n_epochs=1, policy_kwargs={"net_arch": []})
    else:
        env.action_space = gym.spaces.Discrete(2) if kind is DQN else env.action_space
        agent = sac(env, kind, learning_starts=0, batch_size=2, train_freq=5)
    trained_from, trained_to = [], []

    def weights():
        return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).tolist()

    untrained = weights()
    for turn in range(11):
        if turn == 7:
            agent.save(tmp_path / "agent")
            agent = kind.load(tmp_path / "agent", env)
        watch = ConvertCallback(lambda *_: trained_from.append(weights()) or True)
        agent.learn(5, [add_reward(agent, brightness_verifier(), TASK), watch], reset_num_timesteps=False)
        trained_to.append(weights())
    trained_from = trained_from[::5]
    assert trained_from[5] == untrained != trained_to[4] == trained_from[9]


@pytest.mark.parametrize("kind", [PPO, A2C])
@pytest.mark.parametrize("ortho_init", [True, False])
@pytest.mark.parametrize("past", ["untrained", "trained", "given trained weights"])
def test_only_an_untrained_on_policy_critic_starts_at_the_largest_bonus(kind, ortho_init, past):
    def new_agent():
        settings = {"policy_kwargs": {"ortho_init": ortho_init}} | ({"batch_size": 4} if kind is PPO else {})
        env = Scripted(script([0.5] * 4))
        agent = kind("MlpPolicy", env, n_steps=4, learning_rate=0, gamma=0.9, seed=0, **settings)
        torch.nn.init.zeros_(agent.policy.value_net.weight)
        return agent

    agent = new_agent()
    if past == "trained":
        agent.learn(4)
    if past == "given trained weights":
        agent.set_parameters(new_agent().learn(4).get_parameters())
    expected = 2 / (1 - 0.9) if past == "untrained" else agent.policy.value_net.bias.item()
    for _ in range(2):
        learn(agent, 4, weight=2)
        assert agent.rollout_buffer.values == pytest.approx(np.full((4, 1), expected))


@pytest.mark.slow
def test_ppo_takes_a_risky_last_move_that_a_perfect_judge_would_pay_it_to_avoid():
    settings = {"gamma": 0.95, "n_steps": 500, "batch_size": 250, "n_epochs": 5, "learning_rate": 3e-3}
    env = corridor.Corridor(last_move_works=0.7)
    agent = PPO("MlpPolicy", env, seed=100, device="cpu", **settings)
    agent.learn(12_000, add_reward(agent, Verifier(SimulatedBackend(noise=0)), corridor.TASK))
    assert corridor.success_rate(lambda seen: agent.predict(seen, deterministic=True)[0], env) == 0.7


def test_what_cannot_work_is_refused_with_advice():
    verifier = brightness_verifier()
    her = SAC("MultiInputPolicy", BitFlippingEnv(continuous=True), replay_buffer_class=HerReplayBuffer, buffer_size=9)
    vector = gym.make_vec("Pendulum-v1", 2, render_mode="rgb_array")
    unreadable = Scripted(script([0], 0, [{"won": "no"}]))
    refusals = [
        ("HER", lambda: add_reward(her, verifier, TASK)),
        ("render_mode='rgb_array'", lambda: add_reward(sac(gym.make("Pendulum-v1")), verifier, TASK)),
        ("gamma < 1", lambda: add_reward(sac(Painted(), gamma=1), verifier, TASK)),
        ("task must say", lambda: add_reward(sac(Painted()), verifier, " ")),
        ("success must be a key", lambda: add_reward(sac(Painted()), verifier, TASK, success=True)),
        ("success must be true or false", lambda: learn(sac(unreadable), 1, success="won")),
        ("max_pending", lambda: add_reward(ppo(Painted(), 4), verifier, TASK, max_pending=2)),
        ("make_vec_env", lambda: RecordFrames(vector)),
        ("make_vec_env", lambda: ProgressReward(vector, verifier, TASK)),
        ("make_vec_env", lambda: VecProgressReward(vector, verifier, TASK)),
        ("=VerifierReplayBuffer", lambda: sac(Painted(), replay_buffer_class=VerifierDictReplayBuffer)),
    ]
    for message, call in refusals:
        with pytest.raises(ValueError, match=message):
            call()


def test_learning_with_neither_frames_nor_a_callback_is_not_silent():
    with pytest.warns(VerifierWarning, match="callback=VerifierCallback"):
        sac(Painted(), replay_buffer_class=VerifierReplayBuffer, learning_starts=2, batch_size=2).learn(4)


def online(env, vectorised, **settings):
    if vectorised:
        return VecProgressReward(DummyVecEnv([lambda: env]), brightness_verifier(), TASK, **settings)
    return ProgressReward(env, brightness_verifier(), TASK, **settings)


@pytest.mark.parametrize("vectorised", [False, True])
def test_the_online_additive_form_pays_a_quick_success_more_than_hovering(vectorised):
    env = online(
        Scripted(script([0.9] * 1000), success(np.linspace(0, 1, 5))), vectorised, shaping="additive", every=50
    )
    rewards = paid(ppo(env, 1005).learn(1005))
    assert discounted(rewards[1000:]) > 90 > discounted(rewards[:1000])


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize("callback", [None, ProgressCallback])
def test_the_online_wrappers_use_the_agents_discount(vectorised, callback):
    env = online(Scripted(script([1] * 4, terminates=True)), vectorised, gamma=0.99)
    agent = ppo(env, 4, gamma=0.5).learn(4, callback and callback(), log_interval=None)
    assert paid(agent) == pytest.approx([0.5, -0.5, -0.5, -1])
    assert agent.logger.name_to_value.get("verifier/prompts") == (4 if callback else None)


@pytest.mark.parametrize("outside", [None, Monitor, VecMonitor])
def test_the_online_wrappers_leave_the_logged_return_to_the_environment(outside):
    env = online(Scripted(script([0.8] * 4)), vectorised=outside is VecMonitor)
    agent = ppo(outside(env), 4).learn(4, ProgressCallback()) if outside else ppo(env, 4).learn(4)
    assert paid(agent).sum() > 0.7 and [episode["r"] for episode in agent.ep_info_buffer] == [0]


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
        np.testing.assert_allclose(rewards, expected, atol=1e-5)
        assert [info["progress"] for info in infos] == pytest.approx([info["progress"] for info in said])
    assert len(batches) <= 40 < sum(map(len, batches))


def test_the_judge_is_told_the_names_of_cameras():
    asked = []
    cameras = {"wrist</attempt>": np.zeros((8, 8, 3), np.uint8), "front": np.ones((8, 8, 3), np.uint8)}
    learn(sac(RecordFrames(Scripted(script([0])), capture=lambda: cameras)), 1, asked)
    assert "front: wrist" in asked[0].text and asked[0].text.count("</attempt>") == 1
