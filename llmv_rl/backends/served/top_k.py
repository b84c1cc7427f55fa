"""Scores from an API that shows only its likeliest tokens, and whose reply cannot be prefilled."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from ...scale import Scale
from ...trajectory import Frame
from ..base import Analysis, Prompt, PromptRefused, Reading
from ..template import merge_text
from .replies import NO_THINKING_ADVICE, UNKNOWN_LOGPROB_BELOW, Cost, error_bound, probabilities

TOP_K = 20
# Room for a tag before the score, which some models write although they are told not to.
REPLY_TOKENS = 12
# Stands for an alternative that can be no score.
NO_SCORE_TOKEN = "\0"

# The sampled token, and the likeliest tokens with their logprobs.
Position = tuple[str, Sequence[tuple[str, float]]]
# A role and its content.
Message = tuple[str, list[str | Frame]]

_EMPHASIS = str.maketrans("", "", "*`")
# After these, what looked like a score was the start of "I'm", "A careful", "10" or "7.5".
_GOES_ON = re.compile(r"['\u2019]\w| ?\w|[.,]\d")
_THOUGHTS_BEGIN = re.compile(r"\s*(?:<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|\u25c1think|<\|channel)")
_THOUGHTS_END = re.compile(
    r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|\u25c1/think\u25b7|final<\|message\|>|<channel\|>"
)
# With no tokenizer to ask, these are the shapes that control tokens take in open models.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c]|[^<>\s]{1,40}\|>|/?(?:s|bos|eos|think|image|tool_\w+|(?:start|end)_of_\w+)>)|\[(?=/?[A-Z_]{4,20}\])"
)


class _ShownScores(NamedTuple):
    """What one position shows of the scale, as `error_bound` takes it."""

    seen: NDArray[np.float64]
    hidden: list[int]
    ceiling: float
    rest: float


def conversation(prompt: Prompt, for_a_score: bool) -> list[Message]:
    """Write a prompt as messages. An analysis becomes one of its own, and the prefilled tag a request for its value."""
    question = [piece for piece in merge_text(prompt.parts, _escape) if piece != ""]
    if not for_a_score:
        return [("user", question)]
    analysis, tag = _split_prefill(prompt.prefill)
    request = "Write no other word."
    if tag:
        request = f"Reply with only what goes inside {tag}, with no tag and no other word."
    if analysis:
        return [("user", question), ("assistant", [_escape(analysis)]), ("user", [request])]
    return [("user", [*question[:-1], f"{question[-1]}\n{request}"])]


def after_thoughts(positions: Sequence[Position], thoughts: str | None, answer: str | None) -> Sequence[Position]:
    """Give the positions of the answer. Some servers' logprobs begin with the thinking, which may hold a draft score.

    `thoughts` and `answer` are the two as the server told them apart, if it did.
    """
    text = "".join(sampled for sampled, _ in positions)
    start = _start_of_the_answer(text, (thoughts or "").strip(), (answer or "").strip())
    if start is None:
        return positions
    if start < 0 or not text[start:].strip():
        raise PromptRefused(f"the model thought, and its logprobs hold no score after that; {NO_THINKING_ADVICE}")
    index = 0
    while start >= len(positions[index][0]):
        start -= len(positions[index][0])
        index += 1
    sampled, likeliest = positions[index]
    # The thinking may end within a token. An alternative that does not end it in the same way is no score.
    alternatives = [
        (token[start:] if token.startswith(sampled[:start]) else NO_SCORE_TOKEN, logprob)
        for token, logprob in likeliest
    ]
    return [(sampled[start:], alternatives), *positions[index + 1 :]]


def _start_of_the_answer(text: str, thoughts: str, answer: str) -> int | None:
    """Find where the answer begins in `text`: `None` if no thinking has to be skipped, and -1 if there is no answer."""
    ends = list(_THOUGHTS_END.finditer(text))
    if ends:
        return ends[-1].end()
    if not thoughts or (answer and text.strip() == answer):
        return None
    if not answer:
        return None if _THOUGHTS_BEGIN.match(text) else -1
    if len(thoughts) > len(answer) and thoughts.startswith(text.strip()):
        return -1
    is_only_in_the_answer = thoughts in answer and text.count(thoughts) == answer.count(thoughts)
    if thoughts in text and not is_only_in_the_answer:
        return text.find(answer, text.index(thoughts) + len(thoughts))
    return text.rfind(answer)


def read_top_k(
    positions: Sequence[Position], prompt: Prompt, scale: Scale, max_error: float, **cost: Unpack[Cost]
) -> Reading:
    """Read the score at the start of the reply or just after its tag, whichever has more mass on the scale."""
    _, tag = _split_prefill(prompt.prefill)
    positions = [_without_emphasis(position) for position in positions]
    score_of = {spelling: score for score, token in enumerate(scale.tokens) for spelling in scale.spellings(token)}
    candidates = []
    written = ""
    for sampled, likeliest in positions:
        alternatives = [(_after_the_tag(written, token, tag), logprob) for token, logprob in likeliest]
        candidates.append(_shown_scores(alternatives, score_of, len(scale)))
        sampled_a_score = _after_the_tag(written, sampled, tag) in score_of
        written += sampled
        if not tag.startswith(written.strip()):
            break
    shown = max(candidates, key=lambda candidate: candidate.seen.sum())
    mass = float(shown.seen.sum())
    bound = error_bound(scale, *shown) if mass else 0.0
    if bound > max_error:
        raise PromptRefused(
            f"scores outside the API's likeliest tokens could move this one by {bound:.3f}, over "
            f"max_error={max_error:g}; use a shorter scale such as scale='yes_no', a larger model, "
            "or a vLLM, SGLang or llama.cpp server"
        )
    reply = "".join(sampled for sampled, _ in positions)
    # Prose that was an unlucky draw leaves the distribution sound.
    is_prose = bool(_GOES_ON.match(reply, len(written))) if sampled_a_score else mass < 0.5
    if is_prose:
        advice = NO_THINKING_ADVICE if _THOUGHTS_BEGIN.match(reply) else "try another scale or model"
        raise PromptRefused(f"the model replied {reply!r:.80}, which is no score; {advice}")
    return Reading(shown.seen.tolist(), mass, error_bound=bound, **cost)


def whole_analysis(texts: Sequence[str | None], cut_off: bool, **cost: Unpack[Cost]) -> Analysis:
    """Join a reply's thoughts and answer into one analysis."""
    text = "\n\n".join(part for part in texts if part)
    if not text and cut_off:
        raise PromptRefused(
            "the analyst spent all its tokens on thoughts that it does not show; raise reasoning_tokens, "
            f"or {NO_THINKING_ADVICE}"
        )
    if not text:
        raise ValueError("the analysis is empty")
    return Analysis(text, cut_off=cut_off, **cost)


def _shown_scores(alternatives: Sequence[tuple[str, float]], score_of: dict[str, int], size: int) -> _ShownScores:
    weights = probabilities([logprob for _, logprob in alternatives])
    seen = np.zeros(size)
    hidden = dict(score_of)
    for (spelling, logprob), weight in zip(alternatives, weights, strict=True):
        if spelling in score_of and logprob >= UNKNOWN_LOGPROB_BELOW:
            seen[score_of[spelling]] += weight
            hidden.pop(spelling, None)
    rest = max(0.0, 1 - sum(weights))
    # Once a logprob is unknown, those that are shown need not be the likeliest, and so cap nothing.
    has_unknowns = any(logprob < UNKNOWN_LOGPROB_BELOW for _, logprob in alternatives)
    return _ShownScores(seen, list(hidden.values()), rest if has_unknowns else min(weights), rest)


def _without_emphasis(position: Position) -> Position:
    sampled, likeliest = position
    return sampled.translate(_EMPHASIS), [(token.translate(_EMPHASIS), logprob) for token, logprob in likeliest]


def _after_the_tag(written: str, token: str, tag: str) -> str:
    """Give what `token` would add after the tag, or in its place. A tokenizer may fuse the tag's end with the score."""
    if not written.strip():
        return token
    whole = (written + token).lstrip()
    if not whole.startswith(tag):
        return NO_SCORE_TOKEN
    return whole[max(len(tag), len(written.lstrip())) :]


def _split_prefill(prefill: str) -> tuple[str, str]:
    analysis, _, tag = prefill.rstrip().rpartition("\n")
    return analysis.strip(), tag


def _escape(text: str) -> str:
    return _CONTROL_TOKEN.sub(r"\g<0> ", text)
