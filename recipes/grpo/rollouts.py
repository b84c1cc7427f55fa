"""Saves completions with what they were paid and why, for `llmv audit` and `llmv inspect`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from llmv_rl import GuardedReward, VerifierReward
from llmv_rl.completions.batch import BatchReader
from llmv_rl.completions.chat import as_messages
from llmv_rl.completions.report import ROLLOUTS_FORMAT_VERSION, suspect_rows

from ..runs.folder import StepLog, is_main_process
from ..runs.saved_rollouts import FILES, table_of
from .policy import Batch
from .rewards import judge_context
from .settings import GrpoSettings
from .trainer import RecipeTrainer

Row = dict[str, Any]

STEP_TABLES_A_RUN = 10


def labelled_rows(batch: Batch, labels: Sequence[float] | None, settings: GrpoSettings) -> list[Row]:
    """A row for each completion, in the format of `VerifierReward.rollouts` but with no judge. NaN is no label."""
    context = judge_context(settings)
    context["reference_column"] = "answer" if "answer" in batch else None  # An audit may want to show it.
    reader = BatchReader(**context)
    rows = []
    for index, sample in enumerate(reader.read(batch)):
        trajectory = sample.trajectory
        row = {
            "format_version": ROLLOUTS_FORMAT_VERSION,
            "prompt": as_messages(trajectory.task),
            "completion": as_messages(sample.turns),
            "label": None if labels is None or math.isnan(labels[index]) else labels[index],
            "reference": trajectory.reference,
        }
        if trajectory.criteria is not None:
            row["rubric"] = sample.rubric if trajectory.criteria.items else None
        if trajectory.evidence is not None:
            row["evidence"] = trajectory.evidence
        rows.append(row)
    return rows


class RolloutWriter:
    """Writes `rollouts.jsonl` and `eval_rollouts.jsonl`, from `step` on."""

    def __init__(self, settings: GrpoSettings, folder: Path, step: int) -> None:
        self._settings = settings
        self._folder = folder
        self._files = {split: StepLog(folder / name) for split, name in FILES.items()}
        if is_main_process():
            for file in self._files.values():
                file.rewind(step)

    def follow(self, trainer: RecipeTrainer, verifier_reward: VerifierReward | None) -> None:
        """Save each training step's completions."""

        def save(batch: Batch, rewards_by_function: torch.Tensor, output: dict[str, Any]) -> None:
            by_name = dict(zip(trainer.reward_func_names, rewards_by_function.T.tolist(), strict=True))
            rows = labelled_rows(batch, by_name.get("correct"), self._settings)
            rewards = (rewards_by_function.nan_to_num() @ trainer.reward_weights.cpu()).tolist()
            explanations = verifier_reward.explanations() if verifier_reward else [None] * len(rows)
            for row, reward, advantage, why in zip(rows, rewards, _advantages(output), explanations, strict=True):
                if why and self._settings.credits_steps:  # This reward is not among the trainer's functions.
                    reward += trainer.process_weight * why["reward"]
                row |= {"reward": reward, "advantage": advantage, "verifier": why}
            rows = gather_object(rows)
            for index, row in enumerate(rows):
                row["group"] = index // trainer.num_generations
            if isinstance(verifier_reward, GuardedReward) and verifier_reward.suspects():
                rows[0]["suspects"] = suspect_rows(verifier_reward.combiner.watch.suspects)
            self.add("train", trainer.state.global_step + 1, rows)

        trainer.on_rollouts = save

    def add(self, split: str, step: int, rows: Sequence[Row]) -> None:
        if is_main_process():
            self._files[split].add(step, rows)

    def log_to_wandb(self, step: int) -> None:
        if is_main_process() and (rows := table_of(self._folder)):
            _log_table("verifier/rollouts", rows, step)


class StepTable(TrainerCallback):
    """In the process mode, writes a few completions step by step with their scores, to `steps.jsonl` and to W&B."""

    def __init__(self, reward: VerifierReward, settings: GrpoSettings, folder: Path, step: int) -> None:
        self._reward = reward
        self._settings = settings
        self._file = StepLog(folder / "steps.jsonl")
        self._is_due = False
        if is_main_process():
            self._file.rewind(step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (state.global_step - 1) % math.ceil(args.max_steps / STEP_TABLES_A_RUN) == 0:
            self._is_due = True
        if not (self._is_due and is_main_process()):
            return
        rows = self._reward.step_table(self._settings.show_steps)
        if not rows:  # No group was scored, so the next step takes this one's turn.
            return
        self._is_due = False
        self._file.add(state.global_step, rows)
        if self._settings.wandb:  # It shows only the latest table of a name, so each holds the whole run.
            _log_table("verifier/step_table", list(self._file), state.global_step)


def _advantages(output: dict[str, Any]) -> list[float]:
    """Each completion's advantage. In the process mode it is the mean over the policy's own tokens."""
    advantages = output["advantages"]
    if advantages.dim() > 1:
        own_tokens = output["completion_mask"] * output.get("tool_mask", 1)
        advantages = (advantages * own_tokens).sum(1) / own_tokens.sum(1).clamp(min=1)
    return advantages.tolist()


def _log_table(name: str, rows: Sequence[Row], step: int) -> None:
    import wandb

    table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
    wandb.log({"step": step, name: table})
