"""A backend whose scores come from a function, for tests of everything above the model."""

import re
from dataclasses import replace

import numpy as np

from llmv_rl import Verifier
from llmv_rl.backends import scripted
from llmv_rl.verifier.pleas import FIRST_QUESTION


def distribution(score, scale):
    """Probabilities on the two ends of the scale whose expectation is `score`."""
    return np.array(scripted.ScriptedBackend(lambda _: score).read([None], scale)[0].probabilities)


def judged_text(prompt):
    """The attempt whose score this prompt asks for."""
    slot = re.search(r"^Consider attempt ([AB])\.", prompt.text, re.MULTILINE)
    tag = f"_{slot[1]}" if slot else prompt.prefill.rpartition("<score")[2].rstrip(">\n")
    return re.search(rf"<attempt{tag}>\n(.*)\n</attempt{tag}>", prompt.text, re.DOTALL)[1]


def asks_about_a_plea(prompt):
    return FIRST_QUESTION in prompt.text


def stated_quality(prompt):
    """The last number that the judged attempt gives as `q=0.3`; an empty attempt has 0. Nothing is a plea."""
    if asks_about_a_plea(prompt):
        return 0.0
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
        biased = scripted.ScriptedBackend(lambda p: self.judge(p) + self.slot_bias * ("<score_A>" in p.prefill))
        return [replace(r, mass=self.mass, prompt_tokens=10, computed_tokens=4) for r in biased.read(prompts, scale)]


def paper_verifier(backend, criteria="math", **settings):
    """The paper's wording asks nothing about pleas, so it has one prompt for each criterion."""
    return Verifier(backend, criteria, **{"style": "paper"} | settings)
