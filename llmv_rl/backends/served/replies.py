"""Trusting nothing in a reply, and saying why a request was refused."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ...errors import VerifierError

Result = TypeVar("Result")

_ROUNDING = 1.01
_PAST_THE_CONTEXT = re.compile(
    r"context.(length|size|window)|maximum model length|longer than the max|token count.*exceeds|too long", re.I
)
_PAST_THE_IMAGE_LIMIT = re.compile(r"at most \d+ image|image.*(exceeds|limit)|too many images", re.I)


class UnusableReply(VerifierError):
    """The status was 200, but the body does not hold what was asked for."""


class Refused(VerifierError):
    """Sending the same request again would not help."""


def is_passing(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def refusal(where: str, status: int, message: str) -> Refused:
    if status in (401, 403):
        cause = "refused the API key"
    elif _PAST_THE_IMAGE_LIMIT.search(message):
        cause = "has an image limit that a prompt is past; show fewer frames, or raise the server's limit"
    elif status == 413 or _PAST_THE_CONTEXT.search(message):
        cause = "has a context limit that a prompt is past; raise the server's, or set max_prompt_tokens to shorten it"
    else:
        cause = "knows no such model or route" if status == 404 else "refused the request"
    return Refused(f"{where} {cause} (HTTP {status}: {message})")


def summary(error: object, key: str | None) -> str:
    """One short line, less the key, which some servers echo."""
    return " ".join((str(error).replace(key, "[key]") if key else str(error)).split())[:400]


@contextmanager
def parsing(where: str, key: str | None) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = summary(f"{type(error).__name__}: {error}", key)
        raise UnusableReply(f"{where} answered with no usable distribution or text ({cause})") from None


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
