"""Whether a completion's final answer is right, by math-verify. Call it from the main thread."""

import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from llmv_rl.text import last_box

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")


@lru_cache(maxsize=16_384)
def is_correct(completion: str, answer: str, require_box: bool = True) -> bool:
    """Grade the last `\\boxed` or, if none is required and there is none, the last number."""
    # math-verify would read several boxes as a set, so an answer that was corrected would be wrong.
    if box := last_box(completion):
        given = box[1].strip()
    else:
        # Not the last expression: restating "17 + 25" would pass for 42.
        given = "" if require_box else "".join(_NUMBER.findall(completion)[-1:])
    return bool(given) and (given == answer or verify(_parse_boxed(answer), _parse_boxed(given)))


def has_box(completion: str) -> bool:
    box = last_box(completion)
    return box is not None and bool(box[1].strip())


def _parse_boxed(latex: str) -> list[Any]:
    # Bare LaTeX is not recognised as maths at all.
    return parse(f"$\\boxed{{{latex}}}$")
