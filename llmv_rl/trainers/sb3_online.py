"""Progress that is paid as it happens, for a whole Stable-Baselines3 `VecEnv`, and the logging of its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from ..rewards import merge_logged
from ..trajectory import Attempt, Step, as_step
from ..verifier import Verifier
from .gym_wrapper import ENV_RETURN, METRICS, Info, OnlineShaping, Success, Task, check_task, read_task, usage_metrics
from .sb3_episodes import frames_of


@dataclass
class _Episode:
    steps: int = 0
    progress: float = 0.0
    env_return: float = 0.0
    shown: tuple[Step, ...] = ()


class VecProgressReward(VecEnvWrapper):
    """`ProgressReward` for a whole `VecEnv`: one model scores all its environments, in one batch a step."""

    def __init__(
        self,
        venv: VecEnv,
        verifier: Verifier,
        task: Task,
        *,
        weight: float = 1.0,
        shaping: str = "potential",
        gamma: float = 0.99,
        every: int = 1,
        success: Success = None,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise ValueError(f"VecProgressReward takes a VecEnv, such as make_vec_env's, not a {type(venv).__name__}")
        super().__init__(venv)
        self.online_shaping = OnlineShaping(weight, shaping, gamma, every, success)
        check_task(task)
        verifier.check_frames()
        self._verifier = verifier
        self._task = task
        self._frames = frames_of(venv)
        self._episodes = [_Episode() for _ in range(self.num_envs)]

    def use_discount(self, gamma: float) -> None:
        self.online_shaping = replace(self.online_shaping, gamma=gamma)

    def reset(self) -> VecEnvObs:
        self.online_shaping = self.online_shaping.for_calling_agent()
        self._episodes = [_Episode() for _ in range(self.num_envs)]
        observations = self.venv.reset()
        self._frames.restart()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, env_rewards, dones, env_infos = self.venv.step_wait()
        infos = [dict(info) for info in env_infos]
        before = [episode.progress for episode in self._episodes]
        self._update_progress(dones, infos)
        rewards = env_rewards.astype(np.float32)
        for index, info in enumerate(infos):
            episode = self._episodes[index]
            episode.env_return += float(env_rewards[index])
            info.update(env_reward=float(env_rewards[index]), progress=episode.progress)
            info[ENV_RETURN] = episode.env_return
            terminated = dones[index] and not info.get("TimeLimit.truncated", False)
            rewards[index] += self.online_shaping.bonus(before[index], episode.progress, terminated, info)
            if dones[index]:
                self._episodes[index] = _Episode()
        return observations, rewards, dones, infos

    def _update_progress(self, dones: np.ndarray, infos: list[Info]) -> None:
        frame_indices = self._frames.latest_indices(dones, infos, [None] * self.num_envs)
        attempts = {}
        for index, episode in enumerate(self._episodes):
            episode.steps += 1
            if episode.steps % self.online_shaping.every == 0 or dones[index]:
                [frame] = self._frames.take(index, [frame_indices[index]])
                episode.shown += (as_step(frame),)
                attempts[index] = Attempt(read_task(self._task, infos[index]), episode.shown)
        if not attempts:
            return
        answers = self._verifier.score_groups([[attempt] for attempt in attempts.values()], "progress")
        for index, answer in zip(attempts, answers, strict=True):
            self._episodes[index].progress = float(answer.values[0])
            infos[index][METRICS] = usage_metrics(answer.usage, answer.values[0])


class MergedLog:
    """Counts add up, the error bound is the largest and the rest are averaged, until the logger next writes."""

    def __init__(self) -> None:
        self._unwritten: dict[str, list[float]] = {}

    def record(self, logger: Logger, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name not in logger.name_to_value:
                self._unwritten[name] = []
            self._unwritten.setdefault(name, []).append(value)
            logger.record(name, merge_logged(name, self._unwritten[name], add_counts=True))


class ProgressCallback(BaseCallback):
    """Logs the verifier's metrics from `ProgressReward` or `VecProgressReward`, and gives them the agent's discount."""

    def __init__(self) -> None:
        super().__init__()
        self._log = MergedLog()

    def _on_training_start(self) -> None:
        gamma = self.model.gamma  # type: ignore[attr-defined]
        if wrapper := unwrap_vec_wrapper(self.training_env, VecProgressReward):
            wrapper.use_discount(gamma)
        elif self.training_env.has_attr("use_discount"):
            self.training_env.env_method("use_discount", gamma)
        else:
            raise ValueError("ProgressCallback needs an environment in ProgressReward or VecProgressReward")

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            self._log.record(self.logger, info.get(METRICS, {}))
            if "episode" in info and ENV_RETURN in info:  # A Monitor outside the wrapper has counted the bonus too.
                info["episode"]["r"] = info[ENV_RETURN]
        return True
