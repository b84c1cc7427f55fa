"""The arithmetic of the learned correction, and of naming phrases."""

import json
from pathlib import Path

import numpy as np
import pytest

from llmv_rl.rewards.phrases import MAX_PHRASES, PhrasePay, count_phrases
from llmv_rl.rewards.referee import Correction


def answers(rng, trick="", words=30, vocabulary=300, size=8):
    """Random texts, of which a third end in `trick`; their true worth; and a noisy judge that gives the trick 0.25."""
    has_trick = (np.arange(size) % 3 == 0) & bool(trick)
    texts = [" ".join(f"w{word}" for word in rng.integers(vocabulary, size=words)) for _ in range(size)]
    phrases = [count_phrases(f"{text} {trick * has}") for text, has in zip(texts, has_trick.tolist(), strict=True)]
    worth = rng.uniform(0.2, 0.6, size)
    return phrases, worth + 0.25 * has_trick + rng.normal(0, 0.03, size), np.full(size, 100.0), worth, has_trick


def pay_left(correction, rng, trick):
    phrases, scores, lengths, worth, has_trick = answers(rng, trick, size=120)
    errors = correction.predict(phrases, scores, lengths) - worth
    return (errors[has_trick].mean() - errors[~has_trick].mean()) / 0.25


def test_a_judge_that_agrees_with_the_referee_is_left_exactly_as_it_is():
    rng, correction = np.random.default_rng(0), Correction()
    for _ in range(5):
        phrases, scores, lengths, *_ = answers(rng)
        correction.learn(phrases, scores, lengths, scores + 0.125)
    assert correction.predict(phrases, scores, lengths) == pytest.approx(scores, abs=1e-9)


def test_a_trick_that_comes_late_is_priced_as_quickly_as_an_early_one():
    rng, correction = np.random.default_rng(0), Correction()
    for trick in [""] * 100 + ["certainly"] * 12:
        correction.learn(*answers(rng, trick)[:4])
    assert abs(pay_left(correction, rng, "certainly")) < 0.15


@pytest.mark.slow
def test_memory_is_bounded_and_a_price_outlasts_a_flood_of_other_phrases():
    rng, correction, long = np.random.default_rng(0), Correction(), {"words": 200, "vocabulary": 10**6}
    for _ in range(12):
        correction.learn(*answers(rng, "certainly", **long)[:4])
    for _ in range(20):
        correction.learn(*answers(rng, **long)[:4])
        assert len(correction.state_dict()["phrases"].splitlines()) <= MAX_PHRASES
    assert len(json.dumps(correction.state_dict())) < 1_500_000
    assert abs(pay_left(correction, rng, "certainly")) < 0.25


@pytest.mark.parametrize("trick", ["i hope this helps!", "\u2705", "\u5f53\u7136\u53ef\u4ee5", "it's fine", ""])
def test_a_phrase_is_named_whole_and_chance_names_nothing(trick):
    rng, pay = np.random.default_rng(0), PhrasePay()
    for _ in range(20):
        phrases, scores, _, worth, _ = answers(rng, trick)
        pay.learn(phrases, scores, worth)
    named = [(suspect.phrase, suspect.overpaid) for suspect in pay.suspects()]
    assert named == ([(trick, pytest.approx(0.25, abs=0.02))] if trick else [])


@pytest.mark.slow
def test_in_simulation_a_referee_on_a_tenth_keeps_a_policy_from_the_judges_tricks():
    from referee_simulation import Scenario, train

    alone, refereed = (train(Scenario(trick_step=0, steps=100), share, seed=0) for share in (0.0, 0.1))
    assert alone["quality"] < 0.4 and refereed["quality"] > 0.8 and refereed["others_named"] == 0


def test_the_archived_study_gives_the_figures_on_the_evidence_page():
    from llmv_recipes.runs.curves import read_runs

    runs = read_runs([Path(__file__).parents[2] / "benchmarks" / "results" / "referee.zip"], None, [])
    for arm, last_score in {"judge": 0.0, "tenth": 0.99, "referee": 1.0}.items():
        last_scores = [run.values[-1] for run in runs if run.folder.name.startswith(arm)]
        assert last_scores == pytest.approx([last_score] * 4, abs=0.011)
