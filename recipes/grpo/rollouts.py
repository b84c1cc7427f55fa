"""Saving completions with what they were paid and why, in the format that `llmv audit` and `llmv inspect` read."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from llmv_recipes.runs.folder import StepLog
from llmv_recipes.runs.rollouts import FILES, table_of
from llmv_rl import VerifierReward
from llmv_rl.completions.chat import task_text

from ..runs.folder import is_main_process
from .rewards import completion_text

Row = dict[str, Any]


def labelled_rows(batch: Mapping[str, Any], labels: Sequence[Any] | None, kind: type) -> list[Row]:
    """`kind` is `bool` for the maths grader's labels, and `float` for a reward that may give partial credit."""
    nothing = [None] * len(batch["prompts"])
    columns = (
        batch["prompts"],
        batch["completions"],
        nothing if labels is None else labels,
        batch.get("answer", nothing),
    )
    return [
        {
            "task": task_text(prompt),
            "candidate": completion_text(completion, keep_thinking=True),
            "label": None if label is None or math.isnan(label) else kind(label),
            "reference": gold,
        }
        for prompt, completion, label, gold in zip(*columns, strict=True)
    ]


class RolloutWriter:
    def __init__(self, folder: Path, step: int, label_kind: type) -> None:
        self._label_kind = label_kind
        self._folder, self._files = folder, {split: StepLog(folder / name) for split, name in FILES.items()}
        if is_main_process():
            self._files["train"].rewind(step)
            self._files["eval"].rewind(step)

    def observe(self, trainer: Any, verifier: VerifierReward | None) -> None:
        def save(batch: Mapping[str, Any], paid: Any, output: Mapping[str, Any]) -> None:
            by_name = dict(zip(trainer.reward_func_names, paid.T.tolist(), strict=True))
            rows = labelled_rows(batch, by_name.get("correct"), self._label_kind)
            rewards = paid.nan_to_num() @ trainer.reward_weights.cpu()
            advantages = output["advantages"]
            if advantages.dim() > 1:  # Steps' credits sum to zero over the policy's own tokens.
                own = output["completion_mask"] * output.get("tool_mask", 1)
                advantages = (advantages * own).sum(1) / own.sum(1).clamp(min=1)
            whys = verifier.explanations() if verifier else [None] * len(rows)
            for row, reward, advantage, why in zip(rows, rewards.tolist(), advantages.tolist(), whys, strict=True):
                stepwise = getattr(trainer, "process_weight", 0) * why["reward"] if why else 0
                row |= {"reward": reward + stepwise, "advantage": advantage, "verifier": why}
            rows = [row | {"group_index": n // trainer.num_generations} for n, row in enumerate(gather_object(rows))]
            self.add("train", trainer.state.global_step + 1, rows)

        trainer.observer = save

    def add(self, split: str, step: int, rows: Sequence[Row]) -> None:
        if is_main_process():
            self._files[split].add(step, rows)

    def log_to_wandb(self, step: int) -> None:
        import wandb

        if is_main_process() and (rows := table_of(self._folder)):
            table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            wandb.log({"step": step, "verifier/rollouts": table})
