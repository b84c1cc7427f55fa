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
    from llmv_envs.libero import FlowPolicy, LiberoEnv
    from llmv_envs.libero.pi_zero import PiZeroPolicy
    from llmv_envs.libero.stand_in import Cloning, load_stand_in
    from llmv_recipes.dsrl.checks import checks
    from llmv_recipes.dsrl.reevaluation import evaluate, settings_to_evaluate
    from llmv_recipes.dsrl.rewards import build_rewards
    from llmv_recipes.dsrl.settings import STAND_IN, Settings
    from llmv_recipes.dsrl.simulator import open_simulator
    from llmv_recipes.dsrl.stalls import GaveUp
    from llmv_recipes.dsrl.summary import summarise
    from llmv_recipes.dsrl.trainer import Stopped, Trainer
    from llmv_recipes.runs.checks import require
    from llmv_recipes.runs.console import EXIT_STATUS, StopRequest, fail, one_line_errors, say
    from llmv_recipes.runs.folder import RunFolder
    from llmv_recipes.runs.machine import avoid_cudnn_attention
    from llmv_recipes.runs.settings import Values, open_run, read_flags
    from llmv_recipes.runs.tracking import TokenBudget, open_log


def build_task(settings: Settings) -> LiberoEnv:
    libero = open_simulator(settings)
    if settings.eval_episodes > len(libero.initial_states):
        raise ValueError(f"--eval-episodes must be at most {len(libero.initial_states)}, the task's initial states")
    libero.reset(seed=0)
    libero.render()  # a GL driver that does not work shows itself now
    return libero


def build_policy(settings: Settings, libero: LiberoEnv) -> FlowPolicy:
    if settings.policy != STAND_IN:
        return PiZeroPolicy(settings.policy, settings.device)
    say("The base policy is a small stand-in for pi-zero, cloned from scripted demonstrations on first use.")
    faults = settings.stand_in_shortfall, settings.stand_in_spread, settings.stand_in_too_high
    return load_stand_in(libero, Cloning(settings.stand_in_demonstrations, settings.stand_in_updates, *faults))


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
            evaluate(run, settings, libero, build_policy(settings, libero))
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
            fail(f"{error}. Saved at step {trainer.position.step}; raise --give-up-after to go on")
        except VerifierError as error:
            fail(f"scoring failed: {error}. Saved at step {trainer.position.step}; rerun, or add --on-error skip")

    run.finish(summarise(run, settings))
    say(f"Finished. The metrics, videos and checkpoint are in {run.path}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(EXIT_STATUS)
