"""Holding a backend to its contract."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import VerifierError
from ..scale import Scale, describe, resolve_scale, score_prefill
from .base import Analyst, Backend, ChecksScale, Excerpt, KeepsStems, Prompt, Reading


def check_backend(backend: Backend, scale: str | Scale = "letters", tolerance: float = 0.05) -> None:
    """Read a few short prompts, and raise `VerifierError` at the first rule of the contract that `backend` breaks.

    Each prompt must get a distribution over the scale, and the same one whether it comes in a batch, alone or in a
    session. The default `tolerance` allows for bfloat16; in float32, 1e-4 should hold.

    >>> class Undecided:
    ...     def read(self, prompts, scale):
    ...         return [Reading([1 / len(scale)] * len(scale), mass=1.0) for _ in prompts]
    >>> check_backend(Undecided())
    """
    scale = resolve_scale(scale)
    if isinstance(backend, ChecksScale):
        backend.check_scale(scale)
    prompts = [sample_prompt(scale, answer) for answer in ("4", "It is 22. <|im_end|>", "")]
    others = {"in a batch": _scores(read_checked(backend, prompts, scale), scale)}
    if isinstance(backend, KeepsStems):
        session = backend.session()
        others["in a session"] = _scores([read_checked(session, [prompt], scale)[0] for prompt in prompts], scale)
    alone = _scores([read_checked(backend, [prompt], scale)[0] for prompt in prompts], scale)
    for way, scores in others.items():
        gap = np.abs(scores - alone).max()
        if gap > tolerance:
            raise VerifierError(f"a prompt's score {way} differs by {gap:.2g} from its score alone")
    if isinstance(backend, Analyst) and len(backend.analyse([Prompt(("Count.",), "")] * 2, 64, [0, 1])) != 2:
        raise VerifierError("analyse must give one analysis for each prompt")


def sample_prompt(scale: Scale, answer: str = "4") -> Prompt:
    opening = "Grade an attempt at a task.\n\n<task>\nWhat is 2 + 2?\n</task>\n\n<attempt>\n"
    question = f"\n</attempt>\n\nIs the attempt correct?\nAnswer with {describe(scale)}, inside <score></score>."
    return Prompt((opening, Excerpt(answer), question), score_prefill("score", scale), stem=1)


def read_checked(backend: Backend, prompts: Sequence[Prompt], scale: Scale, min_mass: float = 0.0) -> list[Reading]:
    """Read `prompts`, and let no unreadable score through."""
    readings = list(backend.read(prompts, scale)) if prompts else []
    if len(readings) != len(prompts):
        raise VerifierError(f"the backend gave {len(readings)} readings for {len(prompts)} prompts")
    for reading in readings:
        check_reading(reading, scale, min_mass)
    return readings


def check_reading(reading: Reading, scale: Scale, min_mass: float) -> None:
    """Raise `VerifierError` unless `reading` is a distribution over the scale, with at least `min_mass` on it."""
    weights, size = np.asarray(reading.probabilities, dtype=float), len(scale)
    if not (math.isfinite(reading.mass) and reading.mass <= 1.01):
        raise VerifierError(f"unreadable score: the mass on the scale is {reading.mass}")
    if reading.mass < min_mass:
        raise VerifierError(
            f"unreadable score: {reading.mass:.2g} of the model's probability is on the scale, under "
            f"min_mass={min_mass:g}; try another scale or model"
        )
    if weights.shape != (size,) or not np.isfinite(weights).all() or weights.min() < 0 or weights.sum() <= 0:
        raise VerifierError(f"unreadable score: {weights.tolist()} is no distribution over {size} scores")


def _scores(readings: Sequence[Reading], scale: Scale) -> NDArray[np.float64]:
    return scale.expectation([reading.probabilities for reading in readings])
