"""`--evaluate RUN`: a trained agent on more episodes or another task. The run itself is only read."""

import contextlib
import dataclasses
import json
from pathlib import Path

from llmv_envs.libero import FlowPolicy, LiberoEnv

from ..runs.console import say
from ..runs.settings import Values, evaluation_folder, settings_of_run
from .checkpoint import load_agent
from .evaluation import Evaluator
from .settings import Settings
from .simulator import steered

FORMAT_VERSION = 1
FILMED = 5
MAY_DIFFER = (
    *("suite", "task", "episode_steps", "eval_episodes", "eval_batch_size"),
    *("video_stride", "save_rollouts", "device", "assets", "output_dir"),
)


def settings_to_evaluate(run: Path, flags: Values) -> Settings:
    """The flags on top of the run's own settings, with no verifier."""
    settings = settings_of_run(Settings, run, flags, MAY_DIFFER)
    name = f"{settings.suite}-task{settings.task}-{settings.eval_episodes}x{settings.episode_steps}"
    folder = evaluation_folder(run, settings.output_dir, name)
    return dataclasses.replace(settings, weight=0, wandb=False, output_dir=str(folder))


def evaluate(run: Path, settings: Settings, libero: LiberoEnv, policy: FlowPolicy) -> None:
    assert settings.output_dir is not None
    folder, (agent, position) = Path(settings.output_dir), load_agent(run, settings.device)
    objects = steered(settings, libero, policy).observation_space
    if settings.observe == "objects" and objects != agent.observation_space:
        raise ValueError("the agent reads the objects' positions, and this task has another number of objects")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Evaluator(settings, libero, policy, None, folder / "videos", filmed=FILMED)) as evaluator:
        results = evaluator.base_policy() | evaluator.actor(agent, position.step)
    asked = {name: getattr(settings, name) for name in ("suite", "task", "eval_episodes", "episode_steps")}
    written = {"format_version": FORMAT_VERSION, "step": position.step, **asked, **results}
    (folder / "evaluation.json").write_text(json.dumps(written, indent=2) + "\n", encoding="utf-8")
    say(
        f"{libero.instruction}: the agent of step {position.step} succeeds in {results['eval/success']:.0%} of "
        f"{settings.eval_episodes} episodes, and the {settings.policy_name} alone in "
        f"{results['eval/base_success']:.0%}. See {folder}"
    )
