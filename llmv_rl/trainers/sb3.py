"""Verifier rewards for Stable-Baselines3.

agent = SAC("MlpPolicy", env)
agent.learn(100_000, callback=add_reward(agent, verifier, "Open the drawer.", success="is_success"))
"""

import io
import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import check_count, needs_extra
from ..rewards import RewardModel
from ..rewards.episode_guard import EpisodeGuard
from ..rewards.episodes import EpisodeResult, EpisodeRewards, Recording
from ..rewards.shaping import sample_steps
from ..verifier import Verifier

with needs_extra("sb3"):
    import torch
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from .gym_wrapper import (
    Info,
    RecordFrames,
    Success,
    Task,
    check_success,
    check_task,
    read_success,
    read_task,
    usage_metrics,
)
from .sb3_buffer import Episode, VerifierDictReplayBuffer, VerifierReplayBuffer, normalized_bonus
from .sb3_episodes import EpisodeTracker, RunningEpisode, ScoringQueue, nearest_steps, save_episode
from .sb3_online import MergedLog, ProgressCallback, VecProgressReward

__all__ = [
    "ProgressCallback",
    "RecordFrames",
    "VecProgressReward",
    "VerifierCallback",
    "VerifierDictReplayBuffer",
    "VerifierReplayBuffer",
    "add_reward",
]

# Attributes of the agent, so that `agent.save` stores them.
GUARD_STATE, SPARE_WEIGHTS = "llmv_guard", "llmv_spare_weights"
# An episode can outlast a call of `learn`, and so its callback.
_TRACKERS: WeakKeyDictionary[BaseAlgorithm, EpisodeTracker] = WeakKeyDictionary()


def add_reward(
    agent: BaseAlgorithm,
    verifier: Verifier,
    task: Task,
    *,
    success: Success = None,
    weight: float = 1.0,
    frames: int = 10,
    shaping: str = "absorbing",
    guard: bool = True,
    on_error: str = "raise",
    max_pending: int = 0,
    save_episodes: str | os.PathLike[str] | None = None,
) -> "EpisodeCallback":
    """Prepares `agent` to learn from the verifier's estimates of progress, and returns the callback for `learn`.

    It works with SAC, TD3, DDPG, DQN, PPO and A2C, in any environment that can render, and takes the agent's discount.

    Args:
        task: what the agent should do, or a function that reads this from a step's `info`.
        success: the key of `info` that reports success, or a function of `info`. By default, "is_success" or "success".
        weight: multiplies the bonus, which is at most 1 a step.
        frames: about how many frames of an episode are scored.
        shaping: "absorbing" or, for an off-policy agent, the paper's "additive" or "potential".
        guard: with absorbing shaping, whether the bonus follows trust in the judge, and fades when its work is done.
        on_error: "raise", or "skip" to go on without the judge's bonus for an episode that cannot be scored.
        max_pending: for an off-policy agent, how many episodes may wait for a thread that scores in the background.
        save_episodes: a folder that gets each episode's sampled frames, with a `rollouts.jsonl` for `llmv audit`.

    >>> import gymnasium as gym
    >>> from stable_baselines3 import SAC
    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> agent = SAC("MlpPolicy", gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=3))
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.5))
    >>> _ = agent.learn(3, callback=add_reward(agent, verifier, "Swing the pendulum up."))
    >>> agent.replay_buffer.step_bonus[:3, 0].tolist()
    [0.5, 0.5, 0.5]
    """
    if not isinstance(agent, OffPolicyAlgorithm | OnPolicyAlgorithm):
        raise ValueError(f"agent must be a Stable-Baselines3 algorithm, such as SAC or PPO, not {agent!r}")
    is_on_policy = isinstance(agent, OnPolicyAlgorithm)
    if is_on_policy and max_pending:
        raise ValueError("an on-policy agent needs its rewards before it trains, so max_pending must be 0")
    if is_on_policy and shaping != "absorbing":
        raise ValueError(f"add_reward pays an on-policy agent by absorbing shaping; ProgressReward has {shaping!r}")
    rewards = EpisodeRewards(verifier, weight, frames, shaping, agent.gamma, shaping == "additive", on_error)
    settings: dict[str, Any] = {"success": success, "guard": guard, "save_episodes": save_episodes}
    callback: EpisodeCallback
    if is_on_policy:
        callback = OnPolicyCallback(rewards, task, **settings)
    else:
        callback = VerifierCallback(rewards, task, max_pending=max_pending, **settings)
    callback.prepare(agent)
    return callback


class EpisodeCallback(BaseCallback):
    """What the two kinds of agent share: it follows episodes, chooses their frames, and keeps the guard."""

    def __init__(
        self,
        rewards: EpisodeRewards,
        task: Task,
        *,
        success: Success = None,
        guard: bool = True,
        save_episodes: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        check_task(task)
        check_success(success)
        rewards.verifier.check_frames()
        self.rewards = rewards
        self.task = task
        self.success = success
        self.guard = EpisodeGuard() if guard and rewards.shaping == "absorbing" else None
        self._save_folder = None if save_episodes is None else Path(save_episodes).expanduser()
        self._log = MergedLog()

    def prepare(self, agent: Any) -> None:
        """Fits the agent and this callback to each other. Doing it again changes nothing."""
        if agent.env is None:
            raise ValueError("the agent has no environment: give one to load(), or call set_env()")
        self.rewards = replace(self.rewards, gamma=agent.gamma)
        if agent not in _TRACKERS or _TRACKERS[agent].venv is not agent.env:
            _TRACKERS[agent] = EpisodeTracker(agent.env)
        self._tracker = _TRACKERS[agent]
        self._tracker.frames.sample_frames(self.rewards.frames, self.success)
        if self.guard is not None:
            if not hasattr(agent, GUARD_STATE):
                setattr(agent, GUARD_STATE, EpisodeGuard(backups=_backups(agent)).state_dict())
            self.guard = EpisodeGuard.from_state_dict(getattr(agent, GUARD_STATE))

    @property
    def weights(self) -> tuple[float, float]:
        """The shares that are paid at present, of each step's bonus and of the bonus for ending in success."""
        return (1.0, 1.0) if self.guard is None else (self.guard.weight, self.guard.success_weight)

    @property
    def _largest_bonus(self) -> float:
        return max(self.weights) * self.rewards.largest_return

    def _on_training_start(self) -> None:
        self.prepare(self.model)
        if self.model._last_obs is not self._tracker.last_observation:  # The environment was reset or stepped since.
            self._tracker.restart()
            self._tracker.last_observation = self.model._last_obs

    def _on_rollout_start(self) -> None:
        if self.guard is not None:
            self.guard.count_backups(_backups(self.model), self.rewards.gamma)
            _switch_weights(self.model, self.guard.unguided)

    def _follow_step(self) -> list[RunningEpisode]:
        """Records the step that was just taken, and gives the episodes that it ended, ready to be scored."""
        normalizer = self.model.get_vec_normalize_env()
        rewards = self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        ended = self._tracker.step(rewards, self.locals["dones"], self.locals["infos"], self.success)
        self._tracker.last_observation = self.locals["new_obs"]
        for episode in ended:
            self._choose_frames(episode, is_over=True)
            if self._save_folder is not None:
                save_episode(self._save_folder, episode.recording)
        return ended

    def _choose_frames(self, episode: RunningEpisode, is_over: bool) -> None:
        recording = episode.recording
        recording.task = read_task(self.task, episode.last_info)
        sampled = self._tracker.sampled_steps(episode, self.rewards.frames, is_over)
        to_score = self.rewards.steps_to_score(recording, sampled)
        if self.guard is not None:
            # The judge is checked on successful moments, and a short one may lie between the samples.
            new_steps = [step for step in episode.frame_indices if step >= episode.first_unpaid]
            successes = [step for step in new_steps if recording.verdicts[step]]
            sampled = sorted({*sampled, *successes[:1]})
            to_score = self.guard.steps_to_score(recording, sampled, to_score)
        if to_score or self._save_folder is not None:
            self._tracker.fetch_frames(episode, sampled)
        recording.to_score = [step for step in to_score if step in recording.frames]

    def _report(self, recording: Recording, result: EpisodeResult, is_whole: bool) -> None:
        """Logs a scoring. The guard learns from the agent's own episodes, once they are whole."""
        new_scores = [result.scores[step] for step in recording.to_score if step in result.scores]
        metrics = usage_metrics(result.usage, float(np.mean(new_scores)) if new_scores else None)
        metrics["verifier/episodes"] = float(is_whole and bool(result.scores))
        metrics["verifier/failures"] = float(result.error is not None)
        self._log.record(self.logger, metrics)
        if self.guard is not None and is_whole:
            self.guard.observe(recording, result)

    def _review_guard(self) -> None:
        if self.guard is not None:
            self.guard.end_rollout()
            setattr(self.model, GUARD_STATE, self.guard.state_dict())
            self.logger.record("verifier/trust", self.guard.trust)
            self.logger.record("verifier/fade", self.guard.fade)


class VerifierCallback(EpisodeCallback):
    """Scores each episode of an off-policy agent when it ends, and adds the bonus in the replay buffer.

    `add_reward` makes one of these for you. If scoring raises, so does `learn`. The episode keeps its environment
    reward and stays with the buffer, saved or not, to be scored when learning goes on.

    Args:
        reward_model: a `RewardModel` in the "process" mode. The agent's discount replaces its `gamma`.
        task, success, guard, save_episodes: as in `add_reward`.
        max_pending: 0 scores each episode at once, which is reproducible. Otherwise a thread scores while
            collection goes on, and collection waits when more than this many episodes are unscored.
        wait_at_end: whether `learn` returns only when all is scored. If you call `learn` in a loop, turn this off
            and call `wait` yourself.
    """

    model: OffPolicyAlgorithm

    def __init__(
        self,
        reward_model: RewardModel | EpisodeRewards,
        task: Task,
        *,
        success: Success = None,
        guard: bool = True,
        save_episodes: str | os.PathLike[str] | None = None,
        max_pending: int = 0,
        wait_at_end: bool = True,
    ) -> None:
        if isinstance(reward_model, RewardModel) and reward_model.mode == "process":
            reward_model = reward_model.episodes
        if not isinstance(reward_model, EpisodeRewards):
            raise ValueError("VerifierCallback needs RewardModel(verifier, mode='process')")
        check_count("max_pending", max_pending, minimum=0)
        super().__init__(reward_model, task, success=success, guard=guard, save_episodes=save_episodes)
        self.wait_at_end = wait_at_end
        self._queue = ScoringQueue(self._score, max_pending)
        self._just_ended: list[Episode] = []

    def prepare(self, agent: Any) -> None:
        if not isinstance(agent, OffPolicyAlgorithm):
            raise ValueError("VerifierCallback needs a replay buffer; for PPO or A2C, use add_reward or ProgressReward")
        self._buffer = VerifierReplayBuffer.replacing(agent.replay_buffer)
        if agent.n_steps > 1:
            self._buffer.use_n_steps(agent.n_steps, agent.gamma)
        super().prepare(agent)
        agent.replay_buffer = self._buffer

    def wait(self) -> None:
        """Returns when every finished episode has its bonus."""
        self._collect(everything=True)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._just_ended = []
        self._buffer.expects_step = False  # An error may have cut the last step short.
        if self._tracker.buffer_steps != self._buffer.steps_added:  # An episode's rows must be neighbours.
            self._tracker.restart()
            self._tracker.buffer_steps = self._buffer.steps_added
        self._queue.submit([episode for episode in self._buffer.pending if episode not in self._queue.items])
        self._pay_demonstrations()
        self._collect()
        self._buffer.set_weights(*self.weights, self._largest_bonus)

    def _on_step(self) -> bool:
        # Stable-Baselines3 stores a step only after this call, so an episode that it ends is submitted later.
        self._submit_stored_episodes()
        end = self._tracker.buffer_steps = self._buffer.steps_added + 1
        self._just_ended = [Episode(each.env_index, end, each.recording) for each in self._follow_step()]
        self._buffer.expects_step = True
        return True

    def _on_rollout_end(self) -> None:
        self._submit_stored_episodes()
        self._collect()

    def _on_training_end(self) -> None:
        if self._buffer.expects_step:
            # A callback that stops training drops its step, which would leave a hole in the episode.
            step = [self.locals[name] for name in ("buffer_actions", "new_obs", "rewards", "dones", "infos")]
            self.model._store_transition(self._buffer, *step)
        self._submit_stored_episodes()
        self._collect(everything=self.wait_at_end)

    def _submit_stored_episodes(self) -> None:
        self._buffer.pending += self._just_ended
        self._queue.submit(self._just_ended)
        self._just_ended = []

    def _score(self, episodes: list[Episode]) -> list[EpisodeResult]:
        for episode in episodes:
            # Buffers of formats 1 and 2 did not store a task that was the same for every episode.
            if episode.recording.to_score and not episode.recording.task:
                episode.recording.task = read_task(self.task, {})
        return self.rewards.score([episode.recording for episode in episodes])

    def _collect(self, everything: bool = False) -> None:
        collected = 0
        for episode, result in self._queue.collect(everything):
            if episode in self._buffer.pending:  # It is not if another buffer was loaded meanwhile.
                self._buffer.add_bonus(episode, result)
            self._report(episode.recording, result, is_whole=True)
            collected += 1
        if collected:
            self._review_guard()
            self._buffer.set_weights(*self.weights, self._largest_bonus)

    def _pay_demonstrations(self) -> None:
        """Pays the whole episodes that the user added. They show the guard nothing about the agent."""
        episodes = [
            Episode(env_index, end, self._demonstration(infos))
            for env_index, end, infos in self._buffer.demonstrated_episodes()
        ]
        results = self._score(episodes) if episodes else []
        self._buffer.forget_demonstrations()
        for episode, result in zip(episodes, results, strict=True):
            self._buffer.pending.append(episode)
            self._buffer.add_bonus(episode, result)
            self._report(episode.recording, result, is_whole=False)

    def _demonstration(self, infos: list[Info]) -> Recording:
        verdicts = [read_success(self.success, info) for info in infos]
        recording = Recording(verdicts=verdicts, terminated=not infos[-1].get("TimeLimit.truncated", False))
        filmed = [step for step, info in enumerate(infos) if "frame" in info]
        sampled = nearest_steps(sample_steps(len(infos), self.rewards.frames), filmed)
        recording.frames = {step: infos[step]["frame"] for step in sampled}
        recording.to_score = self.rewards.steps_to_score(recording, sampled)
        if recording.to_score:
            recording.task = read_task(self.task, infos[-1])
        return recording


class OnPolicyCallback(EpisodeCallback):
    """Scores the episodes of a rollout in one batch when it ends, and adds the bonus before the agent trains on it.

    An episode that runs over several rollouts is paid a part at a time.
    """

    model: OnPolicyAlgorithm

    def _on_rollout_start(self) -> None:
        super()._on_rollout_start()
        # Each episode of this rollout, with the row after its last step.
        self._ended: list[tuple[RunningEpisode, int]] = []
        self._start_critic_high()

    def _start_critic_high(self) -> None:
        """Lets an untrained critic expect the largest bonus everywhere.

        From zero, it would learn that only the states it has seen pay a bonus, and the agent would not leave them.
        """
        policy = self.model.policy
        is_trained = self.model._n_updates > 0 or bool(policy.optimizer.state)  # `set_parameters` brings no count.
        bias = getattr(policy.value_net, "bias", None)  # A policy of one's own may have another head.
        if bias is not None and not is_trained:
            largest = np.array(self._largest_bonus)
            normalized = normalized_bonus(largest, self.model.get_vec_normalize_env(), self._largest_bonus)
            bias.data.clamp_(min=float(normalized))

    def _on_step(self) -> bool:
        end = self.model.rollout_buffer.pos + 1
        self._ended += [(episode, end) for episode in self._follow_step()]
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.model.rollout_buffer
        running = [episode for episode in self._tracker.running if len(episode.recording) > 0]
        for episode in running:
            self._choose_frames(episode, is_over=False)
        parts = self._ended + [(episode, buffer.buffer_size) for episode in running]
        # If scoring raises, these rows are never paid, so the running episodes must begin again.
        last_observation, self._tracker.last_observation = self._tracker.last_observation, None
        results = self.rewards.score([episode.recording for episode, _ in parts])
        self._tracker.last_observation = last_observation
        for index, ((episode, _), result) in enumerate(zip(parts, results, strict=True)):
            self._report(episode.recording, result, is_whole=index < len(self._ended))
        self._review_guard()

        bonus = np.zeros_like(buffer.rewards)
        for (episode, end), result in zip(parts, results, strict=True):
            unpaid = result.paid(*self.weights)[episode.first_unpaid :]
            bonus[end - len(unpaid) : end, episode.env_index] = unpaid
            episode.first_unpaid = len(episode.recording)
            episode.recording.earlier_scores = result.scores
        buffer.rewards += normalized_bonus(bonus, self.model.get_vec_normalize_env(), self._largest_bonus)
        buffer.compute_returns_and_advantage(last_values=self.locals["values"], dones=self.locals["dones"])


def _backups(agent: BaseAlgorithm) -> float:
    """About how many times the agent's critic has looked one step further ahead. A target network slows that down."""
    interval = getattr(agent, "target_update_interval", getattr(agent, "policy_delay", 1))
    return float(agent._n_updates * getattr(agent, "tau", 1.0) / interval)


def _switch_weights(agent: BaseAlgorithm, unguided: bool) -> None:
    """Gives the agent the weights that learn with the judge, or those that learn without. The others are kept."""
    spare_is_unguided, spare = getattr(agent, SPARE_WEIGHTS, (unguided, None))
    if spare_is_unguided != unguided:
        return
    variables = {name: getattr(agent, name) for name in agent._get_torch_save_params()[1]}  # SAC's temperature.
    file = io.BytesIO()
    torch.save((agent.get_parameters(), variables), file)
    setattr(agent, SPARE_WEIGHTS, (not unguided, file.getvalue()))
    if spare is None:
        return
    parameters, values = torch.load(io.BytesIO(spare), map_location=agent.device, weights_only=True)
    agent.set_parameters(parameters, device=agent.device)
    for name, variable in variables.items():
        variable.data.copy_(values[name])
