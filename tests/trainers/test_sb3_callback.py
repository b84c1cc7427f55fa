import itertools
import threading
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from llmv_rl import RewardModel, Verifier, VerifierError
from llmv_rl.trainers.sb3 import RecordFrames, VerifierCallback, VerifierDictReplayBuffer, VerifierReplayBuffer
from support.painted import TASK, Brightness, Painted, brightness_rewards

NEVER = 10**9


def make_agent(envs, algorithm=SAC, **settings):
    dictionary = envs[0].dictionary
    settings = {"learning_starts": NEVER, "buffer_size": 1000, "seed": 0, "train_freq": 1, **settings}
    return algorithm(
        "MultiInputPolicy" if dictionary else "MlpPolicy",
        DummyVecEnv([lambda env=env: RecordFrames(env) for env in envs]),
        replay_buffer_class=VerifierDictReplayBuffer if dictionary else VerifierReplayBuffer,
        policy_kwargs={"net_arch": [8]},
        **settings,
    )


def reference_rewards(history, rewards):
    """Every step's shaped reward, worked out from what the environment remembers, with no ring and no queue."""
    shaped = [step["reward"] for step in history]
    for end, last in enumerate(history):
        if last["ending"] is None or (rewards.successful_only and last["ending"] != "success"):
            continue
        length = last["number"]
        start = end + 1 - length
        sampled = sorted(round(x) for x in np.linspace(length - 1, 0, min(rewards.frames, length)))
        curve = np.interp(range(length), sampled, [history[start + t]["progress"] for t in sampled])
        for t in range(length):
            after = 0 if t == length - 1 and last["ending"] != "time-out" else curve[t]
            potential = rewards.gamma * after - (curve[t - 1] if t else 0)
            bonus = potential if rewards.shaping == "potential" else curve[t]
            if rewards.shaping == "absorbing" and last["ending"] == "success":
                bonus = 1 if t < length - 1 else 1 / (1 - rewards.gamma)
            shaped[start + t] += rewards.weight * bonus
    return np.array(shaped)


def assert_matches_reference(buffer, histories, rewards):
    observations = buffer.observations["step"] if isinstance(buffer.observations, dict) else buffer.observations
    assert buffer.size() > 0
    for index, history in enumerate(histories):
        steps = observations[: buffer.size(), index, 0].astype(int)  # an observation is its step's place in history
        plain = np.array([step["reward"] for step in history])
        np.testing.assert_array_equal(buffer.env_rewards[: buffer.size(), index], plain[steps])
        shaped = reference_rewards(history, rewards)
        np.testing.assert_allclose(buffer.rewards[: buffer.size(), index], shaped[steps], atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_the_buffer_matches_a_plain_reference(seed):
    rng = np.random.default_rng(seed)
    longest, dictionary = rng.choice([1, 6, 25]), rng.random() < 0.5
    envs = [Painted(longest, dictionary) for _ in range(rng.integers(1, 4))]
    shaping = str(rng.choice(["absorbing", "additive", "potential"]))
    rewards = brightness_rewards(
        frames=int(rng.integers(2, 8)),
        weight=rng.uniform(0.1, 2),
        shaping=shaping,
        successful_only=shaping == "additive" and rng.random() < 0.5,
    )
    agent = make_agent(envs, buffer_size=int(rng.choice([5, 20, 60, 1000])), seed=seed)
    callback = VerifierCallback(rewards, TASK, guard=False, max_pending=int(rng.choice([0, 1, 5])))
    for _ in range(5):
        # Going on keeps the running episodes; starting afresh abandons them.
        agent.learn(int(rng.integers(1, 70)), callback, reset_num_timesteps=rng.random() < 0.5)
        assert_matches_reference(agent.replay_buffer, [env.history for env in envs], rewards)
        if rng.random() < 0.2:
            agent.replay_buffer.reset()


@pytest.mark.parametrize("algorithm", [SAC, TD3, DQN])
def test_learners_sample_shaped_rewards_and_report_plain_ones(algorithm):
    env, rewards = Painted(discrete=algorithm is DQN), brightness_rewards(weight=5)
    agent = make_agent([env], algorithm, learning_starts=40, batch_size=8)
    agent.env = agent._wrap_env(RecordFrames(env), monitor_wrapper=True)
    agent.env.seed(0)
    agent.learn(60, VerifierCallback(rewards, TASK))

    batch = agent.replay_buffer.sample(50)
    steps = batch.observations[:, 0].int()
    np.testing.assert_allclose(batch.rewards[:, 0], reference_rewards(env.history, rewards)[steps], atol=1e-5)
    assert batch.dones[:, 0].tolist() == [env.history[step]["ending"] in ("success", "failure") for step in steps]
    reported = list(agent.ep_info_buffer)
    finished = env.history[: sum(episode["l"] for episode in reported)]
    assert len(reported) > 3 and sum(episode["r"] for episode in reported) == sum(step["reward"] for step in finished)


def test_costs_add_up_in_the_log_and_the_error_bound_is_the_largest():
    class Metered(Brightness):
        def read(self, prompts, scale):
            costs = dict(prompt_tokens=10, computed_tokens=4, output_tokens=1)
            return [replace(r, error_bound=r.probabilities[-1] / 100, **costs) for r in super().read(prompts, scale)]

    env, verifier = Painted(longest=1), Verifier(Metered(), "answer")
    agent = make_agent([env])
    agent.learn(
        5,
        VerifierCallback(RewardModel(verifier, "process", shaping="additive", successful_only=False), TASK),
        log_interval=None,
    )
    expected = dict(prompt_tokens=50, cached_tokens=30, output_tokens=5, reasoning_tokens=0, cache_hits=0, mass=1)
    expected["error_bound"] = max(step["progress"] for step in env.history) / 100
    assert {name: agent.logger.name_to_value.get(f"verifier/{name}") for name in expected} == pytest.approx(expected)


def test_works_across_processes_under_an_outer_time_limit():
    def make():
        return gym.wrappers.TimeLimit(RecordFrames(Painted(longest=10**6)), 5)

    envs, rewards = SubprocVecEnv([make, make], start_method="fork"), brightness_rewards(frames=3)
    agent = SAC("MlpPolicy", envs, replay_buffer_class=VerifierReplayBuffer, learning_starts=NEVER, seed=0)
    agent.learn(30, VerifierCallback(rewards, TASK))
    histories = envs.get_attr("history")
    envs.close()
    for step in itertools.chain(*histories):
        step["ending"] = "time-out" if step["number"] == 5 else None
    assert_matches_reference(agent.replay_buffer, histories, rewards)


@pytest.mark.slow
def test_synchronous_scoring_is_reproducible():
    def weights(weight):
        agent = make_agent([Painted(), Painted()], learning_starts=20, batch_size=8)
        agent.learn(60, VerifierCallback(brightness_rewards(weight=weight), TASK))
        return torch.nn.utils.parameters_to_vector(agent.critic.parameters())

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_only_scored_frames_are_drawn():
    env, drawn = Painted(), []
    recorder = RecordFrames(env, capture=lambda: lambda: drawn.append(1) or env.canvas.copy())
    agent = SAC("MlpPolicy", recorder, replay_buffer_class=VerifierReplayBuffer, learning_starts=NEVER, seed=0)
    agent.learn(200, VerifierCallback(brightness_rewards(frames=3, successful_only=True), TASK))
    scored = sum(min(step["number"], 3) for step in env.history if step["ending"] == "success")
    assert len(drawn) == 1 + scored  # one more is checked before training


def test_collection_runs_ahead_of_the_scorer_up_to_the_bound():
    release, batches = threading.Event(), []

    def held(prompts):
        assert release.wait(60)
        batches.append(len(prompts))

    env, rewards = Painted(longest=1), brightness_rewards(held)
    agent, callback = make_agent([env]), VerifierCallback(rewards, TASK, max_pending=4, wait_at_end=False)
    agent.learn(4, callback)
    assert batches == [] and np.array_equal(agent.replay_buffer.rewards, agent.replay_buffer.env_rewards)

    steps_when_released = []
    threading.Timer(0.5, lambda: (steps_when_released.append(len(env.history)), release.set())).start()
    agent.learn(20, callback, reset_num_timesteps=False)
    callback.wait()
    assert steps_when_released[0] <= 5
    assert max(batches) > 1
    assert_matches_reference(agent.replay_buffer, [env.history], rewards)


def failing_on(call, error):
    calls = itertools.count(1)

    def fail(prompts):
        if next(calls) == call:
            raise error

    return fail


@pytest.mark.parametrize("max_pending", [0, 2])
@pytest.mark.parametrize("error", [VerifierError("down"), MemoryError(), SystemExit(), KeyboardInterrupt()])
def test_a_dead_scorer_stops_learning_and_its_episodes_are_scored_after_loading(tmp_path, max_pending, error):
    env, rewards = Painted(), brightness_rewards(failing_on(3, error))
    agent = make_agent([env])
    with pytest.raises(type(error)):
        agent.learn(10_000, VerifierCallback(rewards, TASK, max_pending=max_pending))
    assert agent.num_timesteps < 200
    with pytest.raises(AssertionError):
        assert_matches_reference(agent.replay_buffer, [env.history], rewards)

    agent.save(tmp_path / "agent")  # the backend refuses to be pickled
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = SAC.load(tmp_path / "agent", agent.env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(20, VerifierCallback(rewards, TASK), reset_num_timesteps=False)
    assert_matches_reference(loaded.replay_buffer, [env.history], rewards)


def test_a_skipped_episode_keeps_its_reward_and_is_counted():
    env, rewards = Painted(), brightness_rewards(failing_on(2, VerifierError("down")), on_error="skip")
    agent = make_agent([env])
    agent.learn(60, VerifierCallback(rewards, TASK), log_interval=None)
    endings = [step for step in env.history if step["ending"]]
    endings[1]["ending"] = None
    assert_matches_reference(agent.replay_buffer, [env.history], rewards)
    logged = agent.logger.name_to_value
    assert (logged["verifier/failures"], logged["verifier/episodes"]) == (1, len(endings) - 1)


@pytest.mark.parametrize(("frame", "message"), [(np.full((8, 8, 3), 0.5), "uint8"), (np.ones((8, 8), np.uint8), "RGB")])
def test_bad_frames_are_refused_before_the_first_step(frame, message):
    env = Painted()
    env.canvas = frame
    with pytest.raises(ValueError, match=message):
        make_agent([env]).learn(10, VerifierCallback(brightness_rewards(), TASK))
    assert env.history == []


def test_a_text_only_verifier_is_refused():
    class TextOnly(Brightness):
        def check_frames(self):
            raise ValueError("this model reads text only")

    with pytest.raises(ValueError, match="text only"):
        VerifierCallback(RewardModel(Verifier(TextOnly(), criteria="robot"), mode="process"), TASK)


def test_each_missing_part_is_named():
    callback = VerifierCallback(brightness_rewards(), TASK)
    with pytest.raises(ValueError, match="callback=VerifierCallback"):
        make_agent([Painted()]).learn(5)
    with pytest.raises(ValueError, match="ProgressReward"):
        PPO("MlpPolicy", RecordFrames(Painted())).learn(5, callback)
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        RecordFrames(gym.make("Pendulum-v1"))
    with pytest.raises(ValueError, match="mode='process'"):
        VerifierCallback(RewardModel(callback.rewards.verifier), TASK)
