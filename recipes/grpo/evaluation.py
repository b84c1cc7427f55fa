"""Held-out accuracy, by greedy decoding."""

from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from tqdm.auto import tqdm

from llmv_envs.math.grading import is_correct

from .policy import stop_token_ids
from .settings import GrpoSettings


def evaluate(trainer: Any, problems: Dataset, settings: GrpoSettings) -> dict[str, float]:
    """Each process takes a share of `problems`, and all get the result."""
    accelerator, tokenizer = trainer.accelerator, trainer.processing_class
    policy = accelerator.unwrap_model(trainer.model)
    mine = problems.to_list()[accelerator.process_index :: accelerator.num_processes]
    mine.sort(key=lambda row: len(row["prompt"][0]["content"]))  # Less padding.
    stop_ids, size = stop_token_ids(policy, tokenizer), settings.eval_batch_size
    outcomes = []
    was_training = policy.training
    policy.eval()
    for start in tqdm(range(0, len(mine), size), "evaluating", leave=False, disable=not accelerator.is_main_process):
        rows = mine[start : start + size]
        inputs = tokenizer.apply_chat_template(
            [row["prompt"] for row in rows],
            add_generation_prompt=True,
            enable_thinking=settings.thinking,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(accelerator.device)
        with torch.no_grad(), accelerator.autocast():
            generated = policy.generate(
                **inputs,
                do_sample=False,
                use_cache=True,
                max_new_tokens=settings.max_new_tokens,
                eos_token_id=stop_ids,
                pad_token_id=tokenizer.pad_token_id,
            )
        for row, ids in zip(rows, generated[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            right = is_correct(tokenizer.decode(ids, skip_special_tokens=True), row["answer"], settings.require_box)
            outcomes.append((right, set(stop_ids).isdisjoint(ids)))
    policy.train(was_training)
    accuracy, cut_off = torch.tensor(gather_object(outcomes), dtype=torch.float64).mean(dim=0).tolist()
    return {"eval/accuracy": accuracy, "eval/cut_off_share": cut_off}
