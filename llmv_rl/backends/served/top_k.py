"""Scores from an API that shows only its likeliest tokens, and whose reply cannot be prefilled."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...scale import Scale
from ...trajectory import Frame
from ..base import Analysis, Prompt, Reading
from ..template import runs
from .replies import Refused, probabilities

TOP_K = 20
# Room for a tag before the score, which some models write although they are told not to.
REPLY_TOKENS = 12

# The sampled token, and the likeliest tokens with their logprobs.
Position = tuple[str, Sequence[tuple[str, float]]]
Turn = tuple[str, list[str | Frame]]

_EMPHASIS = str.maketrans("", "", "*`")
# After these, what looked like a score was the start of "I'm", "A careful", "10" or "7.5".
_GOES_ON = re.compile(r"['\u2019]\w| ?\w|[.,]\d")

# With no tokenizer to ask, these are the shapes that control tokens take in open models.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c]|[^<>\s]{1,40}\|>|/?(?:s|bos|eos|think|image|tool_\w+|(?:start|end)_of_\w+)>)|\[(?=/?[A-Z_]{4,20}\])"
)


def conversation(prompt: Prompt) -> list[Turn]:
    """Roles and contents. An analysis becomes a turn of its own, and the prefilled tag a request for its value."""
    question = [piece for piece in runs(prompt.parts, _as_text) if piece != ""]
    if not prompt.prefill:
        return [("user", question)]
    analysis, tag = _split(prompt.prefill)
    request = f"Reply with only what goes inside {tag}, with no tag and no other word."
    if analysis:
        return [("user", question), ("assistant", [_as_text(analysis)]), ("user", [request])]
    return [("user", [*question[:-1], f"{question[-1]}\n{request}"])]


def read_top_k(positions: Sequence[Position], prompt: Prompt, scale: Scale, max_error: float, **cost: Any) -> Reading:
    """Read at the start of the reply or just after the tag, whichever has more mass on the scale."""
    tag = _split(prompt.prefill)[1]
    plain = [(s.translate(_EMPHASIS), [(t.translate(_EMPHASIS), lp) for t, lp in top]) for s, top in positions]
    spellings = [spelling for token in scale.tokens for spelling in scale.spellings(token)]
    scores = np.array([index for index, token in enumerate(scale.tokens) for _ in scale.spellings(token)])
    readable, written = [], ""
    for sampled, likeliest in plain:
        weights = probabilities([logprob for _, logprob in likeliest])
        seen, unseen = np.zeros(len(scale)), np.ones(len(spellings), dtype=bool)
        for (token, _), weight in zip(likeliest, weights, strict=True):
            spelling = _less_the_tag(written, token, tag)
            if spelling in spellings:
                seen[scores[spellings.index(spelling)]] += weight
                unseen[spellings.index(spelling)] = False
        readable.append((seen, scores[unseen], min(weights), max(0.0, 1 - sum(weights))))
        gave_a_score = _less_the_tag(written, sampled, tag) in spellings
        written += sampled
        if not tag.startswith(written.strip()):
            break
    seen, hidden, ceiling, rest = max(readable, key=lambda each: each[0].sum())
    bound = error_bound(scale, seen, hidden, ceiling, rest) if seen.any() else 0.0
    if bound > max_error:
        raise Refused(
            f"scores outside the API's likeliest tokens could move this one by {bound:.3f}, over "
            f"max_error={max_error:g}; use a shorter scale, a larger model, or a vLLM, SGLang or llama.cpp server"
        )
    reply = "".join(sampled for sampled, _ in plain)
    # Prose that was an unlucky draw leaves the distribution sound.
    if _GOES_ON.match(reply, len(written)) if gave_a_score else seen.sum() < 0.5:
        raise Refused(f"the model replied {reply!r:.80}, which is no score; try another scale or model")
    return Reading(seen.tolist(), float(seen.sum()), error_bound=bound, **cost)


def whole_analysis(texts: Sequence[str | None], cut_off: bool, **cost: Any) -> Analysis:
    """Thoughts and answer together."""
    text = "\n\n".join(each for each in texts if each)
    if not text and cut_off:
        raise Refused("the analyst spent all its tokens on thoughts that it does not show; raise reasoning_tokens")
    if not text:
        raise ValueError("the analysis is empty")
    return Analysis(text, cut_off=cut_off, **cost)


def error_bound(scale: Scale, seen: Any, hidden: Sequence[int] | Any, ceiling: float, rest: float) -> float:
    """The furthest that the expected score could be from that of `seen`.

    `hidden` has the score of each spelling that was not shown. Each holds at most `ceiling`, the least
    that was shown, and all together at most `rest`. The worst case fills them from one end of the scale.
    """
    values = np.array(scale.values)
    rising = np.sort(values[np.asarray(hidden, dtype=int)])
    added = np.diff(np.minimum(ceiling * np.arange(len(rising) + 1), rest))
    expected = seen @ values / seen.sum()
    moved = [(seen @ values + (added * end).cumsum()) / (seen.sum() + added.cumsum()) for end in (rising, rising[::-1])]
    return float(np.abs(np.concatenate(moved) - expected).max(initial=0.0))


def _less_the_tag(written: str, token: str, tag: str) -> str | None:
    """What `token` would add after the tag, or in its place; a tokenizer may fuse the tag's end with the score."""
    if not written.strip():
        return token
    whole = (written + token).lstrip()
    return whole[max(len(tag), len(written.lstrip())) :] if whole.startswith(tag) else None


def _split(prefill: str) -> tuple[str, str]:
    analysis, _, tag = prefill.rstrip().rpartition("\n")
    return analysis.strip(), tag


def _as_text(text: str) -> str:
    return _CONTROL_TOKEN.sub(r"\g<0> ", text)
