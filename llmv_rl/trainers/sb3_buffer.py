"""Replay buffers that keep the verifier's bonus apart from the environment's reward.

Saved buffers name this module and its classes, so they must keep their names.
"""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from ..errors import VerifierWarning
from ..rewards.episodes import EpisodeResult, Recording
from .gym_wrapper import FRAME_INDEX, Info

# Format 1 held every row, filled or not. Formats 1 and 2 held the bonus only as a part of `rewards`.
FORMAT_VERSION = 3
_TABLES = (
    *("observations", "next_observations", "actions", "dones", "timeouts"),
    *("rewards", "env_rewards", "step_bonus", "success_bonus"),
)
NO_HER = "HER works out each reward again from the goal, which would drop the verifier's bonus: use one or the other"
# Under VecNormalize, the largest return that the bonus can bring is scaled to at most this.
NORMALIZED_BONUS = 4.0


@dataclass(eq=False)
class Episode:
    """A finished episode in a buffer. `end` counts the buffer's `add` calls, so it survives wrap-around."""

    env_index: int
    end: int
    recording: Recording

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "recording" not in state:  # Formats 1 and 2 had one verdict an episode, and None for a skipped frame.
            frames = {step: frame for step, frame in enumerate(state["frames"]) if frame is not None}
            verdicts = [state["success"]] * len(state["frames"])
            task = state.get("task") or ""
            state["recording"] = Recording(task, verdicts, state["terminated"], frames=frames, to_score=list(frames))
        self.env_index, self.end, self.recording = state["env_index"], state["end"], state["recording"]


@dataclass(frozen=True)
class AddedStep:
    """A step that the user added to a buffer, as part of a demonstration."""

    number: int
    dones: list[bool]
    infos: list[Info]


class CompactReplayBuffer(ReplayBuffer):
    """Is saved without the rows that it has yet to fill, which with pictures can be gigabytes."""

    def __getstate__(self) -> dict[str, Any]:
        # With optimize_memory_usage, the last next observation lies one row further on.
        rows = self.size() + 1
        return _with_tables(vars(self), lambda table: table[:rows]) | {"format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("format_version")
        if version > FORMAT_VERSION:
            raise ValueError(f"this replay buffer has format {version}, not {FORMAT_VERSION}: upgrade llmv-rl")
        vars(self).update(_with_tables(state, lambda table: _padded(table, state["buffer_size"])))


class CompactDictReplayBuffer(CompactReplayBuffer, DictReplayBuffer):
    """`CompactReplayBuffer` for dictionary observations."""


class VerifierReplayBuffer(CompactReplayBuffer):
    """Samples `rewards`: the `env_rewards` plus the share of the bonus that is being paid at present.

    A transition has the environment's reward alone until its episode has been scored. The episodes that wait for that
    are `pending`, and are saved with the buffer; the verifier is not. Episodes that you `add` yourself are paid as
    demonstrations when learning next starts.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        *args: Any,
        n_steps: int = 1,
        gamma: float = 0.99,
        **kwargs: Any,
    ) -> None:
        if isinstance(observation_space, spaces.Dict) and not isinstance(self, DictReplayBuffer):
            raise ValueError("dictionary observations need replay_buffer_class=VerifierDictReplayBuffer")
        if isinstance(self, DictReplayBuffer) and not isinstance(observation_space, spaces.Dict):
            raise ValueError("observations that are not dictionaries need replay_buffer_class=VerifierReplayBuffer")
        if unknown := sorted({"n_sampled_goal", "goal_selection_strategy", "copy_info_dict"} & set(kwargs)):
            raise ValueError(f"{unknown[0]} is a setting of HER. {NO_HER}")
        super().__init__(buffer_size, observation_space, *args, **kwargs)
        self._start_without_bonus()
        self.use_n_steps(n_steps, gamma)

    def _start_without_bonus(self) -> None:
        self.env_rewards = self.rewards.copy()
        self.step_bonus = np.zeros_like(self.rewards)
        self.success_bonus = np.zeros_like(self.rewards)
        self.pending: list[Episode] = []
        self._demonstrations: deque[AddedStep] = deque(maxlen=self.buffer_size)
        # The callback sets this before each step that the agent takes, which tells those steps from demonstrations.
        self.expects_step = False
        self.steps_added = self.pos + self.buffer_size * self.full
        self.n_steps, self.gamma = 1, 0.99
        self._emptied_at = 0
        self._weights = (1.0, 1.0)
        self._largest_bonus = 0.0
        self._lacks_verifier = False

    @staticmethod
    def replacing(buffer: ReplayBuffer | None) -> "VerifierReplayBuffer":
        """The buffer to use in place of one of Stable-Baselines3's own. It takes over that buffer's transitions."""
        if isinstance(buffer, VerifierReplayBuffer):
            return buffer
        if isinstance(buffer, HerReplayBuffer):
            raise ValueError(NO_HER)
        stock = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, CompactReplayBuffer, CompactDictReplayBuffer)
        if buffer is None or type(buffer) not in stock:
            raise ValueError(f"{type(buffer).__name__} cannot hold a bonus; make it a subclass of VerifierReplayBuffer")
        if _may_hold_successes(buffer):
            raise ValueError(
                "the replay buffer has episodes that may have ended in success, but has not kept their `info`. Unpaid, "
                "they would teach the agent not to finish. Add them after add_reward, or call replay_buffer.reset()"
            )
        kind = VerifierDictReplayBuffer if isinstance(buffer, DictReplayBuffer) else VerifierReplayBuffer
        replacement = kind.__new__(kind)
        vars(replacement).update(vars(buffer))
        replacement._start_without_bonus()
        return replacement

    def use_n_steps(self, n_steps: int, gamma: float) -> None:
        if n_steps > 1 and (isinstance(self, DictReplayBuffer) or self.optimize_memory_usage):
            raise ValueError("Stable-Baselines3 has no n-step returns for dictionaries or with optimize_memory_usage")
        self.n_steps, self.gamma = n_steps, gamma

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Info]
    ) -> None:
        if not self.expects_step:
            if any(FRAME_INDEX in info for info in infos):
                raise ValueError(
                    f"{type(self).__name__} has no verifier: pass callback=VerifierCallback(...) or add_reward(...) "
                    "to learn(), or add demonstrations from an environment that is not wrapped in RecordFrames"
                )
            dones = np.broadcast_to(np.ravel(done), self.n_envs).astype(bool).tolist()
            self._demonstrations.append(AddedStep(self.steps_added, dones, [dict(info) for info in infos]))
        self._lacks_verifier = not self.expects_step
        self.expects_step = False
        self.env_rewards[self.pos] = reward
        self.step_bonus[self.pos] = 0
        self.success_bonus[self.pos] = 0
        super().add(obs, next_obs, action, reward, done, infos)
        self.steps_added += 1

    def add_bonus(self, episode: Episode, result: EpisodeResult) -> None:
        """Stores a pending episode's bonus, in those of its rows that newer transitions have not yet taken."""
        self.pending.remove(episode)
        numbers = np.arange(episode.end - len(episode.recording), episode.end)
        kept = numbers >= max(self.steps_added - self.buffer_size, self._emptied_at)
        cells = ((numbers[kept] - self._emptied_at) % self.buffer_size, episode.env_index)
        self.step_bonus[cells] = result.weight * result.step_bonus[kept]
        self.success_bonus[cells] = result.weight * result.success_bonus * (numbers[kept] == episode.end - 1)
        self._update_rewards(cells)

    def demonstrated_episodes(self) -> list[tuple[int, int, list[Info]]]:
        """The environment, the end and the infos of each whole episode that the user has added."""
        episodes = []
        for env_index in range(self.n_envs):
            infos: list[Info] = []
            for step in self._demonstrations:
                infos.append(step.infos[env_index] if env_index < len(step.infos) else {})
                if step.dones[env_index]:
                    episodes.append((env_index, step.number + 1, infos))
                    infos = []
        return episodes

    def forget_demonstrations(self) -> None:
        self._demonstrations.clear()
        self._lacks_verifier = False

    def set_weights(self, step_weight: float, success_weight: float, largest_bonus: float) -> None:
        """Sets the shares of the bonus that are paid, for old episodes too. See `normalized_bonus` for the last."""
        self._largest_bonus = largest_bonus
        if (step_weight, success_weight) != self._weights:
            self._weights = (step_weight, success_weight)
            self._update_rewards(slice(self.size()))

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        if self._lacks_verifier:
            self._lacks_verifier = False
            warnings.warn(
                "this buffer's latest transitions have no verifier's bonus; unless they are demonstrations, pass "
                "callback=VerifierCallback(...) or add_reward(...) to learn()",
                VerifierWarning,
                stacklevel=2,
            )
        return super().sample(*args, **kwargs)

    def reset(self) -> None:
        super().reset()
        self._emptied_at = self.steps_added

    def _update_rewards(self, cells: Any) -> None:
        step_weight, success_weight = self._weights
        bonus = step_weight * self.step_bonus[cells] + success_weight * self.success_bonus[cells]
        self.rewards[cells] = self.env_rewards[cells] + bonus

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        if self.n_steps > 1:
            return NStepReplayBuffer._get_samples(self, batch_inds, env)  # type: ignore[arg-type]
        return super()._get_samples(batch_inds, env)

    def _normalize_reward(self, reward: np.ndarray, env: VecNormalize | None = None) -> np.ndarray:  # type: ignore[override]
        return normalized_bonus(reward, env, self._largest_bonus)

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_old = state["format_version"] < 3
        super().__setstate__(state)
        if is_old:
            self._migrate()
        self.expects_step = False

    def _migrate(self) -> None:
        """Brings a buffer of format 1 or 2 up to date. What it samples stays the same."""
        old = vars(self).copy()
        for name in ("_unscored", "_on_add", "_running", "_succeeded", "_added"):
            vars(self).pop(name, None)
        self._start_without_bonus()
        self.env_rewards = old["env_rewards"]
        self.step_bonus = self.rewards - self.env_rewards
        self.pending = old["_unscored"]
        self.steps_added = old["_added"]
        self._emptied_at = old["_emptied_at"]


class VerifierDictReplayBuffer(VerifierReplayBuffer, DictReplayBuffer):
    """`VerifierReplayBuffer` for dictionary observations."""


def normalized_bonus(rewards: np.ndarray, normalizer: VecNormalize | None, largest_bonus: float) -> np.ndarray:
    """Scales rewards that hold a bonus, which `VecNormalize` never saw, as it would if it had.

    `largest_bonus` is the most that the bonus can add to a return. It widens both the scale and the clipping, so the
    bonus for a success is never cut off. When it is 0, this is `VecNormalize`'s own result.
    """
    if normalizer is None or not normalizer.norm_reward:
        return rewards
    scale = np.sqrt(normalizer.ret_rms.var + normalizer.epsilon + (largest_bonus / NORMALIZED_BONUS) ** 2)
    limit = normalizer.clip_reward + largest_bonus / scale
    return np.clip(rewards / scale, -limit, limit).astype(np.float32)


def _may_hold_successes(buffer: ReplayBuffer) -> bool:
    """Whether some episode ended with a reward above that of any ordinary step."""
    rows = slice(buffer.size())
    ended = (buffer.dones[rows] > 0) & (buffer.timeouts[rows] == 0)
    rewards = buffer.rewards[rows]
    return bool(rewards[ended].max(initial=-np.inf) > rewards[~ended].max(initial=-np.inf))


def _with_tables(state: dict[str, Any], change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    changed = dict(state)
    for name in state.keys() & _TABLES:
        table = state[name]
        changed[name] = {key: change(part) for key, part in table.items()} if isinstance(table, dict) else change(table)
    return changed


def _padded(table: np.ndarray, rows: int) -> np.ndarray:
    if len(table) == rows:
        return table
    whole = np.zeros((rows, *table.shape[1:]), table.dtype)  # Unlike np.pad, this takes no memory until it is used.
    whole[: len(table)] = table
    return whole
