"""Built-in arithmetic problems in MATH's format, easy enough for a very small model. They are not MATH."""

import random
from itertools import product

from .problems import Problem, ProblemSet

GENERATED = "generated"
HELD_OUT_SHARE = 0.2

_WORDINGS = {
    "+": ["What is {a} + {b}?", "Compute the sum of {a} and {b}.", "Ann has {a} pens and buys {b} more. How many now?"],
    "-": ["What is {a} - {b}?", "Subtract {b} from {a}.", "Ben has {a} figs and eats {b}. How many are left?"],
    "*": ["What is {a} * {b}?", "Compute {a} times {b}.", "There are {a} bags of {b} nuts. How many nuts in all?"],
}


def generated_problems(split: str) -> ProblemSet:
    """The fixed "train" or "test" problems. No pair of numbers is in both, in any order or wording."""
    rng = random.Random(0)
    pairs = [(a, b) for a, b in product(range(2, 41), repeat=2) if a >= b]
    rng.shuffle(pairs)
    held_out = int(HELD_OUT_SHARE * len(pairs))
    problems = [
        Problem(rng.choice(_WORDINGS[sign]).format(a=a, b=b), str(answer))
        for a, b in (pairs[held_out:] if split == "train" else pairs[:held_out])
        for sign, answer in (("+", a + b), ("-", a - b), ("*", a * b))
        if sign != "*" or b <= 9
    ]
    rng.shuffle(problems)
    return ProblemSet(f"generated arithmetic, not MATH ({split})", problems, [])
