"""Gymnasium wrappers: one keeps frames to be scored afterwards, the other pays progress as it happens."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import check_choice, check_count, needs_extra
from ..rewards.episodes import potential_rewards
from ..rewards.shaping import sample_steps
from ..usage import Usage
from ..verifier import Tracker, Verifier

with needs_extra("sb3"):
    import gymnasium as gym
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.env_util import is_wrapped
    from stable_baselines3.common.monitor import Monitor

__all__ = ["ProgressReward", "RecordFrames"]

Info = dict[str, Any]
# What the agent should do, or a function that reads this from a step's `info`.
Task = str | Callable[[Info], str]
# The key of `info` that reports success, or a function that reads it. None is the usual keys.
Success = str | Callable[[Info], Any] | None

FRAME_INDEX, METRICS, ENV_RETURN = "llmv_frame_index", "llmv_metrics", "llmv_env_return"
SUCCESS_KEYS = ("is_success", "success")
# An episode that is shorter than this has all its frames drawn.
LONG_EPISODE = 40


def check_task(task: Task) -> None:
    if not callable(task):
        read_task(task, {})


def read_task(task: Task, info: Info) -> str:
    text = task(info) if callable(task) else task
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"task must say what the agent should do, not {text!r}")
    return text


def check_success(success: Success) -> None:
    if not (success is None or isinstance(success, str) or callable(success)):
        raise ValueError(f"success must be a key of `info` or a function of `info`, not {success!r}")


def read_success(success: Success, info: Info) -> bool | None:
    """Whether a step is a success, or None if the environment does not say. A named key that is absent is a no."""
    if success is None:
        verdicts = [_as_verdict(info[key]) for key in SUCCESS_KEYS if key in info]
        known = [verdict for verdict in verdicts if verdict is not None]
        return any(known) if known else None
    value = success(info) if callable(success) else info.get(success)
    if value is None:
        return False
    verdict = _as_verdict(value)
    if verdict is None:
        raise ValueError(f"success must be true or false, not {value!r}; give success= a function that reads `info`")
    return verdict


def _as_verdict(value: Any) -> bool | None:
    """Reads a single number, or the "task" entry of a table of subgoals as robomimic writes it."""
    if isinstance(value, Mapping):
        value = value.get("task")
    number = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    if number.size != 1 or number.dtype.kind not in "biuf":
        return None
    # A share of the task that is done, a -1 for failure or a NaN is not a success.
    return bool(number.item() >= 1)


class FrameLog:
    """The frames of an environment's running episode and the one before, numbered across episodes.

    Once it is told how many frames will be `sampled`, it skips most steps of a long episode. It expects each episode to
    be as long as the last.
    """

    def __init__(self, expected_length: int = 0) -> None:
        self.sampled: int | None = None
        self.latest_index = -1
        self.previous_episode_start = 0
        self._frames: dict[int, Any] = {}
        self._expected_length = expected_length
        self._episode_start = 0
        self._steps = 0

    def add(self, capture: Callable[[], Any], is_needed: bool) -> None:
        """Counts a step, and keeps its frame if that is needed, due or free."""
        is_deferred = callable(self._frames.get(self.latest_index))
        if is_needed or is_deferred or self._is_due():
            frame = capture()
            self._frames[self._steps] = frame if callable(frame) else copy.deepcopy(frame)  # Render buffers get reused.
            self.latest_index = self._steps
        self._steps += 1

    def end_episode(self) -> None:
        if self._steps == self._episode_start:
            return
        self._forget_before(self._episode_start)
        self._expected_length = self._steps - self._episode_start
        self.previous_episode_start = self._episode_start
        self._episode_start = self._steps

    def take(self, indices: Sequence[int]) -> list[Any]:
        """Draws these frames, and forgets those before the last of them. A frame that is gone gives None."""
        frames = [_drawn(self._frames.get(index)) for index in indices]
        self._forget_before(max(indices, default=0))
        return frames

    def _is_due(self) -> bool:
        step = self._steps - self._episode_start
        if self.sampled is None:
            return True
        if self._expected_length >= LONG_EPISODE and step < self._expected_length:
            return step in sample_steps(self._expected_length, self.sampled)
        return step < LONG_EPISODE or self._steps - self.latest_index >= step / self.sampled

    def _forget_before(self, first: int) -> None:
        self._frames = {index: frame for index, frame in self._frames.items() if index >= first}


class RecordFrames(gym.Wrapper):
    """Keeps an episode's frames, for the verifier's callback to choose from.

    `capture` replaces `env.render`. It returns a frame, a tuple or dictionary of several cameras' frames, or a
    function that gives either later, so that only the frames which are scored need be drawn. An environment's
    `deferred_render` method is used as that by default.

    >>> import gymnasium as gym
    >>> env = RecordFrames(gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3))
    >>> _ = env.reset(seed=0)
    >>> for _ in range(3):
    ...     _ = env.step(0)
    >>> [frame.shape for frame in env.take_frames([0, 2])]
    [(400, 600, 3), (400, 600, 3)]
    """

    def __init__(self, env: gym.Env, capture: Callable[[], Any] | None = None) -> None:
        self._capture = _capture_of(env, capture)
        super().__init__(env)
        time_limit = env.spec.max_episode_steps if env.spec else None
        self._log = FrameLog(time_limit or 0)
        self._success: Success = None
        self._has_succeeded = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._log.end_episode()  # An outer wrapper may have ended it.
        self._has_succeeded = False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        is_first_success = not self._has_succeeded and bool(read_success(self._success, info))
        self._has_succeeded |= is_first_success
        self._log.add(self._capture, is_needed=terminated or truncated or is_first_success)
        if terminated or truncated:
            self._log.end_episode()
        return observation, reward, terminated, truncated, {**info, FRAME_INDEX: self._log.latest_index}

    def sample_frames(self, count: int, success_key: str | None) -> None:
        """From now on, draws only about `count` frames of a long episode, with its first success and its end."""
        self._log.sampled = count
        self._success = success_key

    def present_frame(self) -> Any:
        return _drawn(self._capture())

    def frames_at(self, indices: Sequence[int]) -> list[Any]:
        """The frames that steps' `info` named. Earlier ones are dropped."""
        return self._log.take(indices)

    def take_frames(self, steps: Sequence[int]) -> list[Any]:
        """The frames after these steps of the episode that ended last. Earlier ones are dropped."""
        return self._log.take([self._log.previous_episode_start + step for step in steps])


@dataclass(frozen=True)
class OnlineShaping:
    """How progress is paid while an episode runs."""

    weight: float
    shaping: str
    gamma: float
    every: int
    success: Success

    def __post_init__(self) -> None:
        check_choice("shaping", self.shaping, ("additive", "potential"))
        check_count("every", self.every)
        check_success(self.success)
        if not (math.isfinite(self.weight) and 0 <= self.gamma <= 1):
            raise ValueError(f"weight must be finite and gamma from 0 to 1, not {self.weight!r} and {self.gamma!r}")
        if self.shaping == "additive" and self.gamma == 1:
            raise ValueError('with gamma=1, shaping="additive" pays more for lingering than for success; use gamma < 1')

    def for_calling_agent(self) -> "OnlineShaping":
        """With the discount of the agent that is calling, if one is. Any other discount would pay for delay."""
        frame = inspect.currentframe()
        while frame is not None:
            caller = frame.f_locals.get("self")
            if isinstance(caller, BaseAlgorithm):
                return replace(self, gamma=getattr(caller, "gamma", self.gamma))
            frame = frame.f_back
        return self

    def bonus(self, before: float, after: float, terminated: bool, info: Info) -> float:
        if self.shaping == "potential":
            return self.weight * float(potential_rewards([before, after], self.gamma, terminated)[-1])
        if not read_success(self.success, info):
            return self.weight * after
        # An ending in success is paid for all the steps that it forgoes, or lingering near the goal would pay more.
        return self.weight / (1 - self.gamma) if terminated else self.weight


def usage_metrics(usage: Usage, mean_score: float | None) -> dict[str, float]:
    values = {"mean": mean_score, **usage.metrics()}
    return {f"verifier/{name}": float(value) for name, value in values.items() if value is not None}


class ProgressReward(gym.Wrapper):
    """Adds the verifier's progress to each step's reward as it happens. With Stable-Baselines3, prefer `add_reward`.

    The verifier sees every `every`-th frame and the last; between them progress stays where it was. `info` gains
    `env_reward` and `progress`, and the returns that are logged stay the environment's. A Stable-Baselines3 agent's
    own discount replaces `gamma`. `task` and `success` are as in `add_reward`, and `capture` as in `RecordFrames`.
    A score that cannot be read raises `VerifierError`.

    CartPole pays 1 for each step. This scripted verifier sees a quarter more progress with each frame:

    >>> import gymnasium as gym
    >>> from llmv_rl import Verifier
    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: len(prompt.frames) / 4))
    >>> env = gym.make("CartPole-v1", render_mode="rgb_array")
    >>> env = ProgressReward(env, verifier, "Balance the pole.", gamma=1.0)
    >>> _ = env.reset(seed=0)
    >>> for action in (0, 1):
    ...     _, reward, _, _, info = env.step(action)
    ...     print(reward, info["env_reward"], info["progress"])
    1.25 1.0 0.25
    1.25 1.0 0.5
    """

    def __init__(
        self,
        env: gym.Env,
        verifier: Verifier,
        task: Task,
        *,
        weight: float = 1.0,
        shaping: str = "potential",
        gamma: float = 0.99,
        every: int = 1,
        capture: Callable[[], Any] | None = None,
        success: Success = None,
    ) -> None:
        self._capture = _capture_of(env, capture)
        # Stable-Baselines3 adds a Monitor outside unless it finds one, and that would log the shaped return.
        super().__init__(env if is_wrapped(env, Monitor) else Monitor(env))
        self.online_shaping = OnlineShaping(weight, shaping, gamma, every, success)
        check_task(task)
        verifier.check_frames()
        self.verifier = verifier
        self.task = task
        self._tracker: Tracker | None = None
        self._steps: int | None = None
        self._progress = 0.0
        self._env_return = 0.0

    def use_discount(self, gamma: float) -> None:
        self.online_shaping = replace(self.online_shaping, gamma=gamma)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._tracker = None
        self._steps = 0
        self._progress = 0.0
        self._env_return = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        if self._steps is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._tracker is None:
            self._tracker = self.verifier.track(read_task(self.task, info))
            self.online_shaping = self.online_shaping.for_calling_agent()
        before = self._progress
        self._steps += 1
        if self._steps % self.online_shaping.every == 0 or terminated or truncated:
            self._progress = self._tracker.update(_drawn(self._capture()))
            info = {**info, METRICS: usage_metrics(self._tracker.usage, self._progress)}
            self._tracker.usage = Usage()
        self._env_return += float(reward)
        info = {**info, "env_reward": float(reward), "progress": self._progress, ENV_RETURN: self._env_return}
        bonus = self.online_shaping.bonus(before, self._progress, terminated, info)
        return observation, float(reward) + bonus, terminated, truncated, info


def _drawn(frame: Any) -> Any:
    return frame() if callable(frame) else frame


def _capture_of(env: gym.Env, capture: Callable[[], Any] | None) -> Callable[[], Any]:
    if not isinstance(env, gym.Env):
        raise ValueError(
            f"this wrapper takes a single Gymnasium environment, not a {type(env).__name__}. Wrap each environment "
            "before it is vectorised, or make them with Stable-Baselines3's make_vec_env and use add_reward"
        )
    if capture is not None:
        return capture
    if env.has_wrapper_attr("deferred_render"):
        return env.get_wrapper_attr("deferred_render")
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"the verifier needs frames: make the environment with render_mode='rgb_array', not {env.render_mode!r}"
        )
    return env.render
