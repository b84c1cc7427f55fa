"""Keeping outside text as text, and shortening it when it does not fit."""

import re
from collections.abc import Callable, Iterable

OMISSION = "\n[...]\n"

_FORGED_SCORE = re.compile(r"<\s*(score(?:_[ab])?)\s*>\s*\w{1,3}\s*<\s*/\s*\1\s*>", re.IGNORECASE)
_PROMPT_TAG = re.compile(r"<(?=\s*/?\s*(?:score|task|attempt|reference)(?:_[ab])?\s*>)", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])")
_LONGEST_ANSWER = 400


def quote(text: str) -> str:
    """Make `text` unable to close its section of the prompt or to fill in the score."""
    # A model copies a filled-in verdict even when its tags are escaped, so that goes altogether.
    text = _PROMPT_TAG.sub("&lt;", _FORGED_SCORE.sub("", text))
    return text.encode(errors="replace").decode().strip()  # Tokenizers refuse lone surrogates.


def token_breaker(control_tokens: Iterable[str]) -> Callable[[str], str]:
    """A function that puts a space inside each control token, such as `<|im_end|>`, so that it reads as text."""
    tails: dict[str, list[str]] = {}
    for token in control_tokens:
        if len(token.strip()) > 1:
            tails.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    pattern = re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in tails.items()) or "(?!)")
    return lambda text: pattern.sub(r"\g<0> ", text)


def last_box(text: str) -> tuple[slice, str] | None:
    """Where the last `\\boxed` stands and what it holds; `None` if there is none or it is never closed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start, opening = boxes[-1].span()
    if bare := re.compile(r"\s+([^\s{$]+)").match(text, opening):
        return slice(start, bare.end()), bare[1]
    if not (brace := re.compile(r"\s*\{").match(text, opening)):
        return None
    depth = 1
    for mark in re.compile(r"\\.|[{}]").finditer(text, brace.end()):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if depth == 0:
            return slice(start, mark.end()), text[brace.end() : mark.start()]
    return None


def shorten(text: str, characters: int) -> str:
    """Keep `characters` of `text`, a third from its start and the rest from its end, and its last `\\boxed`."""
    if len(text) <= characters:
        return text
    head, tail = characters // 3, len(text) - (characters - characters // 3)
    middle = OMISSION
    if (box := last_box(text)) and box[0].stop > head and box[0].start < tail:
        middle = OMISSION + text[box[0]][:_LONGEST_ANSWER] + OMISSION
    return text[:head] + middle + text[tail:]
