"""`ProcessGRPOTrainer`: TRL's GRPO with an advantage for each step of a completion."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..completions.distributed import Ranks
from ..completions.reward import VerifierReward
from ..completions.tokens import TokenBatch
from ..errors import needs_extra
from ..rewards import merge_logged

with needs_extra("grpo"):
    import torch
    import trl
    from trl import GRPOTrainer

# All of TRL's private surface that this file relies on.
_PRIVATE_METHODS = {
    "_calculate_rewards": ["self", "inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["self", "inputs"],
}
_BATCH_KEYS = {"advantages", "completion_ids", "completion_mask"}


class ProcessGRPOTrainer(GRPOTrainer):
    """Gives each token TRL's outcome advantage plus `process_weight` times its step's advantage.

    Args:
        process_reward: a `VerifierReward` with `mode="process"`. It does not go in `reward_funcs`.
        process_weight: at 0, training is that of `GRPOTrainer`, though the steps are still scored and logged.
            The default is 0.1, or 1 for a `GuardedReward`, which is the whole reward.

    The other arguments are `GRPOTrainer`'s. Without `reward_funcs`, the verifier is the only reward.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        process_reward: VerifierReward,
        process_weight: float | None = None,
        **settings: Any,
    ) -> None:
        _check_trl()
        if not isinstance(process_reward, VerifierReward) or process_reward.model.mode != "process":
            raise ValueError('process_reward must be a VerifierReward with mode="process"')
        if process_weight is None:
            process_weight = 1.0 if process_reward.combiner.is_guarded else 0.1
        if not process_reward.gather:
            raise ValueError("process_reward must gather, since TRL splits groups across ranks")
        if not (math.isfinite(process_weight) and process_weight >= 0):
            raise ValueError(f"process_weight must be finite and at least 0, not {process_weight!r}")
        if args is not None and args.importance_sampling_level != "token":
            raise ValueError('importance_sampling_level must be "token": one ratio a sequence averages the steps away')
        if args is not None and process_reward.group_size not in (None, args.num_generations):
            raise ValueError(f"group_size={process_reward.group_size} is not num_generations={args.num_generations}")
        if not reward_funcs and settings.get("environment_factory") is None:
            reward_funcs = no_outcome
        self.process_reward = process_reward
        self.process_weight = process_weight
        self._rewarded: dict[str, Any] | None = None
        self._step_metrics: dict[bool, dict[str, list[float]]] = {True: defaultdict(list), False: defaultdict(list)}
        super().__init__(model, reward_funcs, args, *others, **settings)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        # Only here are the prompts whole, with their images and their environment's first observation.
        columns = {name: [row[name] for row in inputs] for name in inputs[0] if name not in ("prompt", "completion")}
        self._rewarded = columns | {"prompts": prompts, "completions": completions}
        self._rewarded["completion_ids"] = completion_ids_list
        return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        output = super()._generate_and_score_completions(inputs)
        batch, self._rewarded = self._rewarded, None
        if batch is None or not output.keys() >= _BATCH_KEYS or output["advantages"].dim() != 1:
            raise _unsupported("its batches are not rewarded and laid out as expected")
        ids, tool_mask = output["completion_ids"], output.get("tool_mask")
        # Not `completion_mask`, which hides cut-off completions that still count in their group's baseline.
        lengths = torch.tensor([len(row) for row in batch["completion_ids"]], device=ids.device)
        present = torch.arange(ids.size(1), device=ids.device) < lengths[:, None]
        batch |= {"trainer_state": self.state, "log_metric": self._log_step_metric, "log_extra": lambda *_, **__: None}
        if self.environments is not None:
            batch["environments"] = self.environments
        process = self.process_reward.token_rewards_among(
            Ranks(gather=True), batch, lambda: TokenBatch(ids, self.processing_class, present, tool_mask)
        )
        advantages = output["advantages"][:, None] + self.process_weight * process.advantages
        output["advantages"] = advantages * process.mask * output["completion_mask"]
        return output

    def compute_loss(self, model: Any, inputs: dict[str, Any], *others: Any, **settings: Any) -> Any:
        # TRL trims each micro-batch's padding from the tensors that it knows to be per token.
        trimmed = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super().compute_loss(model, inputs | {"advantages": trimmed}, *others, **settings)

    def log(self, logs: dict[str, float], *others: Any, **settings: Any) -> None:
        pending, prefix = self._step_metrics[self.model.training], "" if self.model.training else "eval_"
        for name, values in pending.items():
            logs[prefix + name] = merge_logged(name, values, add_counts=False)
        pending.clear()
        super().log(logs, *others, **settings)

    def _log_step_metric(self, name: str, value: float) -> None:
        # TRL has already collected this batch's metrics, and would log ours a step late.
        self._step_metrics[self.model.training][name].append(value)


def no_outcome(completions: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def _check_trl() -> None:
    for name, parameters in _PRIVATE_METHODS.items():
        method = getattr(GRPOTrainer, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            raise _unsupported(f"GRPOTrainer has no {name}({', '.join(parameters)})")
    # A loss that took one advantage a completion for granted would broadcast ours without an error.
    if not re.search(r"advantages\.(dim\(\)|ndim) == 1", inspect.getsource(inspect.getmodule(GRPOTrainer) or trl)):
        raise _unsupported("its loss does not take an advantage for each token")


def _unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"ProcessGRPOTrainer does not support trl {trl.__version__}: {reason}. Install trl==1.20.0, or give "
        'GRPOTrainer the reward, whose mode="process" then pays one number a completion'
    )
