"""Success from LIBERO's fixed initial states, on which training never starts, with videos of some episodes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from llmv_envs.libero import FlowPolicy, LiberoEnv
from llmv_envs.libero.noise_space import step_together
from llmv_rl.files import write_json
from llmv_rl.rewards.episodes import Recording
from llmv_rl.rewards.shaping import sample_steps
from llmv_rl.trainers.sb3 import RecordFrames, VerifierCallback
from llmv_rl.trainers.sb3_episodes import save_episode

from ..runs.console import say
from ..runs.settings import Values, evaluation_folder, settings_of_run
from .agent import DsrlSAC, load_actor
from .settings import Settings
from .task import noise_space, open_simulator, verifiers_view

FORMAT_VERSION = 1
# The settings that `--evaluate` may change, and how many of its episodes it films.
MAY_DIFFER = (
    *("suite", "task", "episode_steps", "eval_episodes", "eval_batch_size"),
    *("video_stride", "save_rollouts", "device", "assets", "output_dir"),
)
FILMED = 5
VIDEO_SIDE, VIDEO_DPI = 320, 80

ChooseNoise = Callable[[dict[str, np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class _Query:
    """One step of the agent, which is one query of the base policy."""

    simulator_steps: int
    reward: float
    success: bool
    verifiers_frame: Callable[[], Any] | None


class _EvalEnv:
    """A simulator that plays one episode at a time, and remembers it."""

    def __init__(self, settings: Settings, libero: LiberoEnv, policy: FlowPolicy) -> None:
        self.libero = libero
        self.recorder = RecordFrames(libero)
        self.env = noise_space(settings, self.recorder, policy)
        self._capture = verifiers_view(settings, libero) if settings.weight else lambda: None

    def begin(self, initial_state: int) -> None:
        self.initial_state = initial_state
        self.queries: list[_Query] = []
        self.observation, _ = self.env.reset(options={"initial_state": initial_state})

    def follow(self, observation: dict[str, np.ndarray], reward: float, info: dict[str, Any]) -> None:
        self.observation = observation
        self.queries.append(_Query(info["env_steps"], reward, info["is_success"], self._capture()))


class Evaluator:
    """Each evaluation films its first `filmed` episodes. `between_episodes` may raise to abandon it.

    The videos show the reward that `callback` would pay for the episode at that point of training.
    """

    def __init__(
        self,
        settings: Settings,
        libero: LiberoEnv,
        policy: FlowPolicy,
        folder: Path,
        callback: VerifierCallback | None = None,
        between_episodes: Callable[[], None] = lambda: None,
        filmed: int = 1,
    ) -> None:
        self._settings = settings
        self._policy = policy
        self._folder = folder
        self._callback = callback
        self._between_episodes = between_episodes
        self._filmed = filmed
        more = [open_simulator(settings) for _ in range(min(settings.eval_batch_size, settings.eval_episodes) - 1)]
        self._envs = [_EvalEnv(settings, simulator, policy) for simulator in (libero, *more)]

    def close(self) -> None:
        """Closes all the simulators but the first, which is the caller's."""
        for env in self._envs[1:]:
            env.libero.close()

    def base_policy(self) -> dict[str, float]:
        """Evaluates the frozen policy as it is meant to be run, on fresh Gaussian noise at every step."""
        rng = np.random.default_rng(self._settings.seed)
        shape = (self._policy.horizon, self._policy.noise_dim)
        success, steps = self._play(lambda _: rng.standard_normal(shape), "base")
        return {"eval/base_success": success, "eval/base_episode_steps": steps}

    def actor(self, agent: DsrlSAC, step: int) -> dict[str, float]:
        """Evaluates the policy as it is steered by the actor's most likely noise."""
        success, steps = self._play(lambda seen: agent.predict(seen, deterministic=True)[0], f"step-{step}")
        return {"eval/success": success, "eval/episode_steps": steps}

    def _play(self, choose_noise: ChooseNoise, name: str) -> tuple[float, float]:
        """The success rate and the mean length of the episodes."""
        waiting = list(range(self._settings.eval_episodes))
        idle = list(self._envs)
        playing: list[_EvalEnv] = []
        endings: list[_Query] = []
        with tqdm(total=len(waiting), desc=f"Evaluating {name}", leave=False, disable=None) as bar:
            while waiting or playing:
                while waiting and idle:
                    self._between_episodes()
                    playing.append(idle.pop(0))
                    playing[-1].begin(waiting.pop(0))
                noises = [choose_noise(env.observation) for env in playing]
                steps = step_together([env.env for env in playing], noises)
                for env, (observation, reward, terminated, truncated, info) in zip(playing, steps, strict=True):
                    env.follow(observation, reward, info)
                    if terminated or truncated:
                        endings.append(env.queries[-1])
                        self._save_episode(env, name)
                        idle.append(env)
                        bar.update()
                playing = [env for env in playing if env not in idle]
        success_rate = np.mean([ending.success for ending in endings])
        return float(success_rate), float(np.mean([ending.simulator_steps for ending in endings]))

    def _save_episode(self, env: _EvalEnv, name: str) -> None:
        settings, ending = self._settings, env.queries[-1]
        filmed, sampled = [], []
        if settings.video_stride and env.initial_state < self._filmed:
            filmed = sorted(range(ending.simulator_steps - 1, -1, -settings.video_stride))
        if settings.save_rollouts:
            sampled = sample_steps(ending.simulator_steps, settings.frames).tolist()
        wanted = sorted({*filmed, *sampled})
        frames = dict(zip(wanted, env.recorder.take_frames(wanted), strict=True))

        if sampled:
            recording = Recording(env.libero.instruction, [ending.success], frames={s: frames[s] for s in sampled})
            # Episodes from one initial state form a group, so the audit compares them with each other.
            save_episode(self._folder, recording, env.initial_state, f"{name}-state-{env.initial_state}")
        if filmed:
            name = f"{name}-state-{env.initial_state}" if env.initial_state else name
            judge = f"{settings.verifier.model} verifier, " if self._callback and not settings.has_model else ""
            title = f"{settings.policy_name}, {judge}\n{name}: {'success' if ending.success else 'failure'}"
            figure = _plot_rewards(env.queries, self._bonus(env), title)
            fps = env.libero.metadata["render_fps"] / settings.video_stride
            _write_video(self._folder / "videos" / f"{name}.mp4", {s + 1: frames[s] for s in filmed}, figure, fps)

    def _bonus(self, env: _EvalEnv) -> np.ndarray:
        """The bonus that training would pay now for each query of the episode."""
        if self._callback is None:
            return np.zeros(len(env.queries))
        rewards = self._callback.rewards
        step_weight, success_weight = self._callback.weights
        verdicts: list[bool | None] = [query.success for query in env.queries]
        recording = Recording(env.libero.instruction, verdicts, terminated=env.queries[-1].success)
        if step_weight:
            recording.to_score = rewards.steps_to_score(recording, sample_steps(len(verdicts), rewards.frames).tolist())
        for step in recording.to_score:
            draw = env.queries[step].verifiers_frame
            assert draw is not None
            recording.frames[step] = draw()
        [result] = rewards.score([recording])
        return result.paid(step_weight, success_weight)


def _plot_rewards(queries: Sequence[_Query], bonus: np.ndarray, title: str) -> Figure:
    edges = [0, *(query.simulator_steps for query in queries)]
    env_rewards = np.array([query.reward for query in queries])
    figure = Figure(figsize=(VIDEO_SIDE / VIDEO_DPI, VIDEO_SIDE / VIDEO_DPI), dpi=VIDEO_DPI)
    axes = figure.add_axes((0.18, 0.13, 0.78, 0.74))
    axes.stairs(env_rewards, edges, baseline=None, color="black", linestyle=":", label="from the environment")
    axes.stairs(env_rewards + bonus, edges, baseline=None, color="tab:blue", linewidth=2, label="paid")
    axes.set_yscale("symlog", linthresh=1)  # The bonus for a success dwarfs the others.
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(0, edges[-1]), xlabel="simulator step", ylabel="reward for each query")
    axes.set_ylim(min(-1.1, 1.1 * (env_rewards + bonus).min()), max(1.1, 1.5 * (env_rewards + bonus).max()))
    axes.set_title(title, fontsize=10)
    axes.legend(loc="upper left", fontsize=9)
    return figure


def _write_video(path: Path, frames: dict[int, np.ndarray], figure: Figure, fps: float) -> None:
    """Writes each step's frame beside the figure, on which a line marks the step."""
    canvas = FigureCanvasAgg(figure)
    now = figure.axes[0].axvline(0, color="gray")
    pictures = []
    for step, frame in frames.items():
        now.set_xdata([step, step])
        canvas.draw()
        scene = np.asarray(Image.fromarray(frame).resize((VIDEO_SIDE, VIDEO_SIDE)))
        pictures.append(np.hstack([scene, np.asarray(canvas.buffer_rgba())[..., :3]]))
    path.parent.mkdir(exist_ok=True)
    imageio.mimwrite(path, pictures, fps=fps)


def settings_to_evaluate(run: Path, flags: Values) -> Settings:
    """The settings of `--evaluate RUN`: the flags on top of the run's own, with no verifier."""
    settings = settings_of_run(Settings, run, flags, MAY_DIFFER)
    name = f"{settings.suite}-task{settings.task}-{settings.eval_episodes}x{settings.episode_steps}"
    folder = evaluation_folder(run, settings.output_dir, name)
    return replace(settings, weight=0, wandb=False, output_dir=str(folder))


def evaluate_run(run: Path, settings: Settings, libero: LiberoEnv, policy: FlowPolicy) -> None:
    """Plays a trained agent and the base policy, and writes `evaluation.json`. The run itself is only read."""
    assert settings.output_dir is not None
    folder = Path(settings.output_dir)
    agent, position = load_actor(run, settings, noise_space(settings, libero, policy))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Evaluator(settings, libero, policy, folder, filmed=FILMED)) as evaluator:
        results = evaluator.base_policy() | evaluator.actor(agent, position.step)
    asked = {name: getattr(settings, name) for name in ("suite", "task", "eval_episodes", "episode_steps")}
    write_json(folder / "evaluation.json", {"format_version": FORMAT_VERSION, "step": position.step} | asked | results)
    say(
        f"{libero.instruction}: the agent of step {position.step} succeeds in {results['eval/success']:.0%} of "
        f"{settings.eval_episodes} episodes, and the {settings.policy_name} alone in "
        f"{results['eval/base_success']:.0%}. See {folder}"
    )
