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
from llmv_rl.rewards.episodes import EpisodeRewards
from llmv_rl.trainers.sb3 import RecordFrames, VerifierCallback

from ..runs.folder import RunFolder
from ..runs.tracking import Log
from .agent import Position, new_agent, resume_agent, save_checkpoint
from .evaluation import Evaluator
from .settings import Settings
from .task import noise_space, verifiers_view

EPISODES_A_WARNING = 50
NO_SUCCESS_ADVICE = "choose a --suite and --task that the policy can do, or try --steering independent"

Row = dict[str, Any]


class Stopped(Exception):
    """The user asked for a stop, and training was at a point where it could."""


class GaveUp(Exception):
    """`--give-up-after` episodes have passed without a success."""


class NumberedEpisodes(gym.Wrapper):
    """Keeps the run's position. An episode's seeds follow from its number, so a resumed run repeats a whole one."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.position = Position()
        self.episode_steps = 0
        self._seed = seed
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
        rewards: EpisodeRewards | None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.settings = settings
        self.run = run
        self._should_stop = should_stop
        env: gym.Env = noise_space(settings, libero, policy)
        self._callback = None
        if rewards is not None:
            env = RecordFrames(env, capture=verifiers_view(settings, libero))
            self._callback = VerifierCallback(
                rewards, libero.instruction, guard=settings.guard, max_pending=settings.max_pending, wait_at_end=False
            )
        self._env = NumberedEpisodes(env, settings.seed)
        resumed = resume_agent(run.path, self._env, settings.device)
        self.agent, self.position = resumed or (new_agent(settings, self._env), Position())
        self._env.position = self.position
        self.agent.set_logger(Logger(None, []))
        if self._callback is not None:
            self._callback.prepare(self.agent)
        self._evaluator = Evaluator(settings, libero, policy, run.path, self._callback, self._stop_if_asked)
        self._has_succeeded = self.position.step > 0 and any(
            row.get("train/success") for row in run.metrics() if row["step"] <= self.position.step
        )

    def train(self, log: Log) -> None:
        """Ends with a checkpoint, also when it raises `Stopped` or `GaveUp`, or scoring fails."""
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

    def summary(self) -> Row:
        """The run's `summary.json`, from its metrics."""
        rows = self.run.metrics()
        evaluations = [row for row in rows if "eval/success" in row]

        def total(name: str) -> float:
            return sum(row.get(name, 0) for row in rows)

        # A damaged line may have taken the first evaluation with it.
        untrained = next((row for row in evaluations if "eval/base_success" in row), {})
        return {
            "policy": self.settings.policy,
            "steps": evaluations[-1]["step"],
            "episodes": max(row.get("episode", 0) for row in rows),
            "base_success": untrained.get("eval/base_success"),
            "untrained_success": untrained.get("eval/success"),
            "final_success": evaluations[-1]["eval/success"],
            "scored_episodes": int(total("verifier/episodes")),
            "skipped_episodes": int(total("verifier/failures")),
            "train_seconds": total("train/seconds"),
            "verifier_seconds": total("verifier/seconds"),
        }

    def _train(self, log: Log) -> None:
        settings, position = self.settings, self.position
        evaluated = max((row["step"] for row in self.run.metrics() if "eval/success" in row), default=-1)
        saved = position.step
        with tqdm(total=settings.max_steps, initial=position.step, desc="Training", unit="step", disable=None) as bar:
            while True:
                is_finished = position.step >= settings.max_steps
                is_hopeless = not self._has_succeeded and position.episodes >= (settings.give_up_after or np.inf)
                is_due = position.step // settings.eval_every > evaluated // settings.eval_every
                if is_due or ((is_finished or is_hopeless) and evaluated < position.step):
                    log(position.step, self._evaluate())
                    evaluated = position.step
                if is_finished:
                    return
                if is_hopeless:
                    raise GaveUp(self._no_success_yet())
                self._stop_if_asked()

                row = self._episode()
                log(position.step, row)
                self._has_succeeded |= bool(row["train/success"])
                if not self._has_succeeded and position.episodes % EPISODES_A_WARNING == 0:
                    tqdm.write(f"warning: {self._no_success_yet()}")
                bar.update(min(position.step, settings.max_steps) - bar.n)
                bar.set_postfix(recent_success=np.mean(list(self.agent.ep_success_buffer or [])[-20:]))
                if position.step - saved >= settings.save_every:
                    self._save(log)
                    saved = position.step

    def _no_success_yet(self) -> str:
        return f"none of the first {self.position.episodes} training episodes succeeded; {NO_SUCCESS_ADVICE}"

    def _episode(self) -> Row:
        started = time.perf_counter()
        set_random_seed(self._env.seeds()[1])
        # Asked for one step, SB3 plays a whole episode and then trains.
        self.agent.learn(1, self._callback, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
        assert self.agent.ep_info_buffer and self.agent.ep_success_buffer
        return {
            "episode": self.position.episodes,
            "train/success": float(self.agent.ep_success_buffer[-1]),
            "train/return": self.agent.ep_info_buffer[-1]["r"],
            "train/episode_steps": self._env.episode_steps,
            "train/seconds": time.perf_counter() - started,
            **self._take_logged(),
        }

    def _evaluate(self) -> Row:
        started = time.perf_counter()
        step = self.position.step
        if self._callback is not None:
            self._callback.wait()  # The videos use the verifier too.
        row = {}
        if step == 0:
            row = self._evaluator.base_policy()
            tqdm.write(f"Success of the {self.settings.policy_name} on Gaussian noise: {row['eval/base_success']:.0%}")
        row |= self._evaluator.actor(self.agent, step)
        when = f"after {step} steps" if step else "with the untrained actor"
        tqdm.write(f"Success {when}: {row['eval/success']:.0%}")
        if step == 0 and row["eval/base_success"] == row["eval/success"] == 0:
            tqdm.write(f"warning: the base policy never succeeded in its evaluation; {NO_SUCCESS_ADVICE}")
        # Evaluation shares the simulator, so the episode that SB3 had begun must begin again.
        assert self.agent.env is not None
        self.agent.set_env(self.agent.env, force_reset=True)
        return {**row, "eval/seconds": time.perf_counter() - started, **self._take_logged()}

    def _save(self, log: Log) -> None:
        if unlogged := self._take_logged():
            log(self.position.step, unlogged)
        save_checkpoint(self.run.path, self.agent, self.position)

    def _take_logged(self) -> Row:
        logged = dict(self.agent.logger.name_to_value)
        self.agent.logger.dump()
        return logged

    def _stop_if_asked(self) -> None:
        if self._should_stop():
            raise Stopped
