"""The reward in slime: each sample is scored as it ends, and whole groups are paid once a rollout is complete."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from ..completions.batch import Sample
from ..completions.messages import MessageReader
from ..completions.reward import GuardedReward, VerifierReward
from .common import Weighted, load_tokenizer, lone_reward, pay_groups, score_early

THREADS = 256
# Our key in a sample's metadata, and in that of the data source, which slime saves with each checkpoint.
_KEY = "llmv"
_BY_GROUP = ("grpo", "gspo", "cispo")


def slime_reward(
    reward: VerifierReward,
    correctness: Callable[..., Any] | None = None,
    weight: float | None = None,
    generate_rollout: Callable[..., Any] | None = None,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make the functions for slime's `--custom-rm-path` and `--rollout-function-path`, in that order.

    The reward's columns are "label" and the keys of a sample's metadata. A `GuardedReward` is the whole reward. Any
    other pays `correctness + weight * reward`.

    Args:
        correctness: a reward function of slime's, `async (args, sample) -> float`. It gives the column "env_reward".
        weight: 0.1 beside `correctness`, and otherwise 1.
        generate_rollout: your own rollout function, if it is not slime's default.
    """
    adapter = _Adapter(Weighted.of(reward, correctness is not None, weight), correctness, generate_rollout)
    return adapter.reward_model, adapter.generate_rollout


class _Adapter:
    def __init__(
        self, weighted: Weighted, correctness: Callable[..., Any] | None, generate_rollout: Callable[..., Any] | None
    ) -> None:
        self._weighted, self._reward = weighted, weighted.reward
        self._correctness = correctness
        self._generate_rollout = generate_rollout
        self._threads = ThreadPoolExecutor(THREADS, "llmv-slime")
        self._args: Any = None

    async def reward_model(self, args: Any, sample: Any, **_: Any) -> float:
        """Score one sample, and give what it earns by itself. Evaluation reports this."""
        if self._args is None:
            raise ValueError("the reward needs both of its hooks, to pay whole groups; set --rollout-function-path too")
        if isinstance(sample, list):
            raise ValueError(
                "the reward takes one sample for each rollout, and finds the groups itself; drop --group-rm"
            )
        own = float(await self._correctness(args, sample)) if self._correctness else 0.0
        scored = await asyncio.get_running_loop().run_in_executor(self._threads, self._score, sample, own)
        sample.metadata = {**(sample.metadata or {}), _KEY: (scored, own)}
        return self._weighted.total(lone_reward(self._reward, scored), own)

    def generate_rollout(self, args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
        """Run a rollout, and then replace each sample's reward by what it earns within its group."""
        if self._args is None:
            self._check_args(args)
            self._args = args
            if isinstance(self._reward, GuardedReward) and _KEY in data_source.metadata:
                self._reward.load_state_dict(data_source.metadata[_KEY])
        output = self._run(args, rollout_id, data_source, evaluation=evaluation)
        if evaluation:
            return output

        samples = [sample for group in output.samples for sample in group]
        if not all(_KEY in getattr(sample, "metadata", ()) for sample in samples):
            raise ValueError("a sample was not scored: set --custom-rm-path, and leave each sample's reward to it")
        scored, own_rewards = zip(*(sample.metadata.pop(_KEY) for sample in samples), strict=True)
        group_ids = [number for number, group in enumerate(output.samples) for _ in group]
        values, metrics = pay_groups(self._reward, scored, group_ids)
        # slime plots only the keys under "rollout/" against the rollout's number.
        output.metrics = (output.metrics or {}) | {f"rollout/{name}": value for name, value in metrics.items()}
        for sample, value, own in zip(samples, values, own_rewards, strict=True):
            sample.reward = self._weighted.total(value, own)
        if isinstance(self._reward, GuardedReward):
            data_source.metadata[_KEY] = self._reward.state_dict()
        return output

    def _run(self, *arguments: Any, **named: Any) -> Any:
        if self._generate_rollout:
            return self._generate_rollout(*arguments, **named)
        from slime.rollout.sglang_rollout import generate_rollout

        return generate_rollout(*arguments, **named)

    def _check_args(self, args: Any) -> None:
        if args.reward_key:
            raise ValueError("the reward is one number, so drop --reward-key")
        if not self._weighted.needs_unscaled_advantages:
            return
        changes = []
        if args.advantage_estimator not in _BY_GROUP:
            changes.append("use --advantage-estimator grpo")
        if args.grpo_std_normalization:
            changes.append("add --disable-grpo-std-normalization")
        if args.normalize_advantages:
            changes.append("drop --normalize-advantages")
        if changes:
            advice = ", and ".join(changes)
            raise ValueError(f"slime would rescale the advantages, which blows up the judge's noise; {advice}")

    @cached_property
    def _reader(self) -> MessageReader:
        tokenizer = load_tokenizer(self._args.hf_checkpoint, trust_remote_code=True)  # As slime itself loads it.
        return MessageReader.of(tokenizer, self._args.apply_chat_template_kwargs)

    def _score(self, sample: Any, own: float) -> Sample:
        start = len(sample.tokens) - sample.response_length
        prompt, ids = self._reader.decode(sample.tokens[:start]), sample.tokens[start:]
        mask = sample.loss_mask
        if mask is None:
            mask = [1] * len(ids)
        elif getattr(self._args, "mask_offpolicy_in_partial_rollout", False):
            mask = self._reader.find_mask(ids)  # The loss mask then hides some of the policy's own tokens too.
        row = {
            **(sample.metadata or {}),
            "prompts": self._reader.read_prompt(sample.prompt) if isinstance(sample.prompt, str) else sample.prompt,
            "completions": self._reader.read_episode(prompt, ids, mask, cut_off=sample.status.name == "TRUNCATED"),
            "completion_ids": ids,
            "label": sample.label,
        }
        if self._correctness:
            row["env_reward"] = own
        if images := (sample.multimodal_inputs or {}).get("images"):
            row["images"] = images
        return score_early(self._reward, row)
