"""What a reward can learn of the TRL trainer that calls it, which passes no group ids but one of its own methods."""

import multiprocessing
from dataclasses import dataclass
from typing import Any

from .columns import Batch
from .template import ChatTemplate

_MAGNIFIED = "which turns the faintest preference of the judge into a full-size advantage"
# `AsyncGRPOTrainer` passes its rewards nothing of itself. All that gives it away is the name of their process.
_ASYNC_PROCESS = "grpo-rollout-worker-child"
POLICY_KEY = "llmv_policy"


@dataclass(frozen=True)
class TrlCall:
    trainer: Any

    @classmethod
    def of(cls, batch: Batch) -> "TrlCall | None":
        trainer = getattr(batch.get("log_metric"), "__self__", None)
        return cls(trainer) if hasattr(trainer, "num_generations") else None

    @property
    def training(self) -> bool:
        return bool(self.trainer.model.training)

    @property
    def template(self) -> ChatTemplate:
        options = dict(getattr(self.trainer, "chat_template_kwargs", None) or {})
        if getattr(self.trainer, "chat_template", None):
            options["chat_template"] = self.trainer.chat_template
        return ChatTemplate.of(self.trainer.processing_class, options)

    @property
    def max_length(self) -> int | None:
        return getattr(self.trainer.args, "max_completion_length", None)

    @property
    def checkpointed(self) -> dict[str, Any]:
        """JSON that is put here is saved in each checkpoint's trainer_state.json, and comes back on every rank."""
        return self.trainer.state.stateful_callbacks

    def group_size(self, samples: int, ranks: int) -> int | None:
        """The size of the trainer's groups, or `None` if a wrapper has dropped rows or the ranks have not gathered."""
        if self.training:
            size = self.trainer.num_generations
            is_whole_batch = samples == self.trainer.args.generation_batch_size
        else:
            size = self.trainer.num_generations_eval
            is_whole_batch = samples % size == 0
        return size if is_whole_batch and ranks == self.trainer.accelerator.num_processes else None

    def unique_name(self, reward: Any) -> str:
        """The reward's name, with a number if the trainer has an earlier one of that name."""
        known = vars(self.trainer).setdefault("_llmv_rewards", [])
        # Async rewards are called in any order, so the trainer's own order comes first.
        for function in [*getattr(self.trainer, "reward_funcs", ()), reward]:
            function = getattr(function, "reward", function)
            if type(function) is type(reward) and function not in known:
                known.append(function)
        earlier = sum(other.__name__ == reward.__name__ for other in known[: known.index(reward)])
        return f"{reward.__name__}_{earlier + 1}" if earlier else reward.__name__

    def has_several_rewards(self) -> bool:
        functions = getattr(self.trainer, "reward_funcs", ())
        weights = getattr(self.trainer, "reward_weights", [1.0] * len(functions))
        return sum(bool(weight) for weight in weights) > 1

    def scaling_fault(self) -> str | None:
        """Say which of the trainer's settings rescales advantages, and what to write in its place."""
        args = self.trainer.args
        if getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum":
            fix = 'multi_objective_aggregation="sum_then_normalize", scale_rewards="none"'
            return f"the trainer standardises each reward, {_MAGNIFIED}; write GRPOConfig({fix})"
        if hasattr(args, "scale_rewards"):
            fix = 'GRPOConfig(scale_rewards="none")' if args.scale_rewards not in ("none", False) else ""
        elif hasattr(args, "normalize_advantages"):
            fix = "RLOOConfig(normalize_advantages=False)" if args.normalize_advantages else ""
        else:
            return unreadable_scaling(type(self.trainer).__name__)
        if not fix:
            return None
        return f"the trainer divides advantages by their standard deviation, {_MAGNIFIED}; write {fix}"


@dataclass(frozen=True)
class Policy:
    """How the completions of a batch were generated. An adapter may pass one in the batch, as `POLICY_KEY`."""

    template: ChatTemplate
    max_length: int | None

    @classmethod
    def of(cls, batch: Batch) -> "Policy | None":
        trl = TrlCall.of(batch)
        return cls(trl.template, trl.max_length) if trl else batch.get(POLICY_KEY)


def check_scaling(batch: Batch, is_guarded: bool) -> None:
    """Refuse a trainer whose scaling would undo the guard, or the weight of a verifier beside other rewards."""
    trl = TrlCall.of(batch)
    fault = None
    if trl and (is_guarded or trl.has_several_rewards()):
        fault = trl.scaling_fault()
    elif trl is None and is_guarded and hasattr(batch.get("trainer_state"), "global_step"):
        fault = unreadable_scaling("this trainer")
    elif multiprocessing.current_process().name == _ASYNC_PROCESS and POLICY_KEY not in batch:
        fault = (
            f"TRL's AsyncGRPOTrainer divides advantages by their standard deviation, {_MAGNIFIED}; write `from "
            "llmv_rl.trainers.async_grpo import AsyncGRPOTrainer`, and give it the reward itself, with no wrapper"
        )
    if fault:
        raise ValueError(fault)


def unreadable_scaling(trainer: str) -> str:
    return (
        f"{trainer} has no scale_rewards to read, and may divide advantages by their standard deviation, {_MAGNIFIED}; "
        'use GRPOTrainer with scale_rewards="none", or the adapter for your trainer in llmv_rl.trainers. If the '
        "trainer is your own and does not rescale, pass the reward no trainer_state"
    )
