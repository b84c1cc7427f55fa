"""`llmv rollouts`: samples from the GRPO recipe's policy, labels the completions, and says whether a judge can pay."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from llmv_rl import VerifierError
from llmv_rl.completions.columns import numbers
from llmv_rl.errors import check_count, needs_extra
from llmv_rl.files import JsonlLog
from llmv_rl.flags import Parser

with needs_extra("grpo"):
    from tqdm.auto import tqdm
    from transformers import set_seed

    from llmv_recipes.grpo.advice import Cost, advise, group_metrics
    from llmv_recipes.grpo.data import load_data
    from llmv_recipes.grpo.policy import Batch, Problem, load_base_model, load_tokenizer, prompt_ids, set_threads
    from llmv_recipes.grpo.rewards import build_checker, build_rewards, judge_of, load_verifier, verifier_among
    from llmv_recipes.grpo.rollouts import labelled_rows
    from llmv_recipes.grpo.settings import GrpoSettings
    from llmv_recipes.grpo.trainer import RecipeTrainer, build_trainer
    from llmv_recipes.runs.console import one_line_errors, say
    from llmv_recipes.runs.settings import new_settings, read_flags

TIMED_GROUPS = 4


class Samples(NamedTuple):
    """Each group's grades, what a training step's worth of them cost the policy, and the last batch."""

    grades: list[Sequence[float]]
    cost: Cost
    last_batch: Batch


def add_flags(parser: Parser) -> None:
    parser.prog = "llmv rollouts"
    parser.usage = "%(prog)s OUTPUT [--preset PRESET] [FLAGS]"
    parser.description = "Sample and label completions of the GRPO recipe's policy, and say whether a judge can pay."
    parser.add_argument("output", type=Path, nargs="?", help="the JSONL file to write")
    parser.add_argument("--tasks", type=int, default=30, help="stop when this many have right and wrong answers (30)")
    parser.add_argument("--max-problems", type=int, default=500, help="or after this many problems (500)")


def main(argv: Sequence[str]) -> None:
    flags = read_flags(GrpoSettings, argv, add_flags)
    settings = new_settings(GrpoSettings, flags)
    output = flags["output"]
    with one_line_errors(), TemporaryDirectory() as folder:
        check_count("--tasks", flags["tasks"])
        check_count("--max-problems", flags["max_problems"])
        if output is None or output.suffix.lower() != ".jsonl" or output.exists():
            raise ValueError(f"{output or 'the output'} must be a new file whose name ends in .jsonl")
        if not settings.has_checker:
            raise ValueError("this labels completions with a checker; with --reward none, train with --save-rollouts")
        output.parent.mkdir(parents=True, exist_ok=True)
        tokenizer = load_tokenizer(settings)
        problems = load_data(settings, tokenizer)[0].shuffle(settings.seed)
        problems = problems.select(range(min(flags["max_problems"], len(problems))))
        set_threads(settings)

        # The trainer samples exactly as it would in training. The judge is not loaded until the samples are saved.
        sampling = replace(settings.without_verifier(), use_vllm=False, kl_weight=0)
        policy = load_base_model(settings)
        rewards = build_rewards(sampling, policy, tokenizer, None)
        trainer = build_trainer(sampling, Path(folder), policy, tokenizer, rewards, problems)
        set_seed(settings.seed)
        samples = sample(trainer, list(problems), settings, output, flags["tasks"])

        if shares := group_metrics(samples.grades):
            judge_cost = time_the_judge(samples.last_batch, policy, tokenizer, settings)
            say(advise(shares, len(samples.grades) * settings.group_size, samples.cost, judge_cost))
            say("The policy's time is that of sampling with transformers alone. A run's first steps give all of it.")


def sample(
    trainer: RecipeTrainer, problems: Sequence[Problem], settings: GrpoSettings, output: Path, wanted: int
) -> Samples:
    """Write a group for each problem to `output`, until `wanted` groups have both a right and a wrong answer."""
    checker = build_checker(settings)
    assert checker is not None
    size = settings.group_size
    at_once = max(1, settings.eval_batch_size // size)
    grades: list[Sequence[float]] = []
    mixed, played, tokens, seconds = 0, 0, 0, 0.0
    with tqdm(desc="right and wrong", total=wanted) as bar:
        while played < len(problems) and mixed < wanted:
            repeated = [dict(problem) for problem in problems[played : played + at_once] for _ in range(size)]
            started = time.perf_counter()
            batch = trainer.play(repeated)
            seconds += time.perf_counter() - started
            played += len(repeated) // size
            tokens += sum(map(len, prompt_ids(trainer.processing_class, repeated, settings) + batch["completion_ids"]))

            labels = numbers(batch, checker)
            rows = labelled_rows(batch, labels, settings)
            for first in range(0, len(rows), size):
                if mixed == wanted:
                    break
                group = rows[first : first + size]
                JsonlLog(output).append(row | {"group": len(grades)} for row in group)
                grades.append(labels[first : first + size])
                if len({row["label"] for row in group} - {None}) > 1:
                    mixed += 1
                    bar.update()
    say(f"{output} has {len(grades)} problems, of which {mixed} have both a right and a wrong answer.")
    steps = played / settings.groups_per_step
    return Samples(grades, Cost(tokens / steps, seconds / steps), batch)


def time_the_judge(batch: Batch, policy: Any, tokenizer: Any, settings: GrpoSettings) -> Cost | None:
    """What the recipe's reward takes for a step, from a few groups. `None` if there is no judge, or it fails."""
    count = min(TIMED_GROUPS * settings.group_size, len(batch["prompts"]))
    batch = {name: value[:count] if isinstance(value, list) else value for name, value in batch.items()}
    try:
        reward = verifier_among(build_rewards(settings, policy, tokenizer, load_verifier(settings)))
        if reward is None:
            return None
        judge_of(reward).score("What is 1 + 1?", ["2", "3"])  # Loading the weights is no part of a step.
        reward(**batch, group_ids=[row // settings.group_size for row in range(count)])
    except VerifierError as error:
        say(f"The judge could not be timed: {error}")
        return None
    tokens = reward.metrics["verifier/prompt_tokens"] + reward.metrics["verifier/output_tokens"]
    steps = count / settings.completions_per_step
    return Cost(tokens / steps, reward.metrics["verifier/seconds"] / steps)


if __name__ == "__main__":
    main(sys.argv[1:])
