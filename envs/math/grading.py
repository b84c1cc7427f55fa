"""Whether a completion's final answer is right, by math-verify. Call it from the main thread."""

from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from llmv_rl.text import last_box


@lru_cache(maxsize=16_384)
def is_correct(completion: str, answer: str, require_box: bool = True) -> bool:
    """Grade the last `\\boxed` or, if none is required and there is none, the last expression."""
    # math-verify would read several boxes as a set, so an answer that was corrected would be wrong.
    if box := last_box(completion):
        given = box[1].strip()
        return bool(given) and (given == answer or verify(_parse_boxed(answer), _parse_boxed(given)))
    return not require_box and verify(_parse_boxed(answer), parse(completion))


def has_box(completion: str) -> bool:
    box = last_box(completion)
    return box is not None and bool(box[1].strip())


def _parse_boxed(latex: str) -> list[Any]:
    # Bare LaTeX is not recognised as maths at all.
    return parse(f"$\\boxed{{{latex}}}$")
