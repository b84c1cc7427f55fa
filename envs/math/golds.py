"""The gold answer in a file's cell. A cell that holds none raises `ValueError`, saying why."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from llmv_rl.tables import parse_cell

from .damage import check_backslashes
from .final_answer import boxed_answer

_STAND_IN = re.compile(
    r"(?:\\text\{)?[\[(<]?(?:#[A-Z/0]+[!?]?|nan|n/a|na|null|nat|proof|prove|not[ _-]?(?:found|given|available|provided)"
    r"|no[ _]answer|unknown|missing|invalid|omitted|obvious|trivial|tbd|todo|see (?:the )?(?:solution|proof|above)"
    r"|q\.?e\.?d|\u8bc1\u660e\u89c1\u89e3\u6790|\u89c1\u89e3\u6790|\u7565|[-?.\u2013\u2014]+)[\])>]?\.?\}?",
    re.IGNORECASE,
)
_SIGN_OFF = re.compile(r"(?:####|\b[Tt]he (?:final )?answer is:?)(?!.*(?:####|answer is))\s*([^\n]*?)\.?\s*\Z")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!(?:sin|cos|tan|log|sqrt|and|or|pi)\b)[a-zA-Z]{2,}\b")
_WORDS_IN_AN_ANSWER = 12


def gold_of(cell: Any) -> str:
    """From a column of answers, though some sets keep their working there too."""
    text = _text(cell, "answer")
    answer = (boxed_answer(text) or text).rpartition("####")[2].strip()
    if len(_words(answer)) > _WORDS_IN_AN_ANSWER:
        answer = _signed_off(answer)
        if not answer:
            raise ValueError("the answer is prose with no \\boxed{}")
    return _checked(answer)


def gold_of_solution(cell: Any) -> str:
    """From a worked solution's last box or last line, or from a solution that is only an answer."""
    text = _text(cell, "solution")
    return _checked(boxed_answer(text) or _signed_off(text) or (text if _is_bare(text) else ""))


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
