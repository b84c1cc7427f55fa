"""Questions go to a backend, and checked probabilities and their cost come back."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from .backends.base import Backend, Prompt, Reading
from .errors import VerifierError, VerifierWarning
from .prompts import PromptWriter, Question

LOW_MEAN_MASS = 0.5


@dataclass(frozen=True)
class Usage:
    """Totals over the prompts that were read."""

    prompts: int = 0
    mass: float = 0.0
    shortened: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Answers:
    """For each question of a group, probabilities of shape [criteria, scale] and the mean expected score."""

    probabilities: dict[Question, NDArray[np.float64]]
    scores: dict[Question, float]
    usage: Usage


class Reader:
    """Asks each distinct question once, and lets no unreadable score through."""

    def __init__(self, writer: PromptWriter, min_mass: float) -> None:
        self.writer = writer
        self.min_mass = min_mass
        self._warned_of_low_mass = False

    def ask(self, backend: Backend, groups: Sequence[Sequence[Question]]) -> list[Answers]:
        started = time.perf_counter()
        written = [
            {question: self.writer.write(question, index) for question in dict.fromkeys(group)}
            for index, group in enumerate(groups)
        ]
        readings = self._read(backend, [prompt for group in written for each in group.values() for prompt in each])
        seconds_a_prompt = (time.perf_counter() - started) / max(len(readings), 1)
        return [self._answers(group, readings, seconds_a_prompt) for group in written]

    def _read(self, backend: Backend, prompts: list[Prompt]) -> dict[Prompt, Reading]:
        prompts = list(dict.fromkeys(prompts))
        if not prompts:
            return {}
        readings = list(backend.read(prompts, self.writer.scale))
        if len(readings) != len(prompts):
            raise VerifierError(f"the backend gave {len(readings)} readings for {len(prompts)} prompts")
        for reading in readings:
            self._check(reading)
        mean_mass = sum(reading.mass for reading in readings) / len(readings)
        if mean_mass < LOW_MEAN_MASS and not self._warned_of_low_mass:
            self._warned_of_low_mass = True
            warnings.warn(
                f"only {mean_mass:.0%} of the verifier's probability is on the scale; try another scale or model",
                VerifierWarning,
                stacklevel=2,
            )
        return dict(zip(prompts, readings, strict=True))

    def _check(self, reading: Reading) -> None:
        weights = np.asarray(reading.probabilities, dtype=float)
        if not (math.isfinite(reading.mass) and reading.mass <= 1.01):
            raise VerifierError(f"unreadable score: the mass on the scale is {reading.mass}")
        if reading.mass < self.min_mass:
            raise VerifierError(
                f"unreadable score: {reading.mass:.2g} of the model's probability is on the scale, under "
                f"min_mass={self.min_mass:g}; try another scale or model"
            )
        size = len(self.writer.scale)
        if weights.shape != (size,) or not np.isfinite(weights).all() or weights.min() < 0 or weights.sum() <= 0:
            raise VerifierError(f"unreadable score: {weights.tolist()} is no distribution over {size} scores")

    def _answers(
        self, group: dict[Question, list[Prompt]], readings: dict[Prompt, Reading], seconds_a_prompt: float
    ) -> Answers:
        probabilities, scores, usages = {}, {}, {}
        for question, prompts in group.items():
            weights = np.array([readings[prompt].probabilities for prompt in prompts], dtype=float)
            probabilities[question] = weights / weights.sum(axis=1, keepdims=True)
            scores[question] = float(self.writer.scale.expectation(weights).mean())
            thinned = self.writer.drops_frames(question)
            for prompt in prompts:
                read = readings[prompt]
                shortened = int(read.shortened or thinned)
                usages[prompt] = (1, read.mass, shortened, read.prompt_tokens, read.computed_tokens, seconds_a_prompt)
        return Answers(probabilities, scores, Usage(*map(sum, zip(*usages.values(), strict=True))))
