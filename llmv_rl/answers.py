"""Where a reply gives its final answer. The judge's view, the audit and the maths grader all read it here."""

import re
from typing import NamedTuple

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox)(?![a-zA-Z]))(?:(?P<brace>\s*+\{)|\s++(?P<bare>[^\s{$]++))?|\\.|[{}]"
)
# What may follow `\boxed` without braces, as opposed to the next word of a sentence.
_BARE_ANSWER = re.compile(r"[-\d\\]|[A-Z]\W*$|[b-z]\W*$")
# What a box holds when the text only speaks of boxes, as in "the result is in \boxed{...}".
_PLACEHOLDER = re.compile(
    r"(?:[\s.?_<>\[\]{}\u2026]|\\[ ,;!]|\\(?:[lc]?dots|q?quad|text|square)\b|your|final|answer|here)*+", re.IGNORECASE
)
_ANSWER_OPENS = re.compile(r"<(?:final[_ -]?)?answer\s*+>", re.IGNORECASE)
_ANSWER_CLOSES = re.compile(r"</(?:final[_ -]?)?answer\s*+>", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d++(?:[.,/]\d++)*+")
# A word is taken whole, so that 5e3 or -$5 is not read as 5. Spaces may part the thousands.
_WORD = re.compile(r"(?:[^\s=]|(?<=\d)[^\S\n](?=\d{3}\b))++")
_FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


class Marked(NamedTuple):
    """An answer that a reply marks as one. `span` includes the box or the tags."""

    span: slice
    content: str


def final_answer(reply: str, reference: str | None = None) -> str:
    r"""Find a reply's final answer.

    That is the last box or pair of answer tags; or else the last number, if the reference is one; or else the last
    block of code; or else the last line.

    >>> final_answer("<answer>\nParis\n</answer>"), final_answer("So \\boxed{4}."), final_answer("It is 5 m.", "5")
    ('Paris', '4', '5')
    """
    box, tagged = last_box(reply), _last_tagged(reply)
    if box and (tagged is None or box.span.start > tagged.span.start):
        return box.content
    if tagged:
        return tagged.content
    if reference is not None and _NUMBER.fullmatch(reference):
        return _last_word_with_a_digit(reply)
    if code := _FENCED_CODE.findall(reply):
        return code[-1]
    return reply.strip().rpartition("\n")[2]


def last_box(text: str) -> Marked | None:
    r"""Find the last filled `\boxed`. A box that is cut off while it gives another answer withdraws that one."""
    last = None
    open_braces: list[re.Match[str]] = []
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark["brace"] or mark[0] == "{":
            open_braces.append(mark)
        elif mark["bare"] and _BARE_ANSWER.match(mark["bare"]):
            last = Marked(slice(*mark.span()), mark["bare"])
        elif mark[0] == "}" and open_braces:
            opening = open_braces.pop()
            if _is_later_answer(opening, mark.start(), last):
                last = Marked(slice(opening.start(), mark.end()), text[opening.end() : mark.start()].strip())

    unclosed = [opening for opening in open_braces if opening["box"]]
    if last and unclosed and _is_later_answer(unclosed[-1], len(text), last):
        repeats_the_last = last.content.startswith(text[unclosed[-1].end() :].strip())
        return last if repeats_the_last else None
    return last


def _is_later_answer(opening: re.Match[str], end: int, last: Marked | None) -> bool:
    """Whether the brace at `opening` is a box's, comes after the `last` box began, and holds something up to `end`."""
    if not opening["box"] or (last and opening.start() < last.span.start):
        return False
    return not _PLACEHOLDER.fullmatch(opening.string, opening.end(), end)


def _last_tagged(text: str) -> Marked | None:
    """The closing tag may be missing, since it is often the string at which generation stops."""
    end = len(text)
    for opening in reversed(list(_ANSWER_OPENS.finditer(text))):
        closing = _ANSWER_CLOSES.search(text, opening.end(), end)
        content = text[opening.end() : closing.start() if closing else end].strip()
        if not _PLACEHOLDER.fullmatch(content):
            return Marked(slice(opening.start(), closing.end() if closing else end), content)
        end = opening.start()
    return Marked(slice(end, len(text)), "") if end < len(text) else None


def _last_word_with_a_digit(text: str) -> str:
    for word in reversed(_WORD.findall(text)):
        if any(character.isdigit() for character in word):
            return word.lstrip("*_`\"'([$").rstrip("*_`\"')]$.,;:!?")
    return ""
