"""TRL's `AsyncGRPOTrainer`, changed just so far that the guard's promises hold in it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..completions.distributed import AsyncReward
from ..completions.reward import GuardedReward, VerifierReward
from ..completions.template import ChatTemplate
from ..completions.trl import POLICY_KEY, Policy
from ..errors import needs_extra
from ..files import read_json, write_json

with needs_extra("grpo"):
    import trl
    from transformers import TrainerCallback
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup

# A judge needs many prompts at once to fill its GPU.
GROUPS_AT_ONCE = 64
_CHECKPOINT_KEY = "llmv_rl.async_grpo"


class RolloutLoop(AsyncRolloutLoop):
    """Scores many groups at once, and does not divide a group's advantages by their standard deviation."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._guards = _guards(self.reward_funcs)
        self._template = ChatTemplate.of(self.tokenizer, self.chat_template_kwargs)
        self._has_unsaved_state = False
        self._threads = ThreadPoolExecutor(GROUPS_AT_ONCE, "llmv-reward")
        self.reward_funcs: list[Callable[..., Any]] = [
            partial(self._call_reward, function) if isinstance(function, VerifierReward) else function
            for function in _unwrapped(self.reward_funcs)
        ]

    def compute_advantages(self, group: RolloutGroup) -> NDArray[np.float64]:
        """Each reward less its group's mean, as in `GRPOTrainer` with `scale_rewards="none"`."""
        is_scored = ~np.isnan(group.rewards)
        if not is_scored.any():
            return np.zeros_like(group.rewards)
        return np.where(is_scored, group.rewards - group.rewards[is_scored].mean(), 0.0)

    async def _score_loop(self, stop_event: asyncio.Event) -> None:
        # TRL's one loop takes a group only when the last has been scored, so generation would wait for the judge.
        score_loop = super()._score_loop
        loops = [asyncio.create_task(score_loop(stop_event)) for _ in range(GROUPS_AT_ONCE)]
        loops.append(asyncio.create_task(self._save_loop(stop_event)))
        try:
            await asyncio.gather(*loops)
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.gather(*loops, return_exceptions=True)

    async def _call_reward(self, reward: VerifierReward, **batch: Any) -> list[float]:
        metrics: dict[str, float] = {}
        batch |= {
            "group_ids": [0] * len(batch["completions"]),
            POLICY_KEY: Policy(self._template, self.config.max_completion_length),
            "log_metric": metrics.__setitem__,
        }
        rewards = await asyncio.get_running_loop().run_in_executor(self._threads, partial(reward, **batch))
        self._has_unsaved_state = bool(self._guards)
        self._push_metrics(metrics)
        return rewards

    async def _save_loop(self, stop_event: asyncio.Event) -> None:
        """Keep the guards' states in a file for the trainer. They may be megabytes, so rest between writes."""
        while not stop_event.is_set():
            started = time.monotonic()
            if self._has_unsaved_state:
                self._has_unsaved_state = False
                await asyncio.to_thread(self._save_states)
            await asyncio.sleep(min(max(0.02, 10 * (time.monotonic() - started)), 5))

    def _save_states(self) -> None:
        write_json(_state_file(self.config), {"states": [guard.state_dict() for guard in self._guards]})


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):
    """Takes the arguments of TRL's class. Rewards run in a process with no GPU, so their judge must be served.

    Advantages are not rescaled, the rewards' metrics are logged, and each guard's state is saved in the checkpoints.
    After each step, the guards that you passed in hold the state of their copies in that process.
    """

    loop_cls = RolloutLoop

    def __init__(self, model: Any, reward_funcs: Any = None, *arguments: Any, **named: Any) -> None:
        if not issubclass(self.loop_cls, RolloutLoop):
            raise ValueError("loop_cls must be a subclass of llmv_rl.trainers.async_grpo.RolloutLoop")
        functions = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
        super().__init__(model, reward_funcs, *arguments, **named)
        # First, since one of TRL's own callbacks copies the rewards into their process as training begins.
        self.callback_handler.callbacks.insert(0, _GuardStates(_guards(functions)))


class _GuardStates(TrainerCallback):
    """Carries the guards' states from the rollout process into the trainer's state, and back when a run resumes."""

    def __init__(self, guards: Sequence[GuardedReward]) -> None:
        self._guards = guards

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            _state_file(args).unlink(missing_ok=True)
        if _CHECKPOINT_KEY in state.stateful_callbacks:
            self._load(state.stateful_callbacks[_CHECKPOINT_KEY])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and (saved := read_json(_state_file(args))):
            state.stateful_callbacks[_CHECKPOINT_KEY] = saved
            self._load(saved)

    def _load(self, saved: dict[str, Any]) -> None:
        if len(saved["states"]) != len(self._guards):
            raise ValueError(f"the checkpoint has {len(saved['states'])} guards, and this run {len(self._guards)}")
        for guard, guard_state in zip(self._guards, saved["states"], strict=True):
            guard.load_state_dict(guard_state)


def _unwrapped(functions: Sequence[Any]) -> list[Any]:
    return [function.reward if isinstance(function, AsyncReward) else function for function in functions]


def _guards(functions: Sequence[Any]) -> list[GuardedReward]:
    return [function for function in _unwrapped(functions) if isinstance(function, GuardedReward)]


def _state_file(config: Any) -> Path:
    return Path(config.output_dir) / ".llmv_reward.json"
