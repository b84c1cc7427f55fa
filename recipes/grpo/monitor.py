"""What happens around each training step: evaluation, logging, the progress bar and stopping."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback

from llmv_envs.math.grading import timeouts

from ..runs.folder import is_main_process
from ..runs.tracking import Log
from .settings import GrpoSettings
from .stalls import StallWatch

HEADLINES = {"eval/accuracy": "accuracy", "eval/verifier_score": "score by the verifier"}
_ON_THE_BAR = {
    "rewards/correct/mean": "correct",
    "verifier/mean": "verifier",
    "verifier/trust": "trust",
    "completions/mean_length": "length",
}


class Monitor(TrainerCallback):
    def __init__(
        self,
        settings: GrpoSettings,
        log: Log,
        should_stop: Callable[[], bool],
        evaluate: Callable[[int], dict[str, float]],
    ) -> None:
        self._settings, self._write, self._should_stop, self._evaluate = settings, log, should_stop, evaluate
        self._stalls = StallWatch(settings.max_new_tokens)
        self._evaluation: dict[str, float] = {}
        self.finished = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc="training", total=args.max_steps, initial=state.global_step, disable=not is_main_process()
        )
        if state.global_step == 0 and self._settings.eval_size:
            self._log(0, {"completions": 0, **self._held_out(0)})
            self._bar.reset()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, every = state.global_step, self._settings.eval_every
        self._bar.update()
        if self._settings.eval_size and (step == args.max_steps or (every and step % every == 0)):
            self._evaluation = self._held_out(step)
        # A resumed trainer would go on with the checkpoint's interval, not the flag's.
        control.should_save = step % self._settings.save_every == 0 or step == args.max_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" not in logs:
            completions = state.global_step * self._settings.completions_per_step
            self._log(state.global_step, {"completions": completions, **logs, **self._evaluation})
            self.finished = self._settings.ends_at({"step": state.global_step, **self._evaluation})
            self._evaluation = {}
            self._bar.set_postfix({short: logs[name] for name, short in _ON_THE_BAR.items() if name in logs})
            # Every step is logged before it is saved. Ranks hear of a signal at different moments, and must agree.
            if any(gather_object([self.finished or self._should_stop()])):
                control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()

    def evaluate_if_missing(self, step: int, rows: list[dict[str, Any]]) -> None:
        """A run can end on a step that was not evaluated, when it is resumed with a lower --max-steps."""
        if self._settings.eval_size and not any(row["step"] == step and "eval/cut_off_share" in row for row in rows):
            self._log(step, {"completions": step * self._settings.completions_per_step, **self._held_out(step)})

    def _log(self, step: int, row: dict[str, Any]) -> None:
        ungraded = sum(gather_object([timeouts()]))
        self._write(step, row | ({"grader/timeouts": ungraded} if ungraded else {}))
        if is_main_process():
            for warning in self._stalls.warnings(row):
                tqdm.write(f"warning: {warning}")

    def _held_out(self, step: int) -> dict[str, float]:
        metrics = self._evaluate(step)
        for name, words in HEADLINES.items():
            if name in metrics and is_main_process():
                tqdm.write(f"step {step}: held-out {words} {metrics[name]:.3f}")
        return metrics


def latest_checkpoint(folder: Path) -> tuple[str | None, int]:
    """The newest whole checkpoint and its step. The trainer's state is written last, so a torn one lacks it."""
    whole: list[tuple[str | None, int]] = [(None, 0)]
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            whole.append((str(state.parent), json.loads(state.read_text(encoding="utf-8"))["global_step"]))
        except ValueError:
            continue
    return max(whole, key=lambda checkpoint: checkpoint[1])
