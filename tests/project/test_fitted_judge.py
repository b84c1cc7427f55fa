"""The simulated judge behind the table of tournament schedules."""

from dataclasses import astuple
from itertools import permutations

import numpy as np
import pytest
from fitted_judge import SQUEEZE, Errors, SimulatedJudge
from schedules import agreement, play

from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.trajectory import Attempt

pytestmark = pytest.mark.slow

ERRORS = Errors(0.3, 0.3, 0.25, 0.2, correlated=0.7, slot_bias=-0.1, noise=0.2)


def judged(errors, size, count, schedule):
    rng, right = np.random.default_rng(0), [number % 2 == 0 for number in range(size)]
    group = [Attempt("A task", (f"{number}. An answer",)) for number in range(size)]
    for _ in range(count):
        judge = ScriptedBackend(SimulatedJudge(errors, right, rng))
        yield right, play(judge, group, "pointwise")[0], *play(judge, group, schedule)


def test_the_fit_finds_the_errors_that_made_the_scores():
    groups = []
    for right, alone, _, games in judged(ERRORS, 4, 200, "round robin"):
        assert {game[:2] for game in games} == set(permutations(range(4), 2))
        games = [(a, b, x / SQUEEZE, y / SQUEEZE) for a, b, x, y in games]
        groups.append({"right": right, "scores": {"pointwise": np.divide(alone, SQUEEZE)}, "games": games})
    assert astuple(Errors.fitted(groups)) == pytest.approx(astuple(ERRORS), abs=0.05)


def test_the_judge_orders_as_many_pairs_as_it_was_set_to():
    pairs = judged(ERRORS.with_accuracies(0.7, 0.9), 2, 600, "pivot")
    shares = np.mean([(agreement(alone, right), agreement(met, right)) for right, alone, met, _ in pairs], axis=0)
    assert shares == pytest.approx([0.7, 0.9], abs=0.04)
