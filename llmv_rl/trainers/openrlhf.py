"""The reward as OpenRLHF's `reward_func`."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..completions.columns import ColumnOrFunction, column
from ..completions.messages import MessageReader
from ..completions.reward import VerifierReward
from ..completions.template import MARKER
from .common import Weighted, check_one_at_a_time, load_tokenizer

logger = logging.getLogger(__name__)

# The estimators that only subtract a baseline. The others divide by a standard deviation.
UNSCALED_ESTIMATORS = ("dr_grpo", "rloo", "flash_reinforce")
# Of a prompt's end, enough to find it in a query whose start OpenRLHF has cut off, and what that may damage.
_PROMPTS_END, _DAMAGED = 64, 4
# With no tokenizer to ask, the stop token of a base model is known by its shape.
_STOP_TOKEN = re.compile(r"(?:<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|</s>|<eos>)\Z")


class RewardFailed(BaseException):
    """Not an `Exception`, because OpenRLHF swallows those and goes on without a reward."""


def openrlhf_reward(
    reward: VerifierReward,
    correctness: ColumnOrFunction | None = None,
    weight: float | None = None,
    *,
    tokenizer: Any = None,
    advantage_estimator: str | None = None,
) -> Callable[..., dict[str, Any]]:
    """Make a `reward_func` that pays `correctness + weight * reward`, and stops the rollout if either fails.

    Args:
        reward: in the outcome or process mode, as a rule on a `RewardClient`. Its one column is "labels".
        correctness: a function of `prompts`, `completions` and `labels`, as in TRL. It reads each reply as a string,
            without the thinking.
        weight: 0.1 beside `correctness`, and otherwise 1.
        tokenizer: the policy's, or its name. It is needed to take a chat template off the prompts.
        advantage_estimator: the run's `--algo.advantage.estimator`, which OpenRLHF does not tell a reward. It is
            needed beside `correctness`.
    """
    weighted = Weighted.of(reward, correctness is not None, weight)
    check_one_at_a_time(reward, "OpenRLHF", 'use a plain VerifierReward with mode="outcome"')
    if weighted.needs_unscaled_advantages and advantage_estimator not in UNSCALED_ESTIMATORS:
        raise ValueError(
            "most of OpenRLHF's estimators rescale the advantages, which blows the judge's noise up to full size. Run "
            'it with --algo.advantage.estimator dr_grpo, and say so here with advantage_estimator="dr_grpo"'
        )
    tokenizer = load_tokenizer(tokenizer)

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any], **_: Any) -> dict[str, Any]:
        try:
            batch = read_queries(queries, prompts, tokenizer, "give openrlhf_reward the policy's tokenizer=")
            batch["labels"] = [None] * len(prompts) if labels is None else labels
            scores = reward(**batch)
            correct = [0.0] * len(scores)
            if correctness:
                replies = [message["content"] for [message] in batch["completions"]]
                correct = [float(value) for value in column(batch | {"completions": replies}, correctness)]
        except Exception as error:
            logger.exception("the reward failed")
            raise RewardFailed(f"{type(error).__name__}: {error}") from error
        totals = [weighted.total(score, own) for score, own in zip(scores, correct, strict=True)]
        return write_reply(totals, correct if correctness else scores, scores)

    return reward_func


def read_queries(queries: Sequence[str], prompts: Sequence[str], tokenizer: Any, advice: str) -> dict[str, Any]:
    """Turn OpenRLHF's texts into a batch. A query is its prompt and then the completion, all in the chat template."""
    if len(queries) != len(prompts):
        raise ValueError(f"there are {len(queries)} queries for {len(prompts)} prompts")
    reader = MessageReader.of(tokenizer)
    completions = []
    for query, prompt in zip(queries, prompts, strict=True):
        generated = _after_prompt(query, prompt)
        if tokenizer is None:
            if MARKER.match(prompt.lstrip()) and MARKER.search(prompt[-_PROMPTS_END:]):
                raise ValueError(f"a prompt is in a chat template, which only its tokenizer can take off; {advice}")
            generated = _STOP_TOKEN.sub("", generated)
        cut_off = tokenizer is not None and not generated.endswith(tuple(reader.template.control_tokens.values()))
        completions.append([reader.read_generation(generated, reader.template.opens_thinking(prompt), cut_off)])
    return {"prompts": [reader.read_prompt(prompt) for prompt in prompts], "completions": completions}


def write_reply(rewards: list[float], scores: list[float], judged: list[float]) -> dict[str, Any]:
    """OpenRLHF filters by `scores`. It takes one sample's values as plain numbers."""

    def unwrapped(values: list[float]) -> list[float] | float:
        return values[0] if len(values) == 1 else values

    return {"rewards": unwrapped(rewards), "scores": unwrapped(scores), "extra_logs": {"verifier": unwrapped(judged)}}


def _after_prompt(query: str, prompt: str) -> str:
    """The query was decoded from tokens, so it may be normalised, and its start may be cut off within a letter."""
    query, prompt = unicodedata.normalize("NFC", query), unicodedata.normalize("NFC", prompt)
    if query.startswith(prompt):
        return query[len(prompt) :]
    tail, end = prompt[-_PROMPTS_END:], len(prompt) + _DAMAGED
    while (start := query.rfind(tail, 0, end)) >= 0:
        end = start + len(tail)
        if prompt.endswith(query[min(_DAMAGED, start) : end]):
            return query[end:]
        end -= 1
    raise ValueError("a query does not begin with its prompt, so its completion cannot be found")
