"""The training loop: an episode, its updates, and now and then an evaluation and a checkpoint."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import set_random_seed
from tqdm import tqdm

from llmv_envs.libero import FlowPolicy, LiberoEnv
from llmv_rl import RewardModel
from llmv_rl.trainers.sb3 import RecordFrames, VerifierCallback, VerifierDictReplayBuffer
from llmv_rl.trainers.sb3_buffer import CompactDictReplayBuffer

from ..runs.folder import RunFolder
from ..runs.tracking import Log
from .checkpoint import Position, load_checkpoint, save_checkpoint
from .evaluation import Evaluator
from .networks import DsrlPolicy, Encoder
from .rewards import verifiers_view
from .sac import DsrlSAC
from .settings import Settings
from .simulator import steered
from .stalls import SuccessWatch


class Stopped(Exception):
    """The user asked for a stop, and training was at a point where it could."""


class NumberedEpisodes(gym.Wrapper):
    """Keeps the run's position. An episode's seeds follow from its number, so a resumed run repeats a whole one."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.position, self.episode_steps, self._seed = Position(), 0, seed
        self._first_step = 0

    def seeds(self) -> list[int]:
        """One for the scene and one for the learner."""
        return np.random.SeedSequence([self._seed, self.position.episodes]).generate_state(2).tolist()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._first_step = self.position.step
        return self.env.reset(seed=self.seeds()[0], options=options)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.episode_steps = info["env_steps"]
        self.position.step = self._first_step + self.episode_steps
        self.position.episodes += terminated or truncated
        return observation, reward, terminated, truncated, info


class Trainer:
    """Picks up from `run`'s checkpoint if it has one. Without `rewards` it trains on the sparse reward alone."""

    def __init__(
        self,
        settings: Settings,
        run: RunFolder,
        libero: LiberoEnv,
        policy: FlowPolicy,
        rewards: RewardModel | None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.settings, self.run, self._should_stop = settings, run, should_stop
        self._evaluator = Evaluator(settings, libero, policy, rewards, run.path / "videos", self._stop_if_asked)
        env: gym.Env = steered(settings, libero, policy)
        self._scorer = None
        self._shapes_failures = rewards is not None and not rewards.episodes.successful_only
        if rewards is not None:
            env = RecordFrames(env, capture=verifiers_view(settings, libero))
            self._scorer = VerifierCallback(
                rewards, libero.instruction, max_pending=settings.max_pending, wait_at_end=False
            )
        self._env = NumberedEpisodes(env, settings.seed)
        resumed = load_checkpoint(run.path, self._env, settings.device)
        self.agent, self.position = resumed or (self._new_agent(), Position())
        self._env.position = self.position
        self.agent.set_logger(Logger(None, []))

    def train(self, log: Log) -> None:
        """Ends with a checkpoint, also when it raises `Stopped` or scoring fails."""
        try:
            self._train(log)
        except Exception:
            # Not on KeyboardInterrupt, a second Ctrl-C, which may land in the middle of an update.
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                self._save(log)
            raise
        self._save(log)

    def close(self) -> None:
        self._evaluator.close()

    def _train(self, log: Log) -> None:
        settings, position = self.settings, self.position
        evaluated = max((row["step"] for row in self.run.metrics() if "eval/success" in row), default=-1)
        saved = position.step
        watch = SuccessWatch(settings.give_up_after, self._shapes_failures, self.run.metrics())

        def record(row: dict[str, Any]) -> None:
            log(position.step, row)
            if warning := watch.warning(row):
                tqdm.write(f"warning: {warning}")

        with tqdm(total=settings.max_steps, initial=position.step, desc="Training", unit="step", disable=None) as bar:
            while True:
                finished = position.step >= settings.max_steps
                due = position.step // settings.eval_every > evaluated // settings.eval_every
                if due or (finished and evaluated < position.step):
                    record(self._evaluate())
                    evaluated = position.step
                if finished:
                    return
                self._stop_if_asked()
                watch.stop_if_hopeless()
                record(self._episode())
                bar.update(min(position.step, settings.max_steps) - bar.n)
                bar.set_postfix(recent_success=np.mean(list(self.agent.ep_success_buffer or [])[-20:]))
                if position.step - saved >= settings.save_every:
                    self._save(log)
                    saved = position.step

    def _episode(self) -> dict[str, Any]:
        started = time.perf_counter()
        set_random_seed(self._env.seeds()[1])
        # Asked for one step, SB3 plays a whole episode and then trains.
        self.agent.learn(1, self._scorer, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
        assert self.agent.ep_info_buffer and self.agent.ep_success_buffer
        return {
            "episode": self.position.episodes,
            "train/success": float(self.agent.ep_success_buffer[-1]),
            "train/return": self.agent.ep_info_buffer[-1]["r"],
            "train/episode_steps": self._env.episode_steps,
            "train/seconds": time.perf_counter() - started,
            **self._take_logged(),
        }

    def _evaluate(self) -> dict[str, Any]:
        started, step = time.perf_counter(), self.position.step
        if self._scorer is not None:
            self._scorer.wait()  # the videos use the verifier too
        row = {} if step else self._evaluator.base_policy()
        if row:
            tqdm.write(f"Success of the {self.settings.policy_name} on Gaussian noise: {row['eval/base_success']:.0%}")
        row |= self._evaluator.actor(self.agent, step)
        when = f"after {step} steps" if step else "with the untrained actor"
        tqdm.write(f"Success {when}: {row['eval/success']:.0%}")
        # Evaluation shares the simulator, so the episode that SB3 had begun must begin again.
        assert self.agent.env is not None
        self.agent.set_env(self.agent.env, force_reset=True)
        return {**row, "eval/seconds": time.perf_counter() - started, **self._take_logged()}

    def _save(self, log: Log) -> None:
        if unlogged := self._take_logged():
            log(self.position.step, unlogged)
        save_checkpoint(self.run.path, self.agent, self.position)

    def _take_logged(self) -> dict[str, Any]:
        logged = dict(self.agent.logger.name_to_value)
        self.agent.logger.dump()
        return logged

    def _stop_if_asked(self) -> None:
        if self._should_stop():
            raise Stopped

    def _new_agent(self) -> DsrlSAC:
        settings = self.settings
        return DsrlSAC(
            DsrlPolicy,
            self._env,
            learning_rate=settings.critic_learning_rate,
            actor_learning_rate=settings.actor_learning_rate,
            updates_per_transition=settings.updates_per_transition,
            learning_starts=settings.warm_up,
            batch_size=settings.batch_size,
            buffer_size=settings.buffer_size,
            replay_buffer_class=CompactDictReplayBuffer if self._scorer is None else VerifierDictReplayBuffer,
            gamma=settings.gamma,
            tau=settings.tau,
            ent_coef=f"auto_{settings.temperature}",
            target_entropy=-gym.spaces.flatdim(self._env.action_space) / 2,
            policy_kwargs={
                "net_arch": [128] * 3,
                "n_critics": settings.critics,
                "features_extractor_class": Encoder,
                "optimizer_kwargs": {"fused": True},
            },
            seed=settings.seed,
            device=settings.device,
        )
