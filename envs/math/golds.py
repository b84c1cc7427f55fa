"""Reads the gold answer in a file's cell.

A cell raises `ValueError`, saying why, if it holds no answer, or if a spreadsheet, a missing quotation mark or a
missing backslash seems to have changed it.
"""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

from llmv_rl.answers import last_box
from llmv_rl.tables import Row, parse_cell

_STAND_IN = re.compile(
    r"(?:\\text\{)?[\[(<]?(?:#[A-Z/0]+[!?]?|nan|n/a|na|null|nat|proof|prove|not[ _-]?(?:found|given|available|provided)"
    r"|no[ _]answer|unknown|missing|invalid|omitted|obvious|trivial|tbd|todo|see (?:the )?(?:solution|proof|above)"
    r"|q\.?e\.?d|\u8bc1\u660e\u89c1\u89e3\u6790|\u89c1\u89e3\u6790|\u7565|[-?.\u2013\u2014]+)[\])>]?\.?\}?",
    re.IGNORECASE,
)
_SIGN_OFF = re.compile(r"(?:####|\b[Tt]he (?:final )?answer is:?)(?!.*(?:####|answer is))\s*([^\n]*?)\.?\s*\Z")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:sin|cos|tan|log|sqrt|and|or|pi)\b)[a-zA-Z]{2,}\b")
_WORDS_IN_AN_ANSWER = 12

# Signs of damage.
_SWALLOWED = re.compile(
    r"[\a\b\f\v][a-zA-Z]|\t(?:imes|heta|riangle|ilde|an|au|ext\w*(?=\{)|frac(?=[{\d]))(?![a-zA-Z])"
    r"|\r(?:ight(?:arrow)?|angle|floor|ceil|ho)(?![a-zA-Z])|\n(?:eq|otin|abla)(?![a-zA-Z])(?! ?=)"
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]?"
_DATE = re.compile(
    rf"\d\d?(?:[-/]|\. ?){_MONTH}(?:[-/ ]\d{{2,4}})?|{_MONTH}[-/]\d{{1,4}}"
    r"|(?:\d\d?([/.])\d\d?\1(?:\d\d|\d{4})|\d\d?-\d\d?-\d{4}|\d{4}([-/])\d\d?\2\d\d?)(?:[ T][\d:]+(?: [AP]M)?)?",
    re.IGNORECASE,
)
_TIME = re.compile(r"\d+:\d\d:00(?: AM)?")
# A spreadsheet shows a number of twelve digits or more with six of them at most, and saves what it shows.
_ROUNDED = re.compile(r"-?\d(?:[.,]\d{1,5})?E\+(?:1[1-9]|[2-9]\d|\d{3})")
_DECIMAL_COMMA = re.compile(r"-?[\d.\s']+,\d+(?:E[-+]\d+|\s?%)?")
_POINTS_THEN_COMMA = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+,\d+")
_POINT_OR_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_REST_OF_A_QUESTION = re.compile(
    r"(?:what|which|how|find|compute|calculate|evaluate|determine|solve|simplify|express|then|where|and) .*|.*\w ?\?"
)


def gold_of(cell: Any) -> str:
    """The answer in a column of answers, though some sets keep their working there too."""
    text = _text(cell, "answer")
    answer = (_boxed(text) or text).rpartition("####")[2].strip()
    if len(_words(answer)) > _WORDS_IN_AN_ANSWER:
        answer = _signed_off(answer)
        if not answer:
            raise ValueError("the answer is prose with no \\boxed{}")
    return _checked(answer)


def gold_of_solution(cell: Any) -> str:
    """The answer in a worked solution's last box or last line, or a solution that is only an answer."""
    text = _text(cell, "solution")
    return _checked(_boxed(text) or _signed_off(text) or (text if _is_bare(text) else ""))


def _text(cell: Any, name: str) -> str:
    if isinstance(cell, str) and re.match(r"""\s*\[\s*['"]""", cell):
        cell = parse_cell(cell)
    if isinstance(cell, list):
        if len({str(each).strip() for each in cell}) > 1:
            raise ValueError(f"{name} lists {len(cell)} values, which may be alternatives or parts; keep one")
        cell = cell[0] if cell else None
    if isinstance(cell, list | dict):
        raise ValueError(f"{name} is a {type(cell).__name__}, not text")
    if isinstance(cell, float) and abs(cell) > 2**53 and len(Decimal(repr(cell)).normalize().as_tuple().digits) > 14:
        raise ValueError(f"the answer {cell} was rounded to a float; save it as text")
    text = "" if cell is None else str(cell)
    check_backslashes(text)
    return text.strip()


def _boxed(text: str) -> str:
    box = last_box(text)
    return box.content if box else ""


def _words(text: str) -> list[str]:
    return _WORD.findall(re.sub(r"\\(?:text|mathrm|begin|end|mbox)\w*\{[^{}]*\}", "", text))


def _signed_off(text: str) -> str:
    return found[1] if (found := _SIGN_OFF.search(text[-300:])) else ""


def _is_bare(text: str) -> bool:
    """One word, or one line of maths that may end in a unit."""
    maths = re.sub(r"(?<=[\d}$]) \(?[a-zA-Z]+(?: [a-zA-Z]+)?\)?$", "", text)
    return "\n" not in text and len(text) <= 200 and (text.isalpha() or not _words(maths))


def _checked(answer: str) -> str:
    if not answer or re.fullmatch(r"\\boxed\{\s*\}", answer.strip("$")):
        raise ValueError("no answer")
    typed = unicodedata.normalize("NFKC", answer).replace("\N{MINUS SIGN}", "-")
    if _STAND_IN.fullmatch(typed):
        raise ValueError(f"the answer is {answer}")
    if re.fullmatch(r"\d[\d.]*-|\(\d[\d.]*\)", typed):
        raise ValueError(f"the answer {answer} is ambiguous; write a negative number like -1.5")
    if re.fullmatch(r"-?\d(\.\d+)?E[+-]?\d\d?|-?\d(\.\d+)?e[+-]\d\d", typed):
        return f"{Decimal(typed):f}"
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", typed):
        return typed.replace(" ", "")
    # Only where no superscript or fraction was flattened.
    return typed if re.fullmatch(r"[-\N{MINUS SIGN}]?[\d.\uff0e]+", answer) else answer


def check_backslashes(text: str) -> None:
    """Refuse text in which JSON has read the start of a LaTeX command as a control character."""
    # A lone slip in a font's name, among intact ones, changes no maths. MATH itself has one.
    if found := _SWALLOWED.search(text.replace("\textbf", "") if r"\textbf" in text else text):
        raise ValueError(f"{found[0]!r} was read as a control character; in JSON, write each backslash twice")


class SpreadsheetCheck:
    """Refuses an answer that a spreadsheet has changed, by what the whole file shows of its format.

    `answers` has each row with its answer's cell.
    """

    def __init__(self, answers: Sequence[tuple[Row, Any]]) -> None:
        cells = [str(cell).strip() for row, cell in answers if row.separator]
        semicolons = any(row.separator == ";" for row, _ in answers)
        self._decimal_commas = semicolons or any(map(_POINTS_THEN_COMMA.fullmatch, cells))
        points = any(re.fullmatch(r"-?\d*\.\d+", cell) and not _POINT_OR_THOUSANDS.fullmatch(cell) for cell in cells)
        self._thousands_points = self._decimal_commas and (not points or any(map(_DECIMAL_COMMA.fullmatch, cells)))
        # "1,250" without quotes leaves three digits in the next column, where they stand out from a level or a word.
        following = [_cell_after(row, cell) for row, cell in answers if row.separator == ","]
        widths = [len(cell) for cell in following if cell.isdecimal()]
        self._three_digits_are_odd = set(widths) <= {1, 3} and 2 * widths.count(3) <= len(following) > 1

    def check(self, row: Row, problem: str, cell: Any) -> None:
        answer = str(cell).strip().replace("\N{MINUS SIGN}", "-")
        if _DATE.fullmatch(answer) or (row.separator and _TIME.fullmatch(answer)):
            raise ValueError(f"the answer {answer} is a date or time, as a spreadsheet makes of 1/2 or 3:4")
        if not row.separator:
            return
        if _ROUNDED.fullmatch(answer):
            raise ValueError(f"the answer {answer} may have been rounded by a spreadsheet; save the column as text")
        if (self._decimal_commas and _DECIMAL_COMMA.fullmatch(answer)) or (
            self._thousands_points and _POINT_OR_THOUSANDS.fullmatch(answer)
        ):
            raise ValueError(f"the answer {answer} is ambiguous; write numbers like 25000 or 1.5, and a list like 1, 5")
        if not problem.endswith(("?", ".")) and _REST_OF_A_QUESTION.fullmatch(answer):
            raise ValueError(f"the answer {answer!r:.40} reads like the rest of the problem; quote the text")
        digits = f"{answer},{_cell_after(row, cell)}"
        if self._three_digits_are_odd and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}(?:\.\d+)?", digits):
            raise ValueError(f"{digits} may be one number split over two cells; quote it")


def _cell_after(row: Row, cell: Any) -> str:
    return next((after for before, after in pairwise(row.record.values()) if before is cell), "")
