"""Reading a server's replies without trusting them: its faults, its logprobs and its counts of tokens."""

import math
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import VerifierError
from ...scale import Scale
from ..base import PromptRefused, Reading, Refused

# A request or a reply, in whatever shape the server likes. `parsing` turns a wrong guess at it into an error.
Json = Any

# Servers send -9999, or minus infinity, for a logprob that they do not have. No model's own comes near.
UNKNOWN_LOGPROB_BELOW = -1000.0
_ROUNDING = 0.01

NO_LOGPROBS_ADVICE = "use a model that gives logprobs, or make this one the analyst of another (analyst=, --analyst)"
NO_THINKING_ADVICE = (
    'turn thinking off with extra_body: {"thinking": {"type": "disabled"}} for DeepSeek, {"reasoning_effort": "none"} '
    'for OpenAI and Ollama, or {"chat_template_kwargs": {"enable_thinking": false}} for open models; '
    "Gemini needs thinking_budget=0"
)

_FLAGGED = re.compile(r"moderation|flagged|content.?(filter|policy|management)", re.I)
_OUT_OF_MONEY = re.compile(r"insufficient.(quota|balance|credits|funds)|billing.hard.limit|credit balance", re.I)
_PAST_THE_IMAGE_LIMIT = re.compile(r"at most \d+ image|image.*(exceeds|limit)|too many images", re.I)
_PAST_THE_CONTEXT = re.compile(r"context.(length|size|window)|longer than the max|token count.*exceeds|too long", re.I)
# Gateways pass these on as a 429 or a 500. The looser pattern would also take "took too long" for one.
_SURELY_PAST_THE_CONTEXT = re.compile(
    r"maximum (context|model) length|context.length.exceeded|exceeds the (available )?context"
    r"|(prompt|input) is too (long|large)|request too large",
    re.I,
)

_ENDED_BY_THE_MODEL = {"none", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "word"}
_OUT_OF_TOKENS = {"length", "limit", "max_tokens", "model_length"}
_BROKEN_OFF = {"abort", "aborted", "cancelled", "error", "insufficient_system_resource", "other", "timeout"}


class TransientError(VerifierError):
    """A fault that may pass. `retry_after` is how many seconds the server asked us to wait, if it did."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnusableReply(VerifierError):
    """The status was 200, but the body does not hold what was asked for."""


class FilteredReply(UnusableReply):
    """A filter, or the like, ended the reply. A second draw may pass it, and a third is unlikely to."""


class Cost(TypedDict, total=False):
    """The fields that count tokens in a `Reading` or an `Analysis`."""

    prompt_tokens: int
    computed_tokens: int
    output_tokens: int


def http_fault(where: str, status: int, said: str, headers: Mapping[str, str]) -> VerifierError:
    """Tell from an HTTP error whether the fault may pass, lies with one prompt, or would meet every request."""

    def message(cause: str) -> str:
        return f"{where} {cause} (HTTP {status}: {said})"

    # First, because such a reply quotes the policy's text, which could pass for any of the causes below.
    if status in (400, 403) and _FLAGGED.search(said):
        return PromptRefused(message("refused a prompt that its moderation flagged"), status, said)
    retry_after = _retry_after(headers)
    is_out_of_money = bool(_OUT_OF_MONEY.search(said))
    is_too_long = status == 413 or bool(_SURELY_PAST_THE_CONTEXT.search(said))
    may_pass = status in (408, 409, 429) or (status >= 500 and status != 501)
    # OpenRouter's answer while the requests in flight hold all of the credit.
    is_credit_held = status == 402 and retry_after is not None
    if is_credit_held or (may_pass and not is_out_of_money and not is_too_long):
        return TransientError(message("failed"), retry_after)

    kind = Refused
    if status == 402 or is_out_of_money:
        cause = "says that the account's quota or credit is spent"
    elif status != 401 and re.search(r"thinking.?(budget|config|level)", said, re.I):
        cause = "refuses this thinking_budget; thinking_budget=None leaves it to the model, which suits only an analyst"
    elif status != 401 and re.search("logprobs|reasoning.effort", said, re.I):
        cause = f"refuses to give logprobs; GPT-5 needs reasoning_effort 'none' in extra_body; or {NO_LOGPROBS_ADVICE}"
    elif status in (401, 403):
        cause = "refused the API key"
    elif _PAST_THE_IMAGE_LIMIT.search(said):
        kind = PromptRefused
        cause = "has an image limit that a prompt is past; show fewer frames, or raise the server's limit"
    elif is_too_long or _PAST_THE_CONTEXT.search(said):
        kind = PromptRefused
        cause = "has a context limit that a prompt is past; raise the server's, or set max_prompt_tokens to shorten it"
    elif status in (404, 410):
        cause = "knows no such model or route; if the model is retired or closed to this account, name another model"
    elif 300 <= status < 400:
        target = headers.get("location", "another address").partition("?")[0]
        cause = (
            f"redirects to {target:.200}, and keys and prompts follow no redirect; give that address if you trust it"
        )
    else:
        cause = "refused the request"
    return kind(message(cause), status, said)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def cut_prompt_error(tokens_read: int) -> PromptRefused:
    return PromptRefused(
        f"the server cut a prompt off at its context limit, and read only {tokens_read:,} tokens of it. Raise that "
        "limit (Ollama: OLLAMA_CONTEXT_LENGTH; SGLang: --context-length; llama.cpp: --ctx-size), or on vLLM, SGLang "
        "and llama.cpp set max_prompt_tokens to shorten prompts"
    )


def redact(error: object, keys: Collection[str]) -> str:
    """Give `error` as one short line without the keys, which some servers echo."""
    text = str(error)
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[key]").replace(key.removeprefix("Bearer "), "[key]")
    return " ".join(text.split())[:400]


@contextmanager
def parsing(where: str, keys: Collection[str] = (), reply: str = "") -> Iterator[None]:
    """Turn whatever a malformed reply makes the code inside raise into `UnusableReply`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "a field is missing or of the wrong kind"
        if reply:
            cause += f"; the reply was {reply}"
        raise UnusableReply(f"{where} answered with no usable distribution or text ({redact(cause, keys)})") from None
    except (Refused, FilteredReply) as error:  # These may quote the model, which may quote anything.
        if any(key in str(error) for key in keys):
            raise type(error)(redact(error, keys)) from None
        raise


def as_string(field: object) -> str:
    if not isinstance(field, str):
        raise TypeError("not a string")
    return field


def ran_out_of_tokens(finish_reason: object) -> bool:
    """Say whether the limit on tokens ended a reply, and raise unless that or the model did. Some APIs do not say."""
    reason = str(getattr(finish_reason, "name", finish_reason) or None).lower()
    if reason in _BROKEN_OFF:
        raise ValueError(f"the server broke the reply off: {reason}")
    if reason not in _ENDED_BY_THE_MODEL | _OUT_OF_TOKENS:
        raise FilteredReply(f"the server gave no usable reply, as it was ended by {reason!r:.60} and not by the model")
    return reason in _OUT_OF_TOKENS


def token_cost(prompt: int | None, cached: int | None, output: int | None) -> Cost:
    sent = int(prompt or 0)
    return Cost(prompt_tokens=sent, computed_tokens=sent - int(cached or 0), output_tokens=int(output or 0))


def usage_cost(reply: Json) -> Cost:
    """Read an OpenAI-style `usage`, which a server may leave out."""
    usage = reply.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    return token_cost(usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))


def probabilities(logprobs: Sequence[Json]) -> list[float]:
    """Check the logprobs of different tokens at one position, and exponentiate them."""
    if not logprobs or not all(type(logprob) in (int, float) and logprob < _ROUNDING for logprob in logprobs):
        raise ValueError(f"{list(logprobs)[:3]} are no logprobs")
    weights = [math.exp(logprob) for logprob in logprobs]
    if sum(weights) > 1 + _ROUNDING:
        raise ValueError(f"the probabilities sum to {sum(weights):.3g}")
    return weights


def sum_spellings(weights: Mapping[int, float], score_ids: Sequence[Sequence[int]]) -> list[float]:
    """Sum each score's spellings, all of which must have been reported."""
    return [sum(weights[token] for token in spellings) for spellings in score_ids]


def read_by_id(
    logprobs: Mapping[int, float],
    score_ids: Sequence[Sequence[int]],
    scale: Scale,
    max_error: float,
    **cost: Unpack[Cost],
) -> Reading:
    """Make a reading from the logprobs of every score token, and of any others that came with them."""
    weights = dict(zip(logprobs, probabilities(list(logprobs.values())), strict=True))
    scores = sum_spellings(weights, score_ids)
    hidden = [score for score, ids in enumerate(score_ids) for token in ids if logprobs[token] < UNKNOWN_LOGPROB_BELOW]
    rest = max(0.0, 1 - sum(weights.values()))
    bound = error_bound(scale, np.array(scores), hidden, rest, rest) if hidden and any(scores) else 0.0
    if bound > max_error:
        raise PromptRefused(
            f"the engine gave no logprob (-9999) for {len(hidden)} score tokens, which could move this one by "
            f"{bound:.3f}, over max_error={max_error:g}; run it on another GPU backend, or use another engine"
        )
    return Reading(scores, sum(scores), error_bound=bound, **cost)


def error_bound(scale: Scale, seen: NDArray[np.float64], hidden: ArrayLike, ceiling: float, rest: float) -> float:
    """Give the furthest that the true expected score could be from that of the probabilities `seen`.

    `hidden` has the score of each spelling that was not shown. Each holds at most `ceiling`, the least
    that was shown, and all together at most `rest`. The worst case fills them from one end of the scale.
    """
    values = np.array(scale.values)
    rising = np.sort(values[np.asarray(hidden, dtype=int)])
    added = np.diff(np.minimum(ceiling * np.arange(len(rising) + 1), rest))
    expected = seen @ values / seen.sum()
    bound = 0.0
    for filled in (rising, rising[::-1]):
        moved = (seen @ values + (added * filled).cumsum()) / (seen.sum() + added.cumsum())
        bound = max(bound, float(np.abs(moved - expected).max(initial=0.0)))
    return bound
