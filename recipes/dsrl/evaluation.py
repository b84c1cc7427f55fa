"""Success from LIBERO's fixed initial states, on which training never starts."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from llmv_envs.libero import FlowPolicy, LiberoEnv
from llmv_envs.libero.noise_space import step_together
from llmv_rl import RewardModel, Trajectory
from llmv_rl.rewards.shaping import sample_steps
from llmv_rl.trainers.gym_wrapper import RecordFrames

from .rewards import verifiers_view
from .rollouts import save_rollout
from .sac import DsrlSAC
from .settings import Settings
from .simulator import open_simulator, steered
from .video import write_video

ChooseNoise = Callable[[dict[str, np.ndarray]], np.ndarray]


class _Lane:
    """A simulator that plays one episode at a time, and remembers its frames."""

    def __init__(self, settings: Settings, libero: LiberoEnv, policy: FlowPolicy, gauged: bool) -> None:
        self.libero, self.recorder = libero, RecordFrames(libero, capture=libero.deferred_render)
        self.gauges = RecordFrames(self.recorder, capture=verifiers_view(settings, libero)) if gauged else None
        self.env = steered(settings, self.gauges or self.recorder, policy)

    def begin(self, initial_state: int) -> None:
        self.initial_state = initial_state
        self.observation, _ = self.env.reset(options={"initial_state": initial_state})


class Evaluator:
    """Each evaluation films its first `filmed` episodes into `videos`. `between_episodes` may raise to abandon it."""

    def __init__(
        self,
        settings: Settings,
        libero: LiberoEnv,
        policy: FlowPolicy,
        rewards: RewardModel | None,
        videos: Path,
        between_episodes: Callable[[], None] = lambda: None,
        filmed: int = 1,
    ) -> None:
        self._settings, self._libero, self._policy, self._rewards = settings, libero, policy, rewards
        self._videos, self._between_episodes, self._filmed = videos, between_episodes, filmed
        gauged = rewards is not None and not settings.has_model
        more = [open_simulator(settings) for _ in range(min(settings.eval_batch_size, settings.eval_episodes) - 1)]
        self._lanes = [_Lane(settings, each, policy, gauged) for each in (libero, *more)]

    def close(self) -> None:
        """The first simulator is the caller's."""
        for lane in self._lanes[1:]:
            lane.libero.close()

    def base_policy(self) -> dict[str, float]:
        """The frozen policy as it is meant to be run, on fresh Gaussian noise at every step of its horizon."""
        rng, shape = np.random.default_rng(self._settings.seed), (self._policy.horizon, self._policy.noise_dim)
        success, steps = self._play(lambda _: rng.standard_normal(shape), "base")
        return {"eval/base_success": success, "eval/base_episode_steps": steps}

    def actor(self, agent: DsrlSAC, step: int) -> dict[str, float]:
        """The policy steered by the actor's most likely noise."""
        success, steps = self._play(lambda seen: agent.predict(seen, deterministic=True)[0], f"step-{step}")
        return {"eval/success": success, "eval/episode_steps": steps}

    def _play(self, choose_noise: ChooseNoise, name: str) -> tuple[float, float]:
        count, outcomes = self._settings.eval_episodes, []
        waiting, idle, playing = list(range(count)), list(self._lanes), list[_Lane]()
        with tqdm(total=count, desc=f"Evaluating {name}", leave=False, disable=None) as bar:
            while waiting or playing:
                while waiting and idle:
                    self._between_episodes()
                    playing.append(idle.pop(0))
                    playing[-1].begin(waiting.pop(0))
                noises = [choose_noise(lane.observation) for lane in playing]
                for lane, step in zip(playing, step_together([lane.env for lane in playing], noises), strict=True):
                    lane.observation, _, terminated, truncated, info = step
                    if terminated or truncated:
                        outcomes.append((info["is_success"], info["env_steps"]))
                        self._keep(lane, name, *outcomes[-1])
                        idle.append(lane)
                        bar.update()
                playing = [lane for lane in playing if lane not in idle]
        success, steps = np.mean(outcomes, axis=0)
        return float(success), float(steps)

    def _keep(self, lane: _Lane, name: str, success: bool, length: int) -> None:
        stride, task, index = self._settings.video_stride, self._libero.instruction, lane.initial_state
        filmed = range(length, 0, -stride)[::-1] if index < self._filmed and stride else range(0)
        sampled = (sample_steps(length, self._settings.frames) + 1).tolist() if self._settings.save_rollouts else []
        if not (wanted := sorted({*filmed, *sampled})):
            return
        frames = dict(zip(wanted, lane.recorder.take_frames([step - 1 for step in wanted]), strict=True))
        if sampled:
            save_rollout(self._videos.parent, name, index, task, [frames[step] for step in sampled], success)
        if filmed:
            self._film(
                lane, f"{name}-state-{index}" if index else name, success, filmed, [frames[step] for step in filmed]
            )

    def _film(self, lane: _Lane, name: str, success: bool, steps: range, frames: list[np.ndarray]) -> None:
        progress = None
        if self._rewards is not None:
            # With no verdict given, a failed episode is scored too.
            seen = frames if lane.gauges is None else lane.gauges.take_frames([step - 1 for step in steps])
            [result] = self._rewards.evaluate([[Trajectory(self._libero.instruction, seen)]])
            progress = result.progress[0]
        judge = "" if lane.gauges is None else f"{self._settings.verifier.model} verifier, "
        title = f"{self._settings.policy_name}, {judge}{name}: {'success' if success else 'failure'}"
        fps = self._libero.metadata["render_fps"] / steps.step
        write_video(self._videos / f"{name}.mp4", steps, frames, progress, title, fps)
