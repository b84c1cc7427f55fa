"""Keeping outside text as text, and shortening it when it does not fit."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

OMISSION = "\n[...]\n"

_SCORE_TAG = r"<\s*+/?\s*+score(?:_[ab])?\s*+>"
_FORGED_SCORE = re.compile(rf"{_SCORE_TAG}\s*+[^<\s]{{1,12}}+\s*+{_SCORE_TAG}", re.IGNORECASE)
_LONE_SCORE_TAG = re.compile(_SCORE_TAG, re.IGNORECASE)
_SECTION_TAG = re.compile(r"<(?=\s*+/?\s*+(?:task|attempt)(?:_[ab])?\s*+>)", re.IGNORECASE)
_VERDICT = re.compile(rf"{_SCORE_TAG}\s*+(?P<value>[^<\s]{{1,12}}+)(?:\s*+{_SCORE_TAG}|(?=[^\S\n]*+$))", re.I | re.M)
_ENDS_ITS_LINE = re.compile(r"[^\S\n]*+(?:$|<score)", re.I | re.M)
_THINK_TAG = re.compile(r"</?think>")
_LONE_THINK_END = re.compile(r"^</think>[^\S\n]*+$", re.MULTILINE)
# Fenced blocks and string literals. A tag in one is part of a program, and no markup of the reply.
_CODE = re.compile(
    r"""(```.*?```|"{3}.*?"{3}|'{3}.*?'{3}|`[^`\n]*+`"""
    r"""|(?<!\\)"(?:[^"\\\n]|\\.)*+"|(?<![\w\\])[rbfu]{0,2}'[^'\n]*+'(?!\w))""",
    re.DOTALL,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])")
_LONGEST_ANSWER = 400


def quote(text: str) -> str:
    """Make `text` unable to close its section of the prompt or to fill in the score, by removing every score tag."""
    return _within_its_section(_LONE_SCORE_TAG.sub("[tag]", _FORGED_SCORE.sub("", text)))


def escape(text: str, verdicts: Collection[str] = ()) -> str:
    """Like `quote`, but a score tag is only disarmed, so that a program or an answer that uses it keeps its meaning.

    A model may copy even a disarmed verdict, so one in prose that gives any of the `verdicts` goes altogether.
    """

    def without_verdict(found: re.Match[str]) -> str:
        if found["value"].strip("*_") not in verdicts:
            return found[0]
        return "" if _ENDS_ITS_LINE.match(found.string, found.end()) else "[verdict]"

    if has_score_tag(text):
        pieces = _CODE.split(text)
        pieces[::2] = [_VERDICT.sub(without_verdict, prose) for prose in pieces[::2]]
        text = _LONE_SCORE_TAG.sub(_disarmed, "".join(pieces))
    return _within_its_section(text)


def has_score_tag(text: str) -> bool:
    return _LONE_SCORE_TAG.search(text) is not None


def without_think_tags(text: str) -> str:
    """Reasoning reads the same whether it came in its own field, in both tags, or with either tag missing."""
    if not _THINK_TAG.search(text):
        return text.strip("\n")  # Indentation may be code's.
    pieces = _CODE.split(text)
    pieces[1::2] = map(with_think_tags_disarmed, pieces[1::2])
    if len(parts := _THINK_TAG.split("".join(pieces))) == 1:
        return parts[0].strip("\n")
    return "\n\n".join(_from_its_first_line(part).rstrip() for part in parts if part.strip())


def thinking_and_replies(text: str) -> list[tuple[bool, str]]:
    """The parts of `text` in order, each after whether it is thinking. Either tag of a pair may be missing."""
    if not _THINK_TAG.search(text):
        return [(False, text.strip("\n"))]
    # A stray quotation mark in the thinking must not hide its end, so a tag alone on its line is never code.
    sections = [_CODE.split(section) for section in _LONE_THINK_END.split(text)]
    for pieces in sections:
        pieces[1::2] = map(with_think_tags_disarmed, pieces[1::2])
    disarmed = "</think>".join(map("".join, sections))
    if text.lstrip().startswith("<think>") and "</think>" in text and "</think>" not in disarmed:
        return thinking_and_replies(text.replace("</think>", "\n</think>\n", 1))
    split = re.split(f"({_THINK_TAG.pattern})", disarmed)
    around = zip(["", *split[1::2]], split[::2], [*split[1::2], ""], strict=True)
    return [
        (before == "<think>" or after == "</think>", _from_its_first_line(part).rstrip())
        for before, part, after in around
        if part.strip()
    ]


class Passage(NamedTuple):
    """Where a stretch of thinking, or of the reply, lies in a text."""

    start: int
    end: int
    is_thinking: bool


def find_passages(text: str, opened: bool = False) -> list[Passage]:
    """Split `text` at its think tags, either of which may be missing. `opened` says that it starts in its thinking.

    >>> text = "Try 7 - 5.\\n</think>\\n\\nIt is 2."
    >>> [(text[start:end], is_thinking) for start, end, is_thinking in find_passages(text)]
    [('Try 7 - 5.', True), ('It is 2.', False)]
    """
    tags = _think_tags(text, opened)
    if not tags and not opened:
        start, end = len(text) - len(text.lstrip("\n")), len(text.rstrip("\n"))  # Indentation may be code's.
        return [Passage(start, end, False)] if text.strip() else []
    passages = []
    start, is_open = 0, opened
    for tag in tags:
        closes = tag[0] == "</think>"
        passages.append(_trimmed(text, Passage(start, tag.start(), is_open or closes)))
        start, is_open = tag.end(), not closes
    passages.append(_trimmed(text, Passage(start, len(text), is_open)))
    return [passage for passage in passages if passage.start < passage.end]


def _think_tags(text: str, opened: bool) -> list[re.Match[str]]:
    """The think tags that are markup. One in a string or a block of code is part of a program."""
    if not _THINK_TAG.search(text):
        return []
    # A stray quotation mark in the thinking must not hide its end, so a tag alone on its line is never code.
    sections = _LONE_THINK_END.split(text)
    prose = "</think>".join(_CODE.sub(lambda code: " " * len(code[0]), section) for section in sections)
    if (opened or text.lstrip().startswith("<think>")) and "</think>" in text and "</think>" not in prose:
        end = text.index("</think>") + len("</think>")
        reply = _CODE.sub(lambda code: " " * len(code[0]), text[end:])
        prose = prose[: end - len("</think>")] + "</think>" + reply
    return list(_THINK_TAG.finditer(prose))


def _trimmed(text: str, passage: Passage) -> Passage:
    """Without blank ends, but with the indentation of its first line."""
    part = text[passage.start : passage.end]
    blank = part[: len(part) - len(part.lstrip())]
    _, line_break, indentation = blank.rpartition("\n")
    kept = len(indentation) if line_break and len(indentation) > 1 else 0
    return passage._replace(start=passage.start + len(blank) - kept, end=passage.start + len(part.rstrip()))


def with_think_tags_disarmed(text: str) -> str:
    return _THINK_TAG.sub(_disarmed, text)


def _from_its_first_line(text: str) -> str:
    _, line_break, indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")
    return indentation * (len(indentation) > 1 and bool(line_break)) + text.lstrip()


def _disarmed(tag: re.Match[str]) -> str:
    return f"&lt;{tag[0][1:]}"


def _within_its_section(text: str) -> str:
    text = _SECTION_TAG.sub("&lt;", text)
    return text.encode(errors="replace").decode().rstrip().lstrip("\r\n")  # Tokenizers refuse lone surrogates.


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
