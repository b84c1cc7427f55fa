"""`--evaluate RUN`: a trained adapter on other data. The run itself is only read."""

import dataclasses
import json
import re
from functools import partial
from pathlib import Path

from ..runs.console import one_line_errors, say
from ..runs.folder import is_main_process
from ..runs.settings import Values, evaluation_folder, settings_of_run
from .data import load_held_out
from .evaluation import Evaluator
from .monitor import HEADLINES, latest_checkpoint
from .policy import load_policy, load_tokenizer, use_the_cores
from .rewards import build_rewards, load_verifier
from .rollouts import RolloutWriter
from .settings import NO_CHECKER, GrpoSettings
from .trainer import build_trainer, verifier_among

FORMAT_VERSION = 1
MAY_DIFFER = (
    *("eval_data", "eval_size", "eval_batch_size", "problem_column", "answer_column", "max_new_tokens"),
    *("max_problem_tokens", "use_vllm", "vllm_memory", "threads", "save_rollouts", "verifier_url", "output_dir"),
)


def evaluate_again(run: Path, flags: Values) -> None:
    with one_line_errors():
        settings = settings_of_run(GrpoSettings, run, flags, MAY_DIFFER)
        checkpoint, step = latest_checkpoint(run)
        if not (adapter := checkpoint or ((run / "adapter").is_dir() and str(run / "adapter"))):
            raise ValueError(f"{run} has no checkpoint and no adapter to evaluate")
        if not settings.eval_size:
            raise ValueError("give --eval-size, the number of problems to evaluate on")
        data = re.sub(r"[^\w.-]+", "-", "-".join(Path(settings.eval_data).parts[-2:])).lstrip(".-")
        folder = evaluation_folder(run, settings.output_dir, f"{data}-{settings.eval_size}x{settings.max_new_tokens}")
        if settings.reward != NO_CHECKER and not settings.save_rollouts:  # Nothing needs the verifier.
            settings = dataclasses.replace(settings, beta=0, placebo=False, correct_weight=1)
        tokenizer = load_tokenizer(settings)
        problems = load_held_out(settings, tokenizer)
        use_the_cores(settings)
        verifier, policy = load_verifier(settings), load_policy(settings)
        rewards = build_rewards(settings, policy, tokenizer, verifier)
        policy.load_adapter(adapter, "default")
        folder.mkdir(parents=True, exist_ok=True)
        trainer = build_trainer(
            dataclasses.replace(settings, mode="outcome"), folder, 0, policy, tokenizer, rewards, problems
        )
        save = partial(RolloutWriter(folder, 0, settings.label_kind).add, "eval") if settings.save_rollouts else None
        results = Evaluator(trainer, problems, settings, verifier_among(rewards), save)(step)
    asked = {"eval_data": settings.eval_data, "eval_problems": len(problems), "max_new_tokens": settings.max_new_tokens}
    if is_main_process():
        written = {"format_version": FORMAT_VERSION, "step": step if checkpoint else None, **asked, **results}
        (folder / "evaluation.json").write_text(json.dumps(written, indent=2) + "\n", encoding="utf-8")
    for name in results.keys() & HEADLINES.keys():
        say(f"The adapter's {HEADLINES[name]} on {len(problems)} problems is {results[name]:.3f}. See {folder}")
