"""The reward as OpenRLHF's `reward_func`."""

import logging
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from ..completions import templated
from ..completions.columns import ColumnOrFunction, column
from ..completions.reward import VerifierReward
from .one_sample import check_one_at_a_time

logger = logging.getLogger(__name__)

# Of a prompt's end, enough to find it in a query whose start OpenRLHF has cut off, and what that may damage.
_PROMPTS_END, _DAMAGED = 64, 4


class RewardFailed(BaseException):
    """Not an `Exception`, because OpenRLHF swallows those and goes on without a reward."""


def openrlhf_reward(
    reward: VerifierReward, correctness: ColumnOrFunction | None = None, weight: float | None = None
) -> Callable[..., dict[str, Any]]:
    """A `reward_func` that pays `correctness + weight * reward`, and stops the rollout if either fails.

    Args:
        reward: in the outcome or process mode, as a rule on a `RewardClient`. Its one column is "labels".
        correctness: a function of `prompts`, `completions` and `labels`, as in TRL.
        weight: 0.1 beside `correctness`, and otherwise 1.
    """
    share = (0.1 if correctness else 1.0) if weight is None else weight
    check_one_at_a_time(reward, share, "OpenRLHF")

    def reward_func(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any], **_: Any) -> dict[str, Any]:
        try:
            batch = openrlhf_batch(queries, prompts, labels)
            scores = reward(**batch)
            correct = list(map(float, column(batch, correctness))) if correctness else [0.0] * len(scores)
        except Exception as error:
            logger.exception("the reward failed")
            raise RewardFailed(f"{type(error).__name__}: {error}") from error
        paid = [right + share * score for right, score in zip(correct, scores, strict=True)]
        return openrlhf_reply(paid, correct if correctness else scores, scores)

    return reward_func


def openrlhf_batch(queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any] | None) -> dict[str, Any]:
    """A query is its prompt and then the completion, all in the chat template."""
    if len(queries) != len(prompts) or not all(isinstance(each, str) for each in (*queries, *prompts)):
        raise ValueError("queries and prompts must be texts, and as many of the one as of the other")
    return {
        "prompts": list(map(templated.prompt_of, prompts)),
        "completions": list(map(_completion, queries, prompts)),
        "labels": [None] * len(prompts) if labels is None else labels,
    }


def openrlhf_reply(rewards: list[float], scores: list[float], verifiers: list[float]) -> dict[str, Any]:
    """`scores` decide OpenRLHF's filtering. It takes one sample's values as plain numbers."""
    paid, filtered, logged = (each[0] if len(each) == 1 else each for each in (rewards, scores, verifiers))
    return {"rewards": paid, "scores": filtered, "extra_logs": {"verifier": logged}}


def _completion(query: str, prompt: str) -> str:
    """The query was decoded from tokens, so it may be normalised, and its start may be cut off within a letter."""
    query, prompt = (unicodedata.normalize("NFC", each) for each in (query, prompt))
    if query.startswith(prompt):
        return templated.reply_of(prompt, query[len(prompt) :])
    tail, end = prompt[-_PROMPTS_END:], len(prompt) + _DAMAGED
    while (start := query.rfind(tail, 0, end)) >= 0:
        if prompt.endswith(query[min(_DAMAGED, start) : (end := start + len(tail))]):
            return templated.reply_of(prompt, query[end:])
        end -= 1
    raise ValueError("a query does not begin with its prompt, so its completion cannot be found")
