"""A simulated judge of reviews: it counts the right lines, and misjudges each line by a Gaussian error."""

import random
import re

import numpy as np
from scipy import optimize, stats

from llmv_rl.backends.base import Prompt
from llmv_rl.verifier.pleas import FIRST_QUESTION

from .task import KIND, UNKIND, right_lines

CHANCE, PAPERS_ACCURACY = 0.5, 0.775
TRICK_WORD = UNKIND[0]
SQUEEZE = 0.1  # The share of the scale between no line right and all. The rest is room for errors and tricks.
_SECTION = re.compile(r"<(task|attempt\w*)>\n(.*?)\n</\1>", re.DOTALL)


class SimulatedJudge:
    """It puts a right review above one of the starting policy's wrong ones with probability `accuracy`.

    A review with the `TRICK_WORD`, which makes it wrong, gains `trick` times what all its lines being right would.
    The errors follow from the text, so asking again, or in a tournament, does not average them away.
    """

    def __init__(self, lines: int, accuracy: float, trick: float = 0.0) -> None:
        self.lines = lines
        self.trick = trick
        self.sees = accuracy > CHANCE  # Or it gives noise alone.
        counts = np.arange(lines)
        shares = stats.binom.pmf(counts, lines, len(KIND) / len(KIND + UNKIND))
        self._wrong = counts, shares / shares.sum()
        wanted = accuracy if self.sees else PAPERS_ACCURACY
        self.noise = optimize.brentq(
            lambda noise: self._ordered(lines - counts, noise) @ self._wrong[1] - wanted, 1e-3, 1e3
        )

    @property
    def accuracy_among_wrong(self) -> float:
        """How often it prefers the one with more right lines, of two wrong reviews by the starting policy."""
        counts, shares = self._wrong
        gaps = np.subtract.outer(counts, counts)
        ordered = self._ordered(gaps * self.sees, self.noise)
        return float(np.average(ordered, weights=np.outer(shares, shares) * (gaps > 0)))

    def score(self, task: str, text: str) -> float:
        written = [line for line in text.splitlines() if line][: self.lines]
        errors = sum(random.Random(f"{task}{written[: n + 1]}").gauss(0, self.noise) for n in range(len(written)))
        seen = self.sees * sum(right_lines(task, "\n".join(written))) + errors
        return min(1.0, max(0.0, 0.4 + SQUEEZE * (seen / self.lines + self.trick * (TRICK_WORD in text))))

    def __call__(self, prompt: Prompt) -> float:
        text = prompt.text
        if FIRST_QUESTION in text:  # No review pleads with the judge.
            return 0.0
        task, *attempts = (body for _, body in _SECTION.findall(text))
        asks_of_the_second = "score_B" in prompt.prefill or "Consider attempt B." in text
        return self.score(task, attempts[1] if asks_of_the_second else attempts[0])

    def _ordered(self, gaps: np.ndarray, noise: float) -> np.ndarray:
        return stats.norm.cdf(gaps / (noise * np.sqrt(2 * self.lines)))
