"""A backend whose scores come from a function, for tests of everything above the model."""

import re

import numpy as np

from llmv_rl.backends.base import Reading


def distribution(score, scale):
    """Probabilities on the two ends of the scale whose expectation is `score`."""
    probabilities = np.zeros(len(scale))
    probabilities[[0, -1]] = 1 - score, score
    return probabilities


def judged_text(prompt):
    """The attempt whose score this prompt asks for."""
    tag = prompt.prefill.rpartition("<score")[2].rstrip(">\n")
    return re.search(rf"<attempt{tag}>\n(.*)\n</attempt{tag}>", prompt.text, re.DOTALL)[1]


def stated_quality(prompt):
    """The last number that the judged attempt gives as `q=0.3`; an empty attempt has 0."""
    return float(re.findall(r"q=([\d.]+|nan)", judged_text(prompt) or "q=0")[-1])


class ScriptedBackend:
    """Scores each prompt as `judge(prompt)`, plus `slot_bias` in slot A, and records the batches."""

    def __init__(self, judge=stated_quality, slot_bias=0.0, mass=1.0):
        self.judge, self.slot_bias, self.mass = judge, slot_bias, mass
        self.batches = []

    @property
    def prompts(self):
        return [prompt for batch in self.batches for prompt in batch]

    def read(self, prompts, scale):
        self.batches.append(list(prompts))
        scores = [self.judge(prompt) + self.slot_bias * ("<score_A>" in prompt.prefill) for prompt in prompts]
        return [Reading(distribution(score, scale), self.mass, 10, 4) for score in scores]
