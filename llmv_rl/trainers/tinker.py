"""The reward around any of tinker-cookbook's groups of environments."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from tinker_cookbook.rl.types import EnvGroupBuilder

from ..completions.messages import MessageReader, Messages
from ..completions.reward import GuardedReward, VerifierReward
from .common import Weighted

# In tokens, enough to hold the policy's header and what was prefilled after it.
_PROMPTS_END = 256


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
        is_whole = isinstance(reward, GuardedReward)
        self._weighted = Weighted.of(reward, not is_whole, None if is_whole else weight)
        self.builder = builder
        self.reward = reward
        self.tokenizer = tokenizer
        self.columns = columns

    async def compute_group_rewards(self, trajectory_group: list[Any], env_group: Sequence[Any]) -> list[Any]:
        own_results = await self.builder.compute_group_rewards(trajectory_group, env_group)
        episodes = [trajectory.transitions for trajectory in trajectory_group]
        step_rewards = [sum(transition.reward for transition in episode) for episode in episodes]
        env_rewards = [steps + final for steps, (final, _) in zip(step_rewards, own_results, strict=True)]

        reader = MessageReader.of(self.tokenizer)
        rows = [self.columns(env) for env in env_group] if self.columns else [{}]
        batch = {name: [row[name] for row in rows] for name in rows[0]}
        batch |= {
            "prompts": [reader.read_prompt(reader.decode(episode[0].ob.to_ints())) for episode in episodes],
            "completions": [_read_episode(reader, episode) for episode in episodes],
            "completion_ids": [[token for step in episode for token in step.ac.tokens] for episode in episodes],
            "group_ids": [0] * len(episodes),
            "env_reward": env_rewards,
        }
        metrics: dict[str, float] = {}  # This call's own, since other groups are scored at the same time.
        values = await asyncio.to_thread(self.reward, **batch, log_metric=metrics.__setitem__)

        totals = [self._weighted.total(value, own) for value, own in zip(values, env_rewards, strict=True)]
        # The trainer adds the steps' rewards to what is given here.
        return [
            (total - steps, {**own_metrics, **metrics})
            for total, steps, (_, own_metrics) in zip(totals, step_rewards, own_results, strict=True)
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


def _read_episode(reader: MessageReader, transitions: Sequence[Any]) -> Messages:
    messages = [_read_action(reader, transitions[0])]
    for before, after in pairwise(transitions):
        messages += [*_read_observation(reader, before, after.ob.to_ints()), _read_action(reader, after)]
    return messages


def _read_action(reader: MessageReader, transition: Any) -> dict[str, Any]:
    opened = reader.template.opens_thinking(reader.decode(transition.ob.to_ints()[-_PROMPTS_END:]))
    cut_off = transition.ac.stop_reason == "length"
    return reader.read_generation(reader.decode(transition.ac.tokens), opened, cut_off)


def _read_observation(reader: MessageReader, before: Any, seen: list[int]) -> Messages:
    """What the environment said after one action."""
    known = before.ob.to_ints() + before.ac.tokens
    if seen[: len(known)] == known:
        return reader.read_observation(reader.decode(seen[len(known) :]))
    # The renderer has rewritten the history, as some do to drop earlier thinking.
    messages = reader.read_prompt(reader.decode(seen))
    if isinstance(messages, str):
        raise ValueError("this renderer rewrites its history, and not in the tokenizer's template; make it keep it")
    if reader.opens_a_turn(reader.decode(before.ac.tokens)):  # Only the last is surely not the policy's forgery.
        return messages[-1:]
    return list(takewhile(lambda message: message["role"] != "assistant", messages[::-1]))[::-1]
