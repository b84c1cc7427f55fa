"""Weights that are written into a criterion's text.

One spelling is read: `{weight=-5}`. Whatever else looks like a weight is refused, because a fault that was left
with the default weight of 1 would be paid for.
"""

import re
import unicodedata
from typing import Any

_KEYWORD = r"(?:weights?|points?)"
_BRACES = re.compile(rf"\{{\s*{_KEYWORD}\s*(?:=([^{{}}]*)|:\s*(\W?[\d.]+)\s*)\}}", re.IGNORECASE)
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d", "-"))

# The patterns below are matched against a line in lower case, with plain dashes and without emphasis.
_NUMBER = r"(?:\d{1,9}(?:[.,]\d{1,9})?|\.\d{1,9})%?"
_NEGATIVE = rf"(?:- ?|minus |negative ){_NUMBER}"
_ANY_NUMBER = rf"(?:{_NEGATIVE}|\+?{_NUMBER})"
_UNIT = r"(?:points?|pts?|marks?|weight|penalty)\b"
_LABEL = r"(?<![\w-])(?:weight(?:s|ed|ing)?|wt|w|points?|pts?|marks?|score|value|worth|reward|importance)"
_FAULT = r"(?:penalt(?:y|ies)|penali[sz]e[ds]?|deduct(?:ions?)?|subtract|pitfalls?|negative|detrimental)"
_SEPARATOR = r"(?: ?[=:] ?| of | )"
_OPEN, _CLOSE = r"(?:^| )[(\[{<]", r"[)\]}>]"
_END = r"[ .:;,|)\]}>]{0,4}$"

_IN_ANY_LINE = re.compile(
    "|".join(
        [
            rf"{_LABEL}{_SEPARATOR}{_NEGATIVE}{_END}",  # weight: -5
            rf"\b{_KEYWORD} ?[=:] ?{_NEGATIVE}(?! ?[\w%])",  # weight=-5, anywhere
            rf"(?<![\d%] )(?<![\w%]){_NEGATIVE} ?{_UNIT}",  # -5 points
            rf"\b(?:penalty|penali[sz]e|deduct|subtract|loses?){_SEPARATOR}(?:by )?{_ANY_NUMBER} ?{_UNIT}",
            rf"\b(?:penalty|penali[sz]e|deduct(?:ion)?){_SEPARATOR}(?:by )?{_ANY_NUMBER}{_END}",  # penalty: 5
            rf"{_OPEN} ?(?:x ?|\u00d7 ?)?{_NEGATIVE} ?{_CLOSE}{_END}",  # (-5)
            rf"(?:^| )\{{ ?\w{{1,20}} ?[=:] ?{_NEGATIVE} ?\}}",  # {wieght=-5}
            rf"^(?:{_KEYWORD} ?[=:] ?{_ANY_NUMBER}|{_NEGATIVE}|penalty|pitfall){_END}",  # Nothing but a weight.
        ]
    )
)
# A name or a statement is short, so more is suspect there than in a description, which may explain a scale.
_IN_A_TITLE = re.compile(
    "|".join(
        [
            rf"{_OPEN} ?{_LABEL}(?:{_SEPARATOR})?{_ANY_NUMBER} ?{_CLOSE}",  # (weight 2)
            rf"{_OPEN} ?(?:{_ANY_NUMBER} ?{_UNIT}|\+{_NUMBER}) ?{_CLOSE}",  # (5 points)
            rf"\b{_KEYWORD} ?[=:] ?{_ANY_NUMBER}{_END}",  # weight=2
            rf"^[(\[{{]?{_NEGATIVE}(?:[)\]}}:|]| [^\W\d]{{3}})",  # -5: Names a dose
            rf"{_OPEN}{_FAULT}(?: weight| criterion)?{_CLOSE}",  # (penalty)
            rf"^{_FAULT}(?: criteri(?:a|on))? ?:",  # Pitfall Criteria: Names a dose
        ]
    )
)
_ENDS_IN_A_NEGATIVE = re.compile(rf"(?P<before>\S{{0,20}}[ :,;|=@]) ?-{_NUMBER}{_END}")
# After these, a negative number is part of the sentence: "The answer is -5".
_LEADS_TO_A_VALUE = re.compile(
    r"(?:is|are|was|be|equals?|of|to|as|at|by|than|and|or|not|from|gives?|gets?|finds?|obtains?|returns?|yields?"
    r"|answers?|about|approximately|around|near|below|above) |.*\d[,;]? ?|[^\w:|,;@]+|\S{1,2}=|.*[)\]]="
)
_NAMES_A_FAULT = re.compile(rf"\b(?:{_FAULT}|faults?|avoid)\b")


def parse_weight(given: Any, name: str) -> float:
    """Return the number that a field or a pair of braces holds. `name` is the criterion's, for the error."""
    try:
        return float(str(given).strip().strip("\"'").translate(_DASHES))
    except ValueError:
        raise ValueError(f"the weight of criterion {name!r:.60} must be a number, not {given!r:.40}") from None


def split_weight(text: str) -> tuple[str, float | None]:
    """Return `text` without its `{weight=...}`, and that weight if it has one.

    >>> split_weight("**Dose {weight=-5}**")
    ('**Dose**', -5.0)
    """
    marks = list(_BRACES.finditer(text))
    if not marks:
        return text, None
    if len(marks) > 1:
        raise ValueError(f"criterion {text!r:.60} has two weights")
    [mark] = marks
    rest = (text[: mark.start()].rstrip() + text[mark.end() :]).strip()
    return rest, parse_weight(mark[1] or mark[2] or "", rest)


def has_weight_mark(text: str) -> bool:
    """Return whether `text` has a weight in braces."""
    return _BRACES.search(text) is not None


def looks_weighted(text: str, is_title: bool) -> bool:
    """Return whether some line of `text` seems to state a weight. A title is a name, or a statement of a rubric."""
    for line in map(_simplified, text.splitlines()):
        if _IN_ANY_LINE.search(line):
            return True
        if is_title and (_IN_A_TITLE.search(line) or _ends_in_a_stray_negative(line)):
            return True
    return False


def names_a_fault(label: str) -> bool:
    """Return whether a heading or a category says that its criteria count against an attempt."""
    return _NAMES_A_FAULT.search(_simplified(label)) is not None


def _ends_in_a_stray_negative(line: str) -> bool:
    found = _ENDS_IN_A_NEGATIVE.search(line)
    return found is not None and not _LEADS_TO_A_VALUE.fullmatch(found["before"])


def _simplified(line: str) -> str:
    line = unicodedata.normalize("NFKC", line).translate(_DASHES).lower().replace("_", " ")
    return " ".join(re.sub(r"""[*`"']|\\(?=[-{}()\[\]])""", "", line).split()).lstrip("#> ").removeprefix("- ")
