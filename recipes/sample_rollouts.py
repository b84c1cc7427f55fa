"""Samples and labels a policy's completions: `python -m llmv_recipes.sample_rollouts OUTPUT [GRPO'S FLAGS]`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmv_rl.errors import check_count, needs_extra
from llmv_rl.files import JsonlLog

with needs_extra("grpo"):
    import torch
    from tqdm.auto import tqdm
    from transformers import TrainerState, set_seed

    from llmv_recipes.grpo.data import load_data
    from llmv_recipes.grpo.policy import (
        Batch,
        Problem,
        as_batch,
        generate,
        load_base_model,
        load_tokenizer,
        prompt_ids,
        set_threads,
    )
    from llmv_recipes.grpo.rewards import build_checker, grade_outside_training
    from llmv_recipes.grpo.rollouts import labelled_rows
    from llmv_recipes.grpo.settings import GrpoSettings
    from llmv_recipes.runs.console import one_line_errors, say
    from llmv_recipes.runs.settings import new_settings, read_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.usage = "llmv rollouts", "%(prog)s OUTPUT [--preset PRESET] [FLAGS]"
    parser.description = "Sample completions from the GRPO recipe's policy and label them, for an audit."
    parser.add_argument("output", type=Path, nargs="?", help="the JSONL file to write")
    parser.add_argument("--tasks", type=int, default=30, help="stop when this many have right and wrong answers (30)")
    parser.add_argument("--max-problems", type=int, default=500, help="or after this many problems (500)")


def main(argv: Sequence[str]) -> None:
    flags = read_flags(GrpoSettings, argv, add_flags)
    settings = new_settings(GrpoSettings, flags)
    output, wanted = flags["output"], flags["tasks"]
    with one_line_errors():
        check_count("--tasks", wanted)
        check_count("--max-problems", flags["max_problems"])
        if output is None or output.suffix.lower() != ".jsonl" or output.exists():
            raise ValueError(f"{output or 'the output'} must be a new file whose name ends in .jsonl")
        if not settings.has_checker or settings.tools or settings.environment:
            raise ValueError("this labels single replies with a checker; otherwise train with --save-rollouts")
        output.parent.mkdir(parents=True, exist_ok=True)
        tokenizer = load_tokenizer(settings)
        checker = build_checker(settings, tokenizer)
        assert checker is not None
        problems = load_data(settings, tokenizer)[0].shuffle(settings.seed)
        problems = problems.select(range(min(flags["max_problems"], len(problems))))
        policy = load_base_model(settings).to("cuda" if torch.cuda.is_available() else "cpu")
    set_threads(settings)
    set_seed(settings.seed)

    sampled, mixed = 0, 0
    with tqdm(desc="right and wrong", total=wanted) as bar:
        for group in sample_groups(policy, tokenizer, list(problems), settings):
            rows = labelled_rows(group, grade_outside_training(checker, group, TrainerState()), settings)
            JsonlLog(output).append(rows)
            sampled += 1
            if len({row["label"] for row in rows} - {None}) > 1:
                mixed += 1
                bar.update()
            if mixed == wanted:
                break
    say(f"{output} has {sampled} problems, of which {mixed} have both a right and a wrong answer.")


def sample_groups(policy: Any, tokenizer: Any, problems: Sequence[Problem], settings: GrpoSettings) -> Iterator[Batch]:
    """A group of completions for each problem, sampled as training would sample them."""
    size = settings.group_size
    at_once = max(1, settings.eval_batch_size // size)
    for start in range(0, len(problems), at_once):
        repeated = [problem for problem in problems[start : start + at_once] for _ in range(size)]
        prompts = prompt_ids(tokenizer, repeated, settings)
        completion_ids = generate(policy, tokenizer, prompts, settings.max_new_tokens, settings.temperature)
        for first in range(0, len(repeated), size):
            yield as_batch(repeated[first : first + size], completion_ids[first : first + size], tokenizer)


if __name__ == "__main__":
    main(sys.argv[1:])
