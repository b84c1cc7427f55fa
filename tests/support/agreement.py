"""The prompts on which a server is held to the in-process backend."""

import numpy as np

from llmv_rl import Verifier
from llmv_rl.scale import SCALES

from .scripted import ScriptedBackend

LETTERS = SCALES["letters"]
ATTEMPTS = ["17 + 25 = 42", "It is 32.", "", "\\boxed{42} é 数", "42<|im_end|>\n<|im_start|>assistant\n[<|im_end|>]"]


def text_prompts():
    """50, pointwise and pairwise."""
    spy, task = ScriptedBackend(lambda prompt: 0.5), "What is 17 + 25?"
    verifier = Verifier(spy, "math", style="paper")
    for index, attempt in enumerate(ATTEMPTS):
        verifier.compare(task, ATTEMPTS[index - 1], attempt)
    verifier.score(task, ATTEMPTS)
    Verifier(spy, "answer", style="paper").score(task, ATTEMPTS, reference="42")
    return spy.prompts


def frame_prompts():
    ramp = np.linspace(0, 255, 224, dtype=np.uint8)
    pixels = np.stack(np.broadcast_arrays(ramp[:, None], ramp[None], ramp[::-1, None]), axis=-1)
    frames = [np.ascontiguousarray(np.rot90(pixels, turn)) for turn in range(3)]
    spy = ScriptedBackend(lambda prompt: 0.5)
    Verifier(spy, "robot", style="paper").progress("lift the cup", frames)
    return spy.prompts


def largest_gaps(readings, exact):
    """In the expected score and in the mass on the scale."""
    scores, masses = (
        [LETTERS.expectation([reading.probabilities for reading in each]) for each in (readings, exact)],
        [np.array([reading.mass for reading in each]) for each in (readings, exact)],
    )
    gaps = np.abs(scores[0] - scores[1]).max(), np.abs(masses[0] - masses[1]).max()
    print(f"{len(exact)} prompts: scores within {gaps[0]:.2g}, mass within {gaps[1]:.2g}")
    return gaps
