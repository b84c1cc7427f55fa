"""Shortening a prompt until it fits a number of tokens."""

from collections.abc import Callable
from dataclasses import replace

from ..errors import VerifierError
from ..text import shorten
from .base import Excerpt, Prompt

SHORTEST_EXCERPT = 48
# No excerpt with more characters than this for each token of the context can fit.
MOST_CHARACTERS_A_TOKEN = 32


def fit(prompt: Prompt, max_tokens: int, count_tokens: Callable[[Prompt], int]) -> Prompt:
    """Cap all excerpts at one length, so that the longest give way first, and lower it until they fit."""
    cap = min(_longest_excerpt(prompt), max_tokens * MOST_CHARACTERS_A_TOKEN)
    while (tokens := count_tokens(fitted := capped(prompt, cap))) > max_tokens:
        if cap <= SHORTEST_EXCERPT:
            raise VerifierError(
                f"a prompt needs {tokens:,} tokens even when shortened, and the limit is {max_tokens:,}; "
                "use fewer frames or shorter criteria, or raise max_prompt_tokens"
            )
        cap = max(SHORTEST_EXCERPT, int(cap * min(0.95, max_tokens / tokens)))
    return fitted


def capped(prompt: Prompt, characters: int) -> Prompt:
    """The same object if no excerpt is longer."""
    if _longest_excerpt(prompt) <= characters:
        return prompt
    parts = (Excerpt(shorten(part.text, characters)) if isinstance(part, Excerpt) else part for part in prompt.parts)
    return replace(prompt, parts=tuple(parts))


def _longest_excerpt(prompt: Prompt) -> int:
    return max((len(part.text) for part in prompt.parts if isinstance(part, Excerpt)), default=0)
