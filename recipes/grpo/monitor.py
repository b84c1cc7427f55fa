"""What happens around each training step: evaluation, logging, the progress bar and stopping."""

from collections.abc import Callable, Mapping
from typing import Any

from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback

from llmv_envs.math.grading import timeouts

from ..runs.folder import is_main_process
from ..runs.tracking import Log
from . import advice
from .settings import GrpoSettings

HEADLINES = {
    "eval/accuracy": "accuracy",
    "eval/verifier_score": "score by the verifier",
    "eval/referee_score": "score by the referee",
}
NEARLY_ALL = 0.9
CUT_OFF_STEPS = 3
FLAT_STEPS = 5
_ON_THE_BAR = {
    "rewards/correct/mean": "correct",
    "verifier/mean": "verifier",
    "verifier/referee_mean": "referee",
    "verifier/trust": "trust",
    "completions/mean_length": "length",
}


class Monitor(TrainerCallback):
    """Evaluates, logs and stops a run. `finished` tells a run that reached its end from one that was stopped."""

    def __init__(
        self,
        settings: GrpoSettings,
        log: Log,
        should_stop: Callable[[], bool],
        evaluate: Callable[[int], dict[str, float]],
    ) -> None:
        self._settings = settings
        self._write = log
        self._should_stop = should_stop
        self._evaluate = evaluate
        self._stalls = StallWatch(settings.max_new_tokens)
        self._evaluation: dict[str, float] = {}
        self._first_steps: list[dict[str, Any]] | None = None  # Until the advice has been given.
        self.finished = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc="training", total=args.max_steps, initial=state.global_step, disable=not is_main_process()
        )
        if state.global_step == 0:
            self._first_steps = []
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
        if "train_runtime" in logs:  # The trainer's own summary, at the end.
            return
        completions = state.global_step * self._settings.completions_per_step
        self._log(state.global_step, {"completions": completions, **logs, **self._evaluation})
        self.finished = self._settings.ends_at({"step": state.global_step, **self._evaluation})
        self._evaluation = {}
        self._advise({"step": state.global_step, **logs})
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

    def _advise(self, row: dict[str, Any]) -> None:
        """Say once whether the verifier is likely to pay, as soon as a new run has sampled enough."""
        if self._first_steps is None or "groups/pass_rate" not in row:
            return
        self._first_steps.append(row)
        steps, per_step = len(self._first_steps), self._settings.completions_per_step
        if self.finished or (steps >= advice.LEAST_STEPS and steps * per_step >= advice.LEAST_COMPLETIONS):
            if is_main_process():
                tqdm.write(advice.advise_from_steps(self._first_steps, per_step))
            self._first_steps = None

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


class StallWatch:
    """Watches a run's metrics for two signs that it cannot learn, and gives each warning once."""

    def __init__(self, max_new_tokens: int) -> None:
        self._limit = f"--max-new-tokens {max_new_tokens}"
        self._cut_off_steps = self._flat_steps = 0
        self._given: set[str] = set()

    def warnings(self, row: Mapping[str, Any]) -> list[str]:
        if "grad_norm" in row:
            self._cut_off_steps = self._cut_off_steps + 1 if row["completions/clipped_ratio"] >= NEARLY_ALL else 0
            self._flat_steps = self._flat_steps + 1 if row["grad_norm"] == 0 else 0
        due = []
        if self._cut_off_steps >= CUT_OFF_STEPS or row.get("eval/cut_off_share", 0) >= NEARLY_ALL:
            due.append(f"nearly all completions are cut off at {self._limit}; raise it, or turn any thinking off")
        if self._flat_steps >= FLAT_STEPS:
            due.append(
                f"the gradient has been zero for {FLAT_STEPS} steps, as no group's rewards differ; "
                f"check that answers finish within {self._limit}, and that the problems are not too hard or too easy"
            )
        new = [warning for warning in due if warning not in self._given]
        self._given.update(new)
        return new
