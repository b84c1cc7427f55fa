"""The reward around any of tinker-cookbook's groups of environments."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from tinker_cookbook.rl.types import EnvGroupBuilder

from ..completions import templated
from ..completions.reward import GuardedReward, VerifierReward


class VerifiedGroupBuilder(EnvGroupBuilder):
    """`builder`, with the verifier's reward added. It has whole groups, so the tournament and the guard both work.

    Args:
        reward: its column "env_reward" is what `builder` pays a trajectory in all, which suits `correctness`.
        tokenizer: the policy's.
        columns: gives the reward's other columns from one environment, as in `lambda env: {"answer": env.answer}`.
        weight: of a plain `VerifierReward`. A `GuardedReward` is the whole reward, and has a weight of its own.
    """

    def __init__(
        self,
        builder: EnvGroupBuilder,
        reward: VerifierReward,
        tokenizer: Any,
        columns: Callable[[Any], Mapping[str, Any]] | None = None,
        weight: float = 0.1,
    ) -> None:
        if not math.isfinite(weight):
            raise ValueError(f"weight must be finite, not {weight!r}")
        self.builder, self.reward, self.tokenizer = builder, reward, tokenizer
        self.columns, self.weight = columns, weight

    async def compute_group_rewards(self, trajectory_group: list[Any], env_group: Sequence[Any]) -> list[Any]:
        own = await self.builder.compute_group_rewards(trajectory_group, env_group)
        stepwise = [sum(step.reward for step in each.transitions) for each in trajectory_group]
        rows = [self.columns(env) for env in env_group] if self.columns else [{}]
        batch = {name: [row[name] for row in rows] for name in rows[0]}
        batch |= {
            "prompts": [templated.prompt_of(self._text(each.transitions[0].ob.to_ints())) for each in trajectory_group],
            "completions": [self._completion(each.transitions) for each in trajectory_group],
            "group_ids": [0] * len(trajectory_group),
            "env_reward": [steps + final for steps, (final, _) in zip(stepwise, own, strict=True)],
        }
        values = await asyncio.to_thread(self.reward, **batch)
        is_whole = isinstance(self.reward, GuardedReward)  # The trainer adds the steps' rewards to what is given here.
        return [
            (value - steps if is_whole else final + self.weight * value, {**metrics, **self.reward.metrics})
            for value, steps, (final, metrics) in zip(values, stepwise, own, strict=True)
        ]

    async def make_envs(self) -> Sequence[Any]:
        return await self.builder.make_envs()

    async def cleanup(self) -> None:
        await self.builder.cleanup()

    def rollout_strategy(self) -> Any:
        return self.builder.rollout_strategy()

    def termination_policy(self) -> Any:
        return self.builder.termination_policy()

    def logging_tags(self) -> list[str]:
        return self.builder.logging_tags()

    def _completion(self, transitions: Sequence[Any]) -> list[dict[str, str]]:
        messages = [self._reply(transitions[0])]
        for before, after in pairwise(transitions):
            messages += [*self._between(before, after.ob.to_ints()), self._reply(after)]
        return messages

    def _between(self, before: Any, seen: list[int]) -> list[dict[str, str]]:
        """What the environment said after one action. A renderer may have rewritten the history before that."""
        known = before.ob.to_ints() + before.ac.tokens
        if seen[: len(known)] == known:
            text = self._text(seen[len(known) :])
            return templated.turns(text) or [{"role": "user", "content": text}]
        if not (turns := templated.turns(self._text(seen))):
            raise ValueError(
                "this renderer rewrites its history in a template that is unknown; make it keep the history"
            )
        if templated.opens_a_turn(self._text(before.ac.tokens)):  # Only the last is surely not the policy's forgery.
            return turns[-1:]
        return list(takewhile(lambda turn: turn["role"] != "assistant", turns[::-1]))[::-1]

    def _reply(self, transition: Any) -> dict[str, str]:
        prompt, generated = self._text(transition.ob.to_ints()[-8:]), self._text(transition.ac.tokens)
        return {"role": "assistant", "content": templated.reply_of(prompt, generated)}

    def _text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)
