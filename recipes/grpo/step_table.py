"""A few completions, step by step with their scores, in `steps.jsonl` and a W&B table."""

import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from llmv_recipes.runs.folder import StepLog
from llmv_rl import VerifierReward

from ..runs.folder import is_main_process
from .settings import GrpoSettings

TIMES_A_RUN = 10


class StepTable(TrainerCallback):
    def __init__(self, reward: VerifierReward, settings: GrpoSettings, folder: Path, step: int) -> None:
        self._reward, self._settings = reward, settings
        self._file = StepLog(folder / "steps.jsonl")
        self._due = False
        if is_main_process():
            self._file.rewind(step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step
        # A batch in which no group was scored passes its turn on.
        self._due |= (step - 1) % math.ceil(args.max_steps / TIMES_A_RUN) == 0
        if not (self._due and is_main_process() and (rows := self._reward.step_table(self._settings.show_steps))):
            return
        self._due = False
        self._file.add(step, rows)
        if self._settings.wandb:
            import wandb

            # W&B shows only the latest table of a name, so each holds the whole run.
            so_far = list(self._file)
            table = wandb.Table(columns=list(so_far[0]), data=[list(row.values()) for row in so_far])
            wandb.log({"step": step, "verifier/step_table": table})
