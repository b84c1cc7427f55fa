"""A simulated judge of right and wrong candidates, whose errors are fitted to a real judge's scores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from llmv_rl.backends.base import Prompt
from llmv_rl.verifier.ratings import Comparison, equations

_NUMBER = re.compile(r"<attempt(?:_[AB])?>\n(\d+)\.")
_SLOT = re.compile(r"^Consider attempt ([AB])\.", re.MULTILINE)
SQUEEZE = 0.25  # Keeps nearly every score inside the scale. Both kinds get it, so no order changes.


@dataclass(frozen=True)
class Errors:
    """A right candidate leads a wrong one by a `gap`, on average, when scored alone and when compared.

    A candidate is misjudged by a `lasting` error that no further game takes away. Its two are `correlated`.
    Each game's margin also has the `slot_bias`, and `noise` of its own. All are in units of the score.
    """

    gap_alone: float
    lasting_alone: float
    gap_compared: float
    lasting_compared: float
    correlated: float
    slot_bias: float
    noise: float

    @classmethod
    def fitted(cls, groups: Sequence[dict[str, Any]]) -> "Errors":
        gaps, errors, biases, squares, spare, uncertainty = [], [], [], 0.0, 0, 0.0
        for group in groups:
            right = np.array(group["right"], dtype=bool)
            design, margins = equations(len(right), [Comparison(*game) for game in group["games"]])
            inverse = np.linalg.pinv(design)
            *qualities, bias = solution = inverse @ margins
            squares, spare = squares + np.sum((margins - design @ solution) ** 2), spare + len(margins) - len(right)
            uncertainty += np.sum(inverse[:-1] ** 2)
            scores = np.array([group["scores"]["pointwise"], qualities])
            gaps.append(scores[:, right].mean(1) - scores[:, ~right].mean(1))
            errors.append((scores - scores.mean(1, keepdims=True), right - right.mean()))
            biases.append(bias)
        gap, noise = np.mean(gaps, axis=0), squares / spare
        residuals = np.hstack([scores - np.outer(gap, right) for scores, right in errors])
        # A fitted quality holds some of the games' noise, which is not lasting.
        moments = (residuals @ residuals.T - np.diag([0, noise * uncertainty])) / (residuals.shape[1] - len(groups))
        alone, compared = np.sqrt(moments.diagonal())
        figures = gap[0], alone, gap[1], compared, moments[0, 1] / alone / compared, np.mean(biases), noise**0.5
        return cls(*map(float, figures))

    def with_accuracies(self, alone: float, compared: float) -> "Errors":
        """The gaps that order these shares of right-wrong pairs, scored alone and compared in both orders."""
        quantile = NormalDist().inv_cdf
        spread = (2 * self.lasting_compared**2 + self.noise**2 / 2) ** 0.5
        return replace(
            self, gap_alone=quantile(alone) * 2**0.5 * self.lasting_alone, gap_compared=quantile(compared) * spread
        )


class SimulatedJudge:
    """Scores the plain style's prompts about one group, whose candidates begin with their number."""

    def __init__(self, errors: Errors, right: Sequence[bool], rng: np.random.Generator) -> None:
        count, lead = len(right), np.array(right) - 0.5
        first, second = rng.standard_normal((2, count))
        second = errors.correlated * first + np.sqrt(1 - errors.correlated**2) * second
        self._alone = errors.gap_alone * lead + errors.lasting_alone * first
        compared = errors.gap_compared * lead + errors.lasting_compared * second
        self._margins = np.subtract.outer(compared, compared) + rng.normal(
            errors.slot_bias, errors.noise, (count, count)
        )

    def __call__(self, prompt: Prompt) -> float:
        text = prompt.text
        shown, slot = tuple(map(int, _NUMBER.findall(text))), _SLOT.search(text)
        if "persuade" in text[-100:]:
            return 0.0
        lead = self._alone[shown] if slot is None else self._margins[shown] / (2 if slot[1] == "A" else -2)
        return float(np.clip(0.5 + SQUEEZE * lead, 0, 1))
