"""DSRL-SAC on LIBERO's ketchup task, with a vision model's progress as a dense reward.

    python recipes/dsrl_libero.py --seed 3               # the gpu or cpu preset, by the hardware
    python recipes/dsrl_libero.py --seed 3 --weight 0    # the sparse baseline
    python recipes/dsrl_libero.py --evaluate RUN         # a trained agent, on more episodes or another task

Running the same command again resumes. docs/dsrl.md explains the settings and the metrics.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from llmv_rl import VerifierError
from llmv_rl.errors import needs_extra

with needs_extra("libero"):
    from llmv_recipes.dsrl.checks import checks
    from llmv_recipes.dsrl.evaluation import evaluate_run, settings_to_evaluate
    from llmv_recipes.dsrl.settings import Settings
    from llmv_recipes.dsrl.task import build_policy, build_rewards, build_task
    from llmv_recipes.dsrl.trainer import GaveUp, Stopped, Trainer
    from llmv_recipes.runs.checks import require
    from llmv_recipes.runs.console import EXIT_STATUS, StopRequest, fail, one_line_errors, say
    from llmv_recipes.runs.folder import RunFolder
    from llmv_recipes.runs.machine import avoid_cudnn_attention
    from llmv_recipes.runs.settings import Values, open_run, read_flags
    from llmv_recipes.runs.tracking import TokenBudget, open_log


def main(argv: Sequence[str] | None = None) -> int:
    flags = read_flags(Settings, argv)
    if flags["evaluate"]:
        return evaluate_again(flags["evaluate"].expanduser(), flags)
    settings, run = open_run(Settings, flags)
    with run:
        return train(settings, run)


def evaluate_again(run: Path, flags: Values) -> int:
    with one_line_errors():
        settings = settings_to_evaluate(run, flags)
        require(checks(settings, run))
        avoid_cudnn_attention()
        with contextlib.closing(build_task(settings)) as libero:
            evaluate_run(run, settings, libero, build_policy(settings, libero))
    return 0


def train(settings: Settings, run: RunFolder) -> int:
    require(checks(settings, run.path))
    avoid_cudnn_attention()
    stop = StopRequest()
    with one_line_errors():
        libero = build_task(settings)
        try:
            rewards = build_rewards(settings, libero)
        except VerifierError as error:
            fail(f"{settings.verifier.model} cannot score a frame: {error}")
        policy = build_policy(settings, libero)
        trainer = Trainer(settings, run, libero, policy, rewards, should_stop=lambda: stop.requested or budget.is_spent)
        run.start(trainer.position.step)
        budget = TokenBudget(settings.token_budget, run.metrics())

    say(f"{'Resuming' if trainer.position.step else 'Starting'} {run.path}: {libero.instruction}")
    with contextlib.closing(libero), contextlib.closing(trainer), open_log(run, settings.wandb) as log, stop:
        try:
            trainer.train(budget.counting(log))
        except Stopped:
            advice = budget.notice if budget.is_spent else "Run the same command to resume."
            say(f"Saved at step {trainer.position.step}. {advice}")
            return 0 if budget.is_spent else EXIT_STATUS
        except GaveUp as error:
            run.finish(trainer.summary() | {"gave_up": True})  # A report must count this seed, as one that failed.
            fail(f"{error}. Saved at step {trainer.position.step}; raise --give-up-after to go on")
        except VerifierError as error:
            fail(f"scoring failed: {error}. Saved at step {trainer.position.step}; rerun, or add --on-error skip")

    run.finish(trainer.summary())
    say(f"Finished. The metrics{', videos' if settings.video_stride else ''} and checkpoint are in {run.path}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(EXIT_STATUS)
