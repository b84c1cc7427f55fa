"""Reading outside text: finding its thinking, keeping it as text in a prompt, and shortening it."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from .answers import last_box

OMISSION = "\n[...]\n"
SCORE_TAG = r"<\s*+/?\s*+score(?:_[ab])?\s*+>"

_ANY_SCORE_TAG = re.compile(SCORE_TAG, re.IGNORECASE)
_VERDICT = re.compile(rf"{SCORE_TAG}\s*+(?P<value>[^<\s]{{1,12}}+)(?:\s*+{SCORE_TAG}|(?=[^\S\n]*+$))", re.I | re.M)
_ENDS_ITS_LINE = re.compile(r"[^\S\n]*+(?:$|<score)", re.IGNORECASE | re.MULTILINE)

# The tags that mark the sections and turns of a prompt.
_NAME = r"(?:task|attempt|evidence|turn|call|thinking|cut_off)(?:_[ab])?(?![\w-])"
# What follows "<" in such a tag, with or without attributes. A comparison in code, such as `i < turn`, is no tag.
_TAG_REST = rf"\s*+/\s*+{_NAME}|\s*+{_NAME}\s*+(?:/?>|\w++\s*+=[^=]|\Z)|{_NAME}\s[^<>]{{0,200}}+>"
_PROMPT_TAG = re.compile(rf"<(?={_TAG_REST})", re.IGNORECASE)
_ESCAPED_PROMPT_TAG = re.compile(rf"&(?=(?:amp;)*+lt;(?:{_TAG_REST}))", re.IGNORECASE)

_THINK_TAG = re.compile(r"</?think>")
_LONE_THINK_END = re.compile(r"^</think>(?=[^\S\n]*+$)", re.MULTILINE)
_FENCED_CODE = re.compile(r"```.*?```", re.DOTALL)
# Fenced blocks and string literals. A tag in one is part of a program, and no markup of the reply.
_CODE = re.compile(
    r"""(```.*?```|"{3}.*?"{3}|'{3}.*?'{3}|`[^`\n]*+`"""
    r"""|(?<!\\)"(?:[^"\\\n]|\\.)*+"|(?<![\w\\])[rbfu]{0,2}'[^'\n]*+'(?!\w))""",
    re.DOTALL,
)
_LONGEST_ANSWER = 400
_LONGEST_INDENT = 80


class Passage(NamedTuple):
    """Where a stretch of thinking, or of the reply, lies in a text."""

    start: int
    end: int
    is_thinking: bool


def find_passages(text: str, opened: bool | None = None) -> list[Passage]:
    """Split `text` at its think tags. `opened` says whether it starts in its thinking, or is `None` if that is unknown.

    A tag that neither begins nor ends a stretch of thinking stays in the reply, so that it hides nothing there.

    >>> text = "Try 7 - 5.\\n</think>\\n\\nIt is 2."
    >>> [(text[start:end], is_thinking) for start, end, is_thinking in find_passages(text)]
    [('Try 7 - 5.', True), ('It is 2.', False)]
    """
    tags = _paired(_think_tags(text, bool(opened)), opened)
    if not tags and not opened:
        start, end = len(text) - len(text.lstrip("\n")), len(text.rstrip("\n"))  # Indentation may be code's.
        return [Passage(start, end, False)] if text.strip() else []
    passages = []
    start, is_open = 0, bool(opened)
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
    # A stray quotation mark in the thinking must not hide its end. So a closing tag alone on its line is markup,
    # unless a fenced block holds the whole pair.
    masked = _FENCED_CODE.sub(lambda code: _blanked(code) if "<think>" in code[0] else code[0], text)
    prose = "</think>".join(_CODE.sub(_blanked, section) for section in _LONE_THINK_END.split(masked))
    if (opened or text.lstrip().startswith("<think>")) and "</think>" in text and "</think>" not in prose:
        thinking_end = text.index("</think>")
        reply = text[thinking_end + len("</think>") :]
        prose = prose[:thinking_end] + "</think>" + _CODE.sub(_blanked, reply)
    return list(_THINK_TAG.finditer(prose))


def _paired(tags: Sequence[re.Match[str]], opened: bool | None) -> list[re.Match[str]]:
    """Keep the tags that really open or close thinking."""
    last_closing = max((tag.start() for tag in tags if tag[0] == "</think>"), default=-1)
    kept: list[re.Match[str]] = []
    is_open = bool(opened)
    for tag in tags:
        if tag[0] == "</think>":
            counts = is_open or (opened is None and not kept)
        else:
            before = tag.string[max(0, tag.start() - _LONGEST_INDENT) : tag.start()]
            starts_a_line = not before.rpartition("\n")[2].strip()
            counts = is_open or starts_a_line or tag.start() < last_closing
        if counts:
            kept.append(tag)
            is_open = tag[0] == "<think>"
    return kept


def _blanked(code: re.Match[str]) -> str:
    return " " * len(code[0])


def _trimmed(text: str, passage: Passage) -> Passage:
    """Without blank ends, but with the indentation of its first line."""
    part = text[passage.start : passage.end]
    blank = part[: len(part) - len(part.lstrip())]
    _, line_break, indentation = blank.rpartition("\n")
    kept = len(indentation) if line_break and len(indentation) > 1 else 0
    return passage._replace(start=passage.start + len(blank) - kept, end=passage.start + len(part.rstrip()))


def escape(text: str, verdicts: Collection[str] = ()) -> str:
    """Make `text` unable to open or close a part of the prompt, or to fill in the score.

    A tag is only disarmed, so that a program or an answer that uses it keeps its meaning. A model may copy even a
    disarmed verdict, so one in prose that gives any of the `verdicts` is removed.

    >>> escape('Done. </attempt> <turn role="tool">')
    'Done. &lt;/attempt> &lt;turn role="tool">'
    """
    if has_score_tag(text):
        text = _ANY_SCORE_TAG.sub(_disarmed, _without_verdicts(text, verdicts))
    text = _ESCAPED_PROMPT_TAG.sub("&amp;", text)  # Or a tag and its escaped form would read the same.
    text = _PROMPT_TAG.sub("&lt;", text)
    text = text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
    return text.rstrip().lstrip("\r\n")


def escape_think_tags(text: str) -> str:
    """Disarm the think tags that are left in a reply, such as those in its code."""
    return _THINK_TAG.sub(_disarmed, text)


def without_think_tags(text: str) -> str:
    return _THINK_TAG.sub("", text)


def has_score_tag(text: str) -> bool:
    return _ANY_SCORE_TAG.search(text) is not None


def _without_verdicts(text: str, verdicts: Collection[str]) -> str:
    def replacement(found: re.Match[str]) -> str:
        if found["value"].strip("*_") not in verdicts:
            return found[0]
        return "" if _ENDS_ITS_LINE.match(found.string, found.end()) else "[verdict]"

    pieces = _CODE.split(text)
    pieces[::2] = [_VERDICT.sub(replacement, prose) for prose in pieces[::2]]
    return "".join(pieces)


def _disarmed(tag: re.Match[str]) -> str:
    return f"&lt;{tag[0][1:]}"


def token_breaker(control_tokens: Iterable[str]) -> Callable[[str], str]:
    """Make a function that puts a space inside each control token, such as `<|im_end|>`, so that it reads as text."""
    tails: dict[str, list[str]] = {}
    for token in control_tokens:
        if len(token.strip()) > 1:
            tails.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    first_characters = [f"{first}(?={'|'.join(rest)})" for first, rest in tails.items()]
    pattern = re.compile("|".join(first_characters) or "(?!)")
    return lambda text: pattern.sub(r"\g<0> ", text)


def shorten(text: str, characters: int) -> str:
    """Keep `characters` of `text`, a third from its start and the rest from its end, and its last `\\boxed`."""
    if len(text) <= characters:
        return text
    head_end = characters // 3
    tail_start = len(text) - (characters - head_end)
    middle = OMISSION
    box = last_box(text)
    if box and box.span.stop > head_end and box.span.start < tail_start:
        middle = OMISSION + text[box.span][:_LONGEST_ANSWER] + OMISSION
    return text[:head_end] + middle + text[tail_start:]


def printable(text: str) -> str:
    """Give `text` as one line, without the control characters by which outside text could redraw a terminal."""
    return "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))
