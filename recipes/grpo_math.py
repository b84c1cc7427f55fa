"""GRPO on maths problems with verifier rewards: `accelerate launch recipes/grpo_math.py [--preset P]`."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from llmv_rl import VerifierError
from llmv_rl.errors import needs_extra

with needs_extra("grpo"):
    from llmv_recipes.grpo.checks import checks
    from llmv_recipes.grpo.data import load_data
    from llmv_recipes.grpo.evaluation import Evaluator
    from llmv_recipes.grpo.monitor import Monitor, latest_checkpoint
    from llmv_recipes.grpo.policy import load_policy, load_tokenizer, use_the_cores
    from llmv_recipes.grpo.reevaluation import evaluate_again
    from llmv_recipes.grpo.rewards import build_rewards, load_verifier, restore_hacking_watch
    from llmv_recipes.grpo.rollouts import RolloutWriter
    from llmv_recipes.grpo.settings import GrpoSettings
    from llmv_recipes.grpo.trainer import build_trainer, verifier_among
    from llmv_recipes.runs.checks import require
    from llmv_recipes.runs.console import EXIT_STATUS, StopRequest, fail, one_line_errors, say
    from llmv_recipes.runs.folder import RunFolder
    from llmv_recipes.runs.machine import avoid_cudnn_attention
    from llmv_recipes.runs.settings import open_run, read_flags
    from llmv_recipes.runs.tracking import TokenBudget, open_log


def main(argv: Sequence[str] | None = None) -> None:
    flags = read_flags(GrpoSettings, argv)
    if flags["evaluate"]:
        avoid_cudnn_attention()
        return evaluate_again(flags["evaluate"].expanduser(), flags)
    settings, run = open_run(GrpoSettings, flags)
    with run:
        train(settings, run)


def train(settings: GrpoSettings, run: RunFolder) -> None:
    started = time.perf_counter()
    # Everything that can be checked without a model is checked first.
    with one_line_errors():
        checkpoint, step = latest_checkpoint(run.path)
        finished = any(map(settings.ends_at, [{"step": step}, *(row for row in run.metrics() if row["step"] == step)]))
        if finished and (summary := run.summary()):
            limit = "--max-steps" if step >= settings.max_steps else "--stop-at"
            say(f"This run has already finished {step} steps; raise {limit} to go on.")
            return report(summary, run)
        budget = TokenBudget(settings.token_budget, [row for row in run.metrics() if row["step"] <= step])
        if budget.is_spent and not finished:
            fail(budget.notice)
        require(checks(settings, run.path))
        tokenizer = load_tokenizer(settings)
        train_problems, eval_problems = load_data(settings, tokenizer)
        use_the_cores(settings)
        avoid_cudnn_attention()
        verifier = load_verifier(settings)  # A wrong name, address or key should not wait for the policy's weights.
        policy = load_policy(settings)
        rewards = build_rewards(settings, policy, tokenizer, verifier)
        run.start(step)
        restore_hacking_watch(rewards, run.metrics())
        trainer = build_trainer(settings, run.path, step, policy, tokenizer, rewards, train_problems)

    writer = RolloutWriter(run.path, step, settings.label_kind) if settings.save_rollouts else None
    if writer:
        writer.observe(trainer, verifier_among(rewards))
    save = partial(writer.add, "eval") if writer else None
    evaluate = Evaluator(trainer, eval_problems, settings, verifier_among(rewards), save)

    say(f"Resuming {run.path} from step {step}." if checkpoint else f"Writing to {run.path}.")
    with open_log(run, settings.wandb) as log, StopRequest() as stop:
        monitor = Monitor(settings, budget.counting(log), lambda: stop.requested or budget.is_spent, evaluate)
        trainer.add_callback(monitor)
        try:
            if not finished:
                trainer.train(resume_from_checkpoint=checkpoint)
            else:  # The checkpoint is the end of the run, but there is no summary yet.
                policy.load_adapter(checkpoint, "default")
                monitor.evaluate_if_missing(step, run.metrics())
        except VerifierError as error:
            # Rewards come before a step's first backward pass, so the weights are those of the last whole step.
            if trainer.state.global_step > latest_checkpoint(run.path)[1]:
                trainer._save_checkpoint(trainer.model, None)
            fail(f"the verifier failed after step {trainer.state.global_step}: {error}. The run can be resumed.")
        if writer and settings.wandb:
            writer.log_to_wandb(max(step, trainer.state.global_step))

    step = max(step, trainer.state.global_step)
    if not (finished or monitor.finished):
        say(f"Stopped with a checkpoint at step {step}.")
        say(budget.notice if budget.is_spent else "The same command resumes the run.")
        sys.exit(0 if budget.is_spent else EXIT_STATUS)

    trainer.save_model(str(run.path / "adapter"))
    accuracies = [row["eval/accuracy"] for row in run.metrics() if "eval/accuracy" in row] or [None]
    summary = {
        "steps": step,
        "completions": step * settings.completions_per_step,
        "eval_problems": len(eval_problems),
        "accuracy_before": accuracies[0],
        "accuracy_after": accuracies[-1],
        "seconds": time.perf_counter() - started,
    }
    run.finish(summary)
    report(summary, run)
    if not settings.use_vllm:  # Its engine ends the process group itself, and raises if that is already gone.
        trainer.accelerator.end_training()


def report(summary: dict[str, Any], run: RunFolder) -> None:
    if summary["accuracy_after"] is not None:
        say(
            f"Held-out accuracy on {summary['eval_problems']} problems: "
            f"{summary['accuracy_before']:.3f} before, {summary['accuracy_after']:.3f} after {summary['steps']} steps."
        )
    say(f"The metrics and the adapter are in {run.path}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes the run from its last checkpoint.")
        sys.exit(EXIT_STATUS)
