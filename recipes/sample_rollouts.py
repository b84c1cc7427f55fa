"""Samples and labels a policy's completions: `python -m llmv_recipes.sample_rollouts OUTPUT [GRPO'S FLAGS]`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmv_rl.errors import check_count, needs_extra

with needs_extra("grpo"):
    import torch
    from tqdm.auto import tqdm
    from transformers import AutoModelForCausalLM, TrainerState, set_seed

    from llmv_recipes.grpo.data import load_data
    from llmv_recipes.grpo.policy import load_tokenizer, stop_token_ids, unpadded, use_the_cores
    from llmv_recipes.grpo.precision import resolve_dtype
    from llmv_recipes.grpo.rewards import correctness_of, graded_outside_training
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
    args, settings = argparse.Namespace(**flags), new_settings(GrpoSettings, flags)
    with one_line_errors():
        check_count("--tasks", args.tasks)
        check_count("--max-problems", args.max_problems)
        if args.output is None:
            raise ValueError("name the JSONL file to write")
        if args.output.suffix.lower() != ".jsonl" or args.output.exists():
            raise ValueError(f"{args.output} must be a new file whose name ends in .jsonl")
        if not (correct := correctness_of(settings)) or settings.tools or settings.environment:
            raise ValueError("this labels single replies with a checker; otherwise train with --save-rollouts")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        tokenizer = load_tokenizer(settings)
        problems = load_data(settings, tokenizer)[0].shuffle(settings.seed)
        problems = problems.select(range(min(args.max_problems, len(problems))))
        policy = AutoModelForCausalLM.from_pretrained(settings.model, dtype=resolve_dtype(settings))
    use_the_cores(settings)
    set_seed(settings.seed)
    sampled, mixed = 0, 0
    with args.output.open("x", encoding="utf-8") as file, tqdm(desc="right and wrong", total=args.tasks) as bar:
        for rows in sampled_groups(correct, policy, tokenizer, list(problems), settings):
            file.write("".join(f"{json.dumps(row)}\n" for row in rows))
            file.flush()
            sampled, mixed = sampled + 1, mixed + (len({row["label"] for row in rows}) > 1)
            bar.update(mixed - bar.n)
            if mixed == args.tasks:
                break
    say(f"{args.output} has {sampled} problems, of which {mixed} have both a right and a wrong answer.")


def sampled_groups(
    correct: Any, policy: Any, tokenizer: Any, problems: Sequence[dict[str, Any]], settings: GrpoSettings
) -> Iterator[list[dict[str, Any]]]:
    """Each problem's labelled rows, sampled as training would sample them."""
    policy.to("cuda" if torch.cuda.is_available() else "cpu")
    stop_ids = stop_token_ids(policy, tokenizer)
    size, at_once = settings.group_size, max(1, settings.eval_batch_size // settings.group_size)
    for start in range(0, len(problems), at_once):
        batch = problems[start : start + at_once]
        inputs = tokenizer.apply_chat_template(
            [each["prompt"] for each in batch],
            add_generation_prompt=True,
            enable_thinking=settings.thinking,
            padding=True,
            return_tensors="pt",
        ).to(policy.device)
        generated = policy.generate(
            **inputs,
            do_sample=True,
            temperature=settings.temperature,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            num_return_sequences=size,
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=stop_ids,
            pad_token_id=tokenizer.pad_token_id,
        )
        ids = [unpadded(row, stop_ids) for row in generated[:, inputs["input_ids"].shape[1] :].tolist()]
        for index, each in enumerate(batch):
            group = ids[index * size : (index + 1) * size]
            columns = {"prompts" if name == "prompt" else name: [value] * size for name, value in each.items()}
            texts = tokenizer.batch_decode(group, skip_special_tokens=True)
            columns["completions"] = [[{"role": "assistant", "content": text}] for text in texts]
            labels = graded_outside_training(correct, columns | {"completion_ids": group}, TrainerState())
            yield labelled_rows(columns, labels, settings.label_kind)


if __name__ == "__main__":
    main(sys.argv[1:])
