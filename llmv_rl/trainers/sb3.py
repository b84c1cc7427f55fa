"""Verifier rewards for Stable-Baselines3's off-policy algorithms.

env = RecordFrames(gym.make("Pendulum-v1", render_mode="rgb_array"))
agent = SAC("MlpPolicy", env, replay_buffer_class=VerifierReplayBuffer)
rewards = RewardModel(verifier, mode="process", shaping="absorbing", gamma=agent.gamma)
agent.learn(10_000, callback=VerifierCallback(rewards, "Swing the pole upright."))
"""

from collections.abc import Callable
from typing import Any

from ..errors import check_count, needs_extra
from ..rewards import GroupScores, RewardModel
from ..rewards.episodes import Recording
from ..rewards.shaping import sample_steps
from ..trajectory import Trajectory, as_step

with needs_extra("sb3"):
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from .gym_wrapper import RecordFrames
from .sb3_buffer import NO_HER, Episode, VerifierDictReplayBuffer, VerifierReplayBuffer, verdict_in
from .sb3_logging import MergedLog
from .sb3_normalize import check_clipping, count_bonus
from .sb3_online import ProgressCallback, VecProgressReward
from .sb3_queue import ScoringQueue

__all__ = [
    "ProgressCallback",
    "RecordFrames",
    "VecProgressReward",
    "VerifierCallback",
    "VerifierDictReplayBuffer",
    "VerifierReplayBuffer",
]


class VerifierCallback(BaseCallback):
    """Scores each episode when it ends and adds the bonus to its rewards in the replay buffer.

    If scoring raises, so does `learn`. The episode keeps its environment reward and stays with the buffer, saved
    or not, to be scored when learning goes on.

    Args:
        reward_model: a `RewardModel` of the "process" kind.
        task: what the verifier is told that the agent should do, or a function that gives this from the `info` of
            an episode's last step.
        max_pending: 0 scores each episode at once, which is reproducible. Otherwise a thread scores while
            collection goes on, and collection waits when more than this many episodes are unscored.
        wait_at_end: whether `learn` returns only when all is scored. If you call `learn` in a loop, turn this off
            and call `wait` yourself.
    """

    def __init__(
        self,
        reward_model: RewardModel,
        task: str | Callable[[dict[str, Any]], str],
        *,
        max_pending: int = 0,
        wait_at_end: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(reward_model, RewardModel) or reward_model.mode != "process":
            raise ValueError("VerifierCallback needs RewardModel(verifier, mode='process')")
        if not callable(task):
            _checked_task(task)
        check_count("max_pending", max_pending, minimum=0)
        reward_model.verifier.check_frames()
        self.reward_model, self.task, self.wait_at_end = reward_model, task, wait_at_end
        self._queue = ScoringQueue(self._score, max_pending)
        self._failure: Exception | None = None
        self._log = MergedLog()
        self._step_is_stored, self._has_seen_a_verdict = True, False

    def wait(self) -> None:
        """Returns when every finished episode has its bonus."""
        self._collect(everything=True)

    @property
    def _buffer(self) -> VerifierReplayBuffer:
        buffer = getattr(self.model, "replay_buffer", None)
        if isinstance(buffer, HerReplayBuffer):
            raise ValueError(NO_HER)
        if not isinstance(buffer, VerifierReplayBuffer):
            raise ValueError(
                "VerifierCallback needs replay_buffer_class=VerifierReplayBuffer, or VerifierDictReplayBuffer for "
                "dictionary observations; for an on-policy algorithm use the ProgressReward wrapper"
            )
        return buffer

    def _on_training_start(self) -> None:
        buffer = self._buffer
        if not self.training_env.has_attr("take_frames"):
            raise ValueError("VerifierCallback needs frames: wrap each environment in RecordFrames")
        episodes, gamma = self.reward_model.episodes, getattr(self.model, "gamma", None)
        if episodes.shaping != "additive" and episodes.gamma != gamma:
            raise ValueError(f"{episodes.shaping} shaping needs the agent's discount: give RewardModel gamma={gamma}")
        if not self.n_calls:
            as_step(self.training_env.env_method("present_frame", indices=0)[0])  # refuse bad frames before any work
            if self.reward_model.episodes.shaping == "absorbing":
                check_clipping(self.model.get_vec_normalize_env())
        buffer._on_add = self._on_add
        self._queue.submit([episode for episode in buffer._unscored if episode not in self._queue.items])
        self._collect()

    def _on_step(self) -> bool:
        self._step_is_stored = False
        return True

    def _on_training_end(self) -> None:
        if not self._step_is_stored and any(self.locals["dones"]):
            # A callback that stops training drops its step, and the episode that it ends would never be scored.
            assert isinstance(self.model, OffPolicyAlgorithm)
            step = (self.locals[name] for name in ("buffer_actions", "new_obs", "rewards", "dones", "infos"))
            self.model._store_transition(self._buffer, *step)
        self._buffer._on_add, self._step_is_stored = None, True
        self._on_rollout_end()  # another callback may have cut the last rollout short
        if self.wait_at_end:
            self.wait()

    def _on_add(self, finished: list[Episode], infos: list[dict[str, Any]]) -> None:
        self._step_is_stored = True
        for episode in finished:
            if self.reward_model.episodes.shaping == "absorbing" and episode.terminated:
                episode.success = self._ended_in_success(episode, infos[episode.env_index])
            # Frames are fetched here because a renderer belongs to its environment's thread.
            length = len(episode.frame_indices)
            episodes = self.reward_model.episodes
            recording = Recording("", [episode.success] * length, episode.terminated)
            steps = episodes.steps_to_score(recording, sample_steps(length, episodes.frames).tolist())
            indices = [episode.frame_indices[step] for step in steps or ()]
            [frames] = self.training_env.env_method("take_frames", indices, indices=episode.env_index)
            if episodes.successful_only and not steps:
                continue
            sampled = dict(zip(steps, frames, strict=True))
            episode.frames = [sampled.get(step) for step in range(length)]
            episode.task = _checked_task(self.task(infos[episode.env_index])) if callable(self.task) else None
            self._buffer._unscored.append(episode)
        self._queue.submit([episode for episode in finished if episode.frames])
        if self._failure is None:
            try:
                self._collect()
            except Exception as error:
                # SB3 is in the middle of storing a transition, and would go on from a stale observation.
                self._failure = error

    def _ended_in_success(self, episode: Episode, info: dict[str, Any]) -> bool | None:
        """A crash after touching the goal is a failure, and so is silence where successes are announced."""
        last = verdict_in(info)
        success = episode.success if last is None else last
        self._has_seen_a_verdict |= success is not None
        return bool(success) if self._has_seen_a_verdict else None

    def _on_rollout_end(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _score(self, episodes: list[Episode]) -> list[GroupScores]:
        return self.reward_model.evaluate(
            [
                [Trajectory(_checked_task(e.task or self.task), e.frames, None, e.success, e.terminated)]
                for e in episodes
            ]
        )

    def _collect(self, everything: bool = False) -> None:
        for episode, result in self._queue.collect(everything):
            if episode in self._buffer._unscored:  # it is not if another buffer was loaded meanwhile
                self._relabel(episode, result)
            metrics = {**self.reward_model.metrics([result]), "verifier/episodes": float(result.scored)}
            metrics.pop("verifier/group_std", None)  # an episode is a group of one
            self._log.record(self.logger, metrics)

    def _relabel(self, episode: Episode, result: GroupScores) -> None:
        env_rewards, bonus = self._buffer._relabel(episode, result.rewards[0])
        self._buffer._unscored.remove(episode)
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            count_bonus(normalizer, env_rewards, bonus)


def _checked_task(task: object) -> str:
    if not isinstance(task, str) or not task.strip():
        raise ValueError(f"task must say what the agent should do, not {task!r}")
    return task
