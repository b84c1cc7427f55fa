"""Trusting nothing in a reply, and saying why a request was refused."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ...errors import VerifierError
from ..base import Refused

Result = TypeVar("Result")

_ROUNDING = 1.01
_PAST_THE_CONTEXT = re.compile(
    r"context.(length|size|window)|maximum model length|longer than the max|token count.*exceeds|too long", re.I
)
_PAST_THE_IMAGE_LIMIT = re.compile(r"at most \d+ image|image.*(exceeds|limit)|too many images", re.I)
_OUT_OF_MONEY = re.compile(r"insufficient.(quota|balance|credits|funds)|billing.hard.limit|credit balance", re.I)
_ENDED = {"none", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "word"}
_OUT_OF_TOKENS = {"length", "limit", "max_tokens", "model_length"}
_BROKEN_OFF = {"abort", "aborted", "cancelled", "error", "insufficient_system_resource", "other", "timeout"}

NO_LOGPROBS = "use a model that gives logprobs, or make this one the analyst of another (analyst=, --analyst)"
NO_THINKING = (
    'turn thinking off with extra_body: {"thinking": {"type": "disabled"}} for DeepSeek, {"reasoning_effort": "none"} '
    'for OpenAI and Ollama, or {"chat_template_kwargs": {"enable_thinking": false}} for open models; '
    "Gemini needs thinking_budget=0"
)


class UnusableReply(VerifierError):
    """The status was 200, but the body does not hold what was asked for."""


class Withheld(UnusableReply):
    """A filter, or the like, ended the reply. A second draw may pass it, and a third is unlikely to."""


def is_passing(status: int, said: object) -> bool:
    return (status in (408, 409, 429) or (status >= 500 and status != 501)) and not _OUT_OF_MONEY.search(str(said))


def refusal(where: str, status: int, message: str) -> Refused:
    if status in (402, 429) or _OUT_OF_MONEY.search(message):
        cause = "says that the account's quota or credit is spent"
    elif status != 401 and re.search(r"thinking.?(budget|config|level)", message, re.I):
        cause = "refuses this thinking_budget; thinking_budget=None leaves it to the model, which suits only an analyst"
    elif status != 401 and re.search("logprobs|reasoning.effort", message, re.I):
        cause = f"refuses to give logprobs; GPT-5 needs reasoning_effort 'none' in extra_body, or else {NO_LOGPROBS}"
    elif status in (401, 403):
        cause = "refused the API key"
    elif _PAST_THE_IMAGE_LIMIT.search(message):
        cause = "has an image limit that a prompt is past; show fewer frames, or raise the server's limit"
    elif status == 413 or _PAST_THE_CONTEXT.search(message):
        cause = "has a context limit that a prompt is past; raise the server's, or set max_prompt_tokens to shorten it"
    elif status in (404, 410):
        cause = "knows no such model or route; if the model is retired or closed to this account, name another model"
    else:
        cause = "refused the request"
    return Refused(f"{where} {cause} (HTTP {status}: {message})", status, message)


def summary(error: object, keys: Collection[str]) -> str:
    """One short line, less the keys, which some servers echo."""
    text = str(error)
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[key]").replace(key.removeprefix("Bearer "), "[key]")
    return " ".join(text.split())[:400]


@contextmanager
def parsing(where: str, keys: Collection[str] = (), reply: bytes = b"") -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "a field is missing or of the wrong kind"
        cause += f"; the reply was {reply.decode(errors='replace')}" if reply else ""
        raise UnusableReply(f"{where} answered with no usable distribution or text ({summary(cause, keys)})") from None
    except (Refused, Withheld) as error:  # These may quote the model, which may quote anything.
        if any(key in str(error) for key in keys):
            raise type(error)(summary(error, keys)) from None
        raise


def ran_out_of_tokens(finish: object) -> bool:
    """Raises unless the model itself or the limit on tokens ended the reply. Some APIs give no reason."""
    reason = str(getattr(finish, "name", finish) or None).lower()
    if reason in _BROKEN_OFF:
        raise ValueError(f"the server broke the reply off: {reason}")
    if reason not in _ENDED | _OUT_OF_TOKENS:
        raise Withheld(f"the server gave no usable reply, as it was ended by {reason!r:.60} and not by the model")
    return reason in _OUT_OF_TOKENS


def probabilities(logprobs: Sequence[Any]) -> list[float]:
    """Of different tokens at one position."""
    if not logprobs or not all(type(each) in (int, float) and each < _ROUNDING - 1 for each in logprobs):
        raise ValueError(f"{list(logprobs)[:3]} are no logprobs")
    weights = [math.exp(each) for each in logprobs]
    if sum(weights) > _ROUNDING:
        raise ValueError(f"the probabilities sum to {sum(weights):.3g}")
    return weights


def by_score(weights: Mapping[int, float], score_ids: Sequence[Sequence[int]]) -> list[float]:
    """Sum each score's spellings, all of which must have been reported."""
    return [sum(weights[token] for token in spellings) for spellings in score_ids]


def token_counts(usage: Any) -> dict[str, Any]:
    """From an OpenAI-style `usage`, which a server may leave out."""
    usage = usage or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    return counts(usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))


def counts(prompt: int | None, cached: int | None, output: int | None) -> dict[str, Any]:
    """The cost fields of a `Reading` or an `Analysis`."""
    asked = int(prompt or 0)
    return {"prompt_tokens": asked, "computed_tokens": asked - int(cached or 0), "output_tokens": int(output or 0)}
