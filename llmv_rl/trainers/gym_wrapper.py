"""Gymnasium wrappers: one keeps frames to be scored afterwards, the other pays progress as it happens."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import check_choice, check_count, needs_extra
from ..rewards.episodes import potential_rewards
from ..usage import Usage
from ..verifier import Tracker, Verifier

with needs_extra("sb3"):
    import gymnasium as gym

__all__ = ["ProgressReward", "RecordFrames"]

FRAME_INDEX, METRICS = "llmv_frame_index", "llmv_metrics"


class RecordFrames(gym.Wrapper):
    """Keeps the frame after each step until its episode ends, for `VerifierCallback` to choose from.

    `capture` replaces `env.render`. It returns a frame, a tuple or dictionary of several cameras' frames, or a
    function that gives either later, so that only the frames which are scored need be drawn.

    >>> import gymnasium as gym
    >>> env = RecordFrames(gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3))
    >>> _ = env.reset(seed=0)
    >>> for _ in range(3):
    ...     _ = env.step(0)
    >>> [frame.shape for frame in env.take_frames([0, 2])]  # as the callback does when an episode ends
    [(400, 600, 3), (400, 600, 3)]
    """

    def __init__(self, env: gym.Env, capture: Callable[[], Any] | None = None) -> None:
        super().__init__(env)
        self._capture = _capture_of(env, capture)
        self._running: list[Any] = []
        self._ended: list[Any] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._end_episode()  # an outer wrapper may have ended it
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, FRAME_INDEX: len(self._running)}
        frame = self._capture()
        self._running.append(frame if callable(frame) else copy.deepcopy(frame))  # render buffers get reused
        if terminated or truncated:
            self._end_episode()
        return observation, reward, terminated, truncated, info

    def present_frame(self) -> Any:
        return _drawn(self._capture())

    def latest_frame(self) -> Any:
        """The frame after the last step, even if the environment has been reset since."""
        return _drawn((self._running or self._ended)[-1])

    def take_frames(self, indices: Sequence[int]) -> list[Any]:
        """These frames of the episode that ended last. The others are dropped."""
        ended, self._ended = self._ended, []
        return [_drawn(ended[index]) for index in indices]

    def _end_episode(self) -> None:
        if self._running:
            self._ended, self._running = self._running, []


@dataclass(frozen=True)
class OnlineShaping:
    """How progress is paid while an episode runs."""

    weight: float
    shaping: str
    gamma: float
    every: int

    def __post_init__(self) -> None:
        check_choice("shaping", self.shaping, ("additive", "potential"))
        check_count("every", self.every)
        if not (math.isfinite(self.weight) and 0 <= self.gamma <= 1):
            raise ValueError(f"weight must be finite and gamma from 0 to 1, not {self.weight!r} and {self.gamma!r}")

    def bonus(self, before: float, after: float, terminated: bool) -> float:
        if self.shaping == "additive":
            return self.weight * after
        return self.weight * float(potential_rewards([before, after], self.gamma, terminated)[-1])


def step_metrics(progress: float, usage: Usage) -> dict[str, float]:
    values = {"mean": progress, **usage.metrics()}
    return {f"verifier/{name}": float(value) for name, value in values.items() if value is not None}


class ProgressReward(gym.Wrapper):
    """Adds the verifier's progress to each step's reward, for algorithms that keep no replay buffer.

    The verifier sees every `every`-th frame and the last; between them progress stays where it was. `info` gains
    `env_reward` and `progress`. Wrap a `Monitor`, not the other way round, so that logged returns are not shaped.
    `capture` replaces `env.render`, as in `RecordFrames`. A score that cannot be read raises `VerifierError`.

    CartPole pays 1 for each step. This scripted verifier sees a quarter more progress with each frame:

    >>> import gymnasium as gym
    >>> from llmv_rl import Verifier
    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: len(prompt.frames) / 4), criteria="robot")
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
        task: str,
        *,
        weight: float = 1.0,
        shaping: str = "potential",
        gamma: float = 0.99,
        every: int = 1,
        capture: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(env)
        OnlineShaping(weight, shaping, gamma, every)
        self._capture = _capture_of(env, capture)
        verifier.check_frames()
        self.verifier, self.task = verifier, task
        self.weight, self.shaping, self.gamma, self.every = weight, shaping, gamma, every
        self._tracker: Tracker | None = None
        self._steps, self._progress = 0, 0.0

    @property
    def online_shaping(self) -> OnlineShaping:
        return OnlineShaping(self.weight, self.shaping, self.gamma, self.every)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._tracker = self.verifier.track(self.task)
        self._steps, self._progress = 0, 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._tracker is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        observation, reward, terminated, truncated, info = self.env.step(action)
        before = self._progress
        self._steps += 1
        if self._steps % self.every == 0 or terminated or truncated:
            self._progress = self._tracker.update(_drawn(self._capture()))
            info = {**info, METRICS: step_metrics(self._progress, self._tracker.usage)}
            self._tracker.usage = Usage()
        info = {**info, "env_reward": float(reward), "progress": self._progress}
        bonus = self.online_shaping.bonus(before, self._progress, terminated)
        return observation, float(reward) + bonus, terminated, truncated, info


def _drawn(frame: Any) -> Any:
    return frame() if callable(frame) else frame


def _capture_of(env: gym.Env, capture: Callable[[], Any] | None) -> Callable[[], Any]:
    if capture is None and env.render_mode != "rgb_array":
        raise ValueError(
            f"the verifier needs frames: make the environment with render_mode='rgb_array', not {env.render_mode!r}"
        )
    return capture or env.render
