"""GRPO with a verifier's reward, on maths problems or on a task of your own.

    accelerate launch recipes/grpo_math.py             # the gpu or cpu preset, by the hardware
    accelerate launch recipes/grpo_math.py --beta 0    # the sparse baseline
    python recipes/grpo_math.py --evaluate RUN         # a trained adapter, on other data

Running the same command again resumes. docs/grpo.md explains the settings and the metrics.
"""

import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmv_rl import GuardedReward, VerifierError
from llmv_rl.errors import needs_extra
from llmv_rl.files import write_json
from llmv_rl.flags import Parser

with needs_extra("grpo"):
    from llmv_recipes.grpo.checks import checks
    from llmv_recipes.grpo.data import load_data, load_held_out
    from llmv_recipes.grpo.evaluation import BestAdapter, Evaluator
    from llmv_recipes.grpo.merging import export
    from llmv_recipes.grpo.monitor import HEADLINES, Monitor
    from llmv_recipes.grpo.policy import load_base_model, load_tokenizer, set_threads, with_adapter
    from llmv_recipes.grpo.rewards import (
        build_rewards,
        load_referee,
        load_verifier,
        restore_hacking_watch,
        verifier_among,
    )
    from llmv_recipes.grpo.rollouts import RolloutWriter, StepTable
    from llmv_recipes.grpo.settings import GrpoSettings
    from llmv_recipes.grpo.trainer import build_trainer, latest_checkpoint
    from llmv_recipes.runs.checks import require
    from llmv_recipes.runs.console import EXIT_STATUS, StopRequest, fail, one_line_errors, say
    from llmv_recipes.runs.folder import RunFolder, is_main_process
    from llmv_recipes.runs.machine import avoid_cudnn_attention
    from llmv_recipes.runs.settings import (
        Values,
        add_evaluate_flag,
        evaluation_folder,
        open_run,
        read_flags,
        settings_of_run,
    )
    from llmv_recipes.runs.tracking import TokenBudget, open_log

EVALUATION_FORMAT = 1
# What --evaluate may take beside the run's own settings.
EVALUATION_FLAGS = (
    *("eval_data", "eval_size", "eval_batch_size", "problem_column", "answer_column", "max_new_tokens"),
    *("max_problem_tokens", "use_vllm", "vllm_memory", "threads", "save_rollouts", "verifier_url", "output_dir"),
    *("referee", "referee_url", "referee_share"),
)


def main(argv: Sequence[str] | None = None) -> None:
    flags = read_flags(GrpoSettings, argv, add_flags)
    avoid_cudnn_attention()
    if flags["evaluate"]:
        evaluate_run(flags["evaluate"].expanduser(), flags)
    elif flags["export"]:
        export_run(flags["export"].expanduser(), flags)
    else:
        settings, run = open_run(GrpoSettings, flags)
        with run:
            train(settings, run)


def add_flags(parser: Parser) -> None:
    add_evaluate_flag(parser)
    parser.add_argument("--export", metavar="RUN", type=Path, help="train nothing, and merge this run's adapter")


def train(settings: GrpoSettings, run: RunFolder) -> None:
    started = time.perf_counter()
    with one_line_errors():
        # Find where the run stands, and check all that can be checked without a model.
        checkpoint, step = latest_checkpoint(run.path)
        history = [row for row in run.metrics() if row["step"] <= step]
        is_trained = step >= settings.max_steps or any(settings.ends_at(row) for row in history if row["step"] == step)
        if is_trained and (summary := run.summary()):
            limit = "--max-steps" if step >= settings.max_steps else "--stop-at"
            say(f"This run has already finished {step} steps; raise {limit} to go on.")
            print_summary(summary, run)
            return
        budget = TokenBudget(settings.token_budget, history)
        if budget.is_spent and not is_trained:
            fail(budget.notice)
        require(checks(settings, run.path))
        for sentence in settings.idle_settings():
            say(f"warning: {sentence}")

        # Load the data, the verifier and the policy. A wrong name, address or key should not wait for its weights.
        tokenizer = load_tokenizer(settings)
        train_problems, eval_problems = load_data(settings, tokenizer)
        set_threads(settings)
        verifier, referee = load_verifier(settings), load_referee(settings)
        policy = with_adapter(load_base_model(settings), settings)
        rewards = build_rewards(settings, policy, tokenizer, verifier, referee)
        run.start(step)
        restore_hacking_watch(rewards, run.metrics())
        trainer = build_trainer(settings, run.path, policy, tokenizer, rewards, train_problems)

    verifier_reward = verifier_among(rewards)
    writer = RolloutWriter(settings, run.path, step) if settings.save_rollouts else None
    if writer:
        writer.follow(trainer, verifier_reward)
    if verifier_reward and settings.credits_steps:
        trainer.add_callback(StepTable(verifier_reward, settings, run.path, step))
    evaluator, best = Evaluator(settings, trainer, rewards, eval_problems, writer, referee), BestAdapter(run.path)

    def evaluate(step: int) -> dict[str, float]:
        metrics = evaluator(step)
        best.offer(policy, step, metrics)
        return metrics

    say(f"Resuming {run.path} from step {step}." if checkpoint else f"Writing to {run.path}.")
    with open_log(run, settings.wandb) as log, StopRequest() as stop:
        monitor = Monitor(settings, budget.counting(log), lambda: stop.requested or budget.is_spent, evaluate)
        trainer.add_callback(monitor)
        try:
            if is_trained:  # The checkpoint is the end of the run, but there is no summary yet.
                policy.load_adapter(checkpoint, "default")
                monitor.evaluate_if_missing(step, run.metrics())
            else:
                trainer.train(resume_from_checkpoint=checkpoint)
        except VerifierError as error:
            # Rewards come before a step's first backward pass, so the weights are those of the last whole step.
            if trainer.state.global_step > latest_checkpoint(run.path).step:
                trainer._save_checkpoint(trainer.model, None)
            fail(f"the verifier failed after step {trainer.state.global_step}: {error}. The run can be resumed.")
        step = max(step, trainer.state.global_step)
        if writer and settings.wandb:
            writer.log_to_wandb(step)

    if not (is_trained or monitor.finished):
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
    if record := best.record():
        summary |= {"best_step": record["step"], "best_referee_score": record["referee_score"]}
    if isinstance(verifier_reward, GuardedReward) and verifier_reward.suspects():
        summary["suspects"] = verifier_reward.suspects()
    run.finish(summary)
    print_summary(summary, run)
    if not settings.use_vllm:  # Its engine ends the process group itself, and raises if that is already gone.
        trainer.accelerator.end_training()


def print_summary(summary: dict[str, Any], run: RunFolder) -> None:
    if summary["accuracy_after"] is not None:
        say(
            f"Held-out accuracy on {summary['eval_problems']} problems: "
            f"{summary['accuracy_before']:.3f} before, {summary['accuracy_after']:.3f} after {summary['steps']} steps."
        )
    if "best_step" in summary:
        say(f"The referee liked step {summary['best_step']} best, at {summary['best_referee_score']:.3f}; see best/.")
    if "suspects" in summary:
        say(f"The verifier may overpay these phrases: {', '.join(map(repr, summary['suspects']))}.")
    say(f"The metrics and the adapter are in {run.path}.")


def evaluate_run(run: Path, flags: Values) -> None:
    """Evaluate a run's adapter, and write `evaluation.json` to a new folder. The run itself is only read."""
    with one_line_errors():
        settings = settings_of_run(GrpoSettings, run, flags | {"referee_share": 0.0}, EVALUATION_FLAGS)
        adapter, step = chosen_adapter(run)
        if not settings.eval_size:
            raise ValueError("give --eval-size, the number of problems to evaluate on")
        data = re.sub(r"[^\w.-]+", "-", "-".join(Path(settings.eval_data).parts[-2:])).lstrip(".-")
        folder = evaluation_folder(run, settings.output_dir, f"{data}-{settings.eval_size}x{settings.max_new_tokens}")
        if settings.has_checker and not settings.save_rollouts:  # Nothing needs the verifier.
            settings = settings.without_verifier()

        tokenizer = load_tokenizer(settings)
        problems = load_held_out(settings, tokenizer)
        set_threads(settings)
        verifier, referee = load_verifier(settings), load_referee(settings)
        policy = with_adapter(load_base_model(settings), settings)
        rewards = build_rewards(settings, policy, tokenizer, verifier, referee)
        policy.load_adapter(adapter, "default")
        folder.mkdir(parents=True, exist_ok=True)
        trainer = build_trainer(replace(settings, mode="outcome"), folder, policy, tokenizer, rewards, problems)
        writer = RolloutWriter(settings, folder, 0) if settings.save_rollouts else None
        results = Evaluator(settings, trainer, rewards, problems, writer, referee)(step or 0)

    if is_main_process():
        evaluation = {
            "format_version": EVALUATION_FORMAT,
            "step": step,
            "eval_data": settings.eval_data,
            "eval_problems": len(problems),
            "max_new_tokens": settings.max_new_tokens,
        }
        write_json(folder / "evaluation.json", evaluation | results)
    for name in results.keys() & HEADLINES.keys():
        say(f"The adapter's {HEADLINES[name]} on {len(problems)} problems is {results[name]:.3f}. See {folder}")


def export_run(run: Path, flags: Values) -> None:
    """Write a run's policy as one model, with its adapter merged in."""
    with one_line_errors():
        folder = Path(flags.get("output_dir") or run / "merged").expanduser()
        if folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty; choose another --output-dir")
        export(chosen_adapter(run)[0], folder)
    say(f"The merged model is in {folder}.")


def chosen_adapter(run: Path) -> tuple[str, int | None]:
    """The adapter that a referee liked best or else the latest, and its step if that is known."""
    best = BestAdapter(run)
    if record := best.record():
        return str(best.folder), record["step"]
    checkpoint, step = latest_checkpoint(run)
    if checkpoint:
        return checkpoint, step
    if not (run / "adapter").is_dir():
        raise ValueError(f"{run} has no checkpoint and no adapter")
    return str(run / "adapter"), None


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes the run from its last checkpoint.")
        sys.exit(EXIT_STATUS)
