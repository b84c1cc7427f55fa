"""Whether a reply's final answer equals the gold one, by math-verify. Call it from the main thread."""

import math
import re
import threading
import time
import warnings
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

import sympy  # type: ignore[import-untyped]
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from llmv_rl.answers import last_box

from .notation import read_answer

# The limit is on the clock, so a try that a busy machine starved is followed by a longer one.
TIME_LIMITS = (5, 20, 80)
MAX_ANSWER_CHARACTERS = 2000

# Only the whole answer is read. By default, one that fails to parse is searched for any number.
_WHOLE = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, nits=True),
)
# math-verify would take these for a sum, a product and a ratio.
_NOT_ARITHMETIC = re.compile(r"-?[\d.]+(?: [\d.]+)+|[A-Z]{3,}|[a-zA-Z]{4,}|\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"0?(\d\d?) ?: ?([0-5]\d)")
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\\?\$?)?"
    r"(?:\\[dt]?frac\{-?\d++\}\{\d++\}"
    r"|(?:\d++(?:(?:,|\\,|\{,\})\d{3}(?!\d))*+(?:\.\d++)?|(?<![\w.)%])\.\d++)"
    r"(?:/\d++|[eE][-+]?\d++| ?(?:\\times|\u00d7) ?10\^\{?-?\d++\}?)?)"
    r"(?: ?\\?%)?"
)

_timeouts = 0


class GraderTimeoutWarning(UserWarning):
    """An answer could not be graded in time, so it is neither right nor wrong."""


def is_correct(completion: str, answer: str, require_box: bool = True) -> bool | None:
    """Grade the last filled `\\boxed` or, if none is required and there is none, the last number.

    An answer that cannot be graded in time gives `None`, with a warning. It is counted, and graded afresh next time.
    """
    global _timeouts
    # math-verify would read several boxes as a set, so an answer that was corrected would be wrong.
    box = last_box(completion)
    if box is None and require_box:
        return False
    given = box.content if box else last_number(completion)
    if not given or given == answer:
        return bool(given)
    try:
        return _grade(str(answer), given)
    except TimeoutException:
        _timeouts += 1
        message = f"grading {given!r:.80} against {answer!r:.80} ran out of time, so it has no grade"
        warnings.warn(message, GraderTimeoutWarning, stacklevel=2)
        return None


def timeouts() -> int:
    """How many answers this process has failed to grade in time."""
    return _timeouts


def has_box(completion: str) -> bool:
    return last_box(completion) is not None


def last_number(text: str) -> str:
    """The last number in a text. It is not the last expression, since restating "17 + 25" would pass for 42."""
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else ""


@lru_cache(maxsize=16_384)
def _grade(gold: str, given: str) -> bool:
    """Compare two answers, with more time if the machine is busy. A time-out is raised, and so never cached."""
    if threading.current_thread() is not threading.main_thread():
        raise ValueError("grade in the main thread: math-verify's time limit is a signal, which no other receives")
    started = time.thread_time()
    for seconds in TIME_LIMITS[:-1]:
        try:
            return _same_answer(gold, given, seconds)
        except TimeoutException:
            if time.thread_time() - started > 0.8 * TIME_LIMITS[0]:
                raise
    return _same_answer(gold, given, TIME_LIMITS[-1])


def _same_answer(gold: str, given: str, seconds: int) -> bool:
    """Whether two answers are equal. Raises math-verify's `TimeoutException` if one step takes over `seconds`."""
    if max(len(gold), len(given)) > MAX_ANSWER_CHARACTERS:
        return False
    wanted, got = read_answer(gold, is_gold=True), read_answer(given, is_gold=False)
    if wanted.choice and got.choice:
        if wanted.choice != got.choice:
            return False
        if wanted.choice in (wanted.words, got.words):
            return True
    if wanted.words and wanted.words == got.words:
        return True
    if wanted.kind and got.kind and wanted.kind != got.kind:
        return False
    return any(_same_value(*pair, seconds) for pair in product(wanted.values_against(got), got.values_against(wanted)))


def _same_value(gold: str, given: str, seconds: int) -> bool:
    if gold == given:
        return bool(gold)
    if _NOT_ARITHMETIC.fullmatch(gold) or _NOT_ARITHMETIC.fullmatch(given):
        return False
    if (first := _CLOCK.fullmatch(gold)) and (second := _CLOCK.fullmatch(given)):
        return first.groups() == second.groups()
    # SymPy fails in many ways on what is not maths. A time-out is no `Exception`, and gets through.
    with suppress(Exception):
        *wanted, wanted_text = _parse(gold, seconds)
        *got, got_text = _parse(given, seconds)
        if wanted_text == got_text:
            return True
        pair = timeout(seconds)(_comparable)(wanted[0], gold, got[0], given)
        options = timeout(seconds)(_precision)(pair)
        return bool(pair) and verify(*pair, **options, timeout_seconds=seconds, raise_on_error=True)
    return False


def _parse(latex: str, seconds: int) -> list[Any]:
    """The expression, if it could be read, then its text."""
    return parse(f"$${latex} $$", [_WHOLE], extraction_mode="first_match", parsing_timeout=seconds, raise_on_error=True)


def _comparable(wanted: Any, gold: str, got: Any, given: str) -> tuple[Any, ...]:
    """Both sides in a form that math-verify compares rightly, or nothing if they must differ."""
    if isinstance(got, sympy.Eq) and not isinstance(wanted, sympy.Eq | sympy.And) and _is_a_curve(got):
        return ()
    solutions = _solutions(wanted, gold), _solutions(got, given)
    if all(isinstance(each, sympy.Set) for each in solutions):
        return solutions if len(wanted.free_symbols | got.free_symbols) < 2 else (wanted, got)
    return wanted, got


def _is_a_curve(equation: Any) -> bool:
    """`a + b = 0` may answer a question with 0, but `2x - y + 4 = 0` does not."""
    terms = equation.lhs.args if equation.lhs.is_Add and equation.lhs.free_symbols else ()
    return equation.rhs == 0 and any(abs(number) != 1 for term in terms for number in term.atoms(sympy.Number))


def _solutions(expression: Any, text: str) -> Any:
    """The set that solved inequalities describe.

    math-verify's `allow_set_relation_comp` reads no "or", and it solves `2x > 6`, which pays for copying the question.
    """
    joined = isinstance(expression, sympy.FiniteSet) and re.search(r"\bor\b", text)
    parts = expression.args if joined else [expression]
    bounds = [bound for part in parts for bound in (part.args if isinstance(part, sympy.And) else [part])]
    if len(expression.free_symbols) == 1 and all(_is_a_bound(bound) for bound in bounds):
        return sympy.Union(*(part.as_set() for part in parts))
    return expression


def _is_a_bound(relation: Any) -> bool:
    is_inequality = isinstance(relation, sympy.Rel) and not isinstance(relation, sympy.Eq)
    return is_inequality and any(side.is_Symbol for side in relation.args)


def _precision(expressions: tuple[Any, ...]) -> dict[str, int]:
    """math-verify counts decimal places, so all small numbers would be equal. Count from the first digit instead."""
    numbers = [part for each in expressions for part in each.atoms(sympy.Number, sympy.Pow, sympy.exp)]
    sizes = [abs(number.evalf(3)) for number in numbers if number.is_number]
    leading_zeros = [math.floor(-sympy.log(size, 10).evalf() - 0.001) for size in sizes if size.is_Float and size]
    zeros = max([0, *leading_zeros])
    exact = not any(number.is_Float for number in numbers)
    return {"float_rounding": 6 if zeros < 3 else 6 + zeros, "numeric_precision": zeros + (100 if exact else 15)}
