"""The schedules that take a budget."""

from collections import Counter

import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier
from llmv_rl.verifier import ratings
from support.independent import IndependentBackend
from support.scripted import ScriptedBackend, paper_verifier, stated_quality
from support.tiny_models import tiny_text_model

SCHEDULES = pytest.mark.parametrize("schedule", ["seeded", "v1"])


def candidates(qualities):
    return [f"q={each:.4f}" for each in qualities]


def rank(qualities, backend=None, **rules):
    return paper_verifier(backend or ScriptedBackend(), "answer").rank("task", candidates(qualities), **rules)


@SCHEDULES
def test_the_budget_is_kept_and_no_game_is_played_twice(schedule):
    rng = np.random.default_rng(0)
    for seed in range(40):
        count, budget = int(rng.integers(1, 14)), float(rng.uniform(schedule == "v1", 3))
        backend = ScriptedBackend(lambda _: rng.random())
        games = [
            game[:2]
            for game in rank(rng.random(count), backend, schedule=schedule, budget=budget, seed=seed).comparisons
        ]
        assert len(set(games)) == len(games) <= budget * count and all(a != b for a, b in games)
        assert len(backend.prompts) == 2 * len(games) + count * (schedule == "seeded" and count > 1)
        if count > 8 and budget * count >= 2:
            assert len(games) == int(budget * count)


def test_v1_starts_with_disjoint_pairs_and_gives_everyone_two_games_before_anyone_a_fourth():
    rng = np.random.default_rng(0)
    for seed in range(20):
        games = rank(rng.random(16), schedule="v1", seed=seed).comparisons
        assert len(games) == len({frozenset(game[:2]) for game in games}) == 32
        assert sorted(each for game in games[:8] for each in game[:2]) == list(range(16))
        played = Counter(each for game in games[:18] for each in game[:2])
        assert min(played.values()) >= 2 and max(played.values()) <= 3


def test_v1s_rating_by_hand():
    games = [
        ratings.Comparison(0, 1, 0.9, 0.1),
        ratings.Comparison(2, 0, 0.52, 0.5),
        ratings.Comparison(1, 2, 0.4, 0.4),
    ]
    assert ratings.weighted_wins(4, games) == pytest.approx([0.8 / 0.9, 0.05 / 0.9, 0.15 / 0.2, 0.5])


@pytest.mark.parametrize("budget", [0, 0.25, 1, 3])
def test_seeded_recovers_an_exact_judges_qualities_despite_its_slot_bias(budget):
    rng = np.random.default_rng(0)
    for _ in range(20):
        quality = rng.uniform(0.1, 0.8, rng.integers(2, 17)).round(4)
        ranking = rank(quality, ScriptedBackend(slot_bias=0.15), schedule="seeded", budget=budget)
        assert ranking.scores == pytest.approx(ratings.preference(quality - quality.mean()), abs=1e-9)
        assert ranking.best == quality.argmax()


def test_seeded_spends_its_games_on_what_the_scores_alone_could_not_tell_apart():
    def judge(prompt):
        return stated_quality(prompt) if "<attempt_A>" in prompt.text else min(stated_quality(prompt), 0.7)

    quality = [0.05, 0.9, 0.2, 0.7, 0.35, 0.8, 0.5, 0.6]
    ranking = rank(quality, ScriptedBackend(judge), schedule="seeded")
    assert {each for game in ranking.comparisons for each in game[:2]} == {1, 3, 5}
    better, worse = sorted((game.b for game in ranking.comparisons), key=quality.__getitem__, reverse=True)
    assert ranking.scores[better] > ranking.scores[worse] > ranking.scores[7]


@SCHEDULES
def test_a_reward_depends_neither_on_its_groups_order_nor_on_other_groups(schedule):
    noisy = ScriptedBackend(
        lambda prompt: np.random.default_rng(list(f"{prompt.text}{prompt.prefill}".encode())).random()
    )
    model = RewardModel(paper_verifier(noisy, "answer"), "tournament", schedule=schedule, budget=1.5)
    group, other = ([Trajectory(task, str(n)) for n in range(size)] for task, size in (("one", 9), ("two", 4)))
    [alone] = model([[*group, group[0]]])
    assert np.array_equal(alone, model([other, [group[0], *group[::-1]], other[:1]])[1][::-1])
    assert alone[0] == alone[-1] and len(np.unique(alone)) == 9


@SCHEDULES
def test_the_slot_bias_and_the_level_are_logged(schedule):
    model = RewardModel(paper_verifier(ScriptedBackend(lambda _: 0.4, slot_bias=0.2)), "tournament", schedule=schedule)
    [result] = model.evaluate([[Trajectory("task", str(number)) for number in range(8)]])
    assert (result.slot_bias, result.level) == pytest.approx((0.2, 0.4 if schedule == "seeded" else 0.5))
    assert set(result.scores) == {0.5}


@pytest.mark.parametrize(
    ("schedule", "budget"), [("pivot", 1), ("v1", 0.5), ("seeded", -1), ("seeded", np.nan), ("v1", 99), ("v1", "2")]
)
def test_a_wrong_budget_is_refused(schedule, budget):
    with pytest.raises(ValueError, match="budget"):
        RewardModel(paper_verifier(ScriptedBackend()), "tournament", schedule=schedule, budget=budget)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:only .* is on the scale")
def test_a_candidate_is_computed_in_slot_a_once_however_many_rounds_lie_between():
    verifier = Verifier.from_model(*tiny_text_model(), "answer", min_mass=0)
    asked, session = [], verifier.backend.session()

    class Recording:
        @staticmethod
        def read(prompts, scale):
            asked.extend(prompts)
            return session.read(prompts, scale)

    group = [Trajectory("task", f"{number} " + "and so on " * 10) for number in range(6)]
    model = RewardModel(paper_verifier(Recording(), "answer", min_mass=0), "tournament", schedule="v1")
    [result] = model.evaluate([group])
    sequences = [tuple(each.tokens) for each in verifier.backend.encoder.encode(asked, None)]
    distinct = {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}
    # What lies between the two attempts is computed again in each round.
    assert len(distinct) <= result.usage.computed_tokens < len(distinct) + 25 * 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:only .* is on the scale")
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("style", ["paper", "plain"])
@SCHEDULES
def test_rounds_that_start_from_each_others_prefixes_equal_independent_passes(schedule, style, name):
    model, tokenizer = tiny_text_model(name)
    backends = Verifier.from_model(model, tokenizer).backend, IndependentBackend(model, tokenizer)
    rankings = [
        paper_verifier(each, "answer", style=style, min_mass=0).rank(
            "task", list("abcd"), schedule=schedule, budget=1.25
        )
        for each in backends
    ]
    assert np.array(rankings[0].comparisons) == pytest.approx(np.array(rankings[1].comparisons), abs=1e-4)


@SCHEDULES
@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_small_group_is_put_in_order(schedule, count):
    for seed in range(5):
        quality = np.random.default_rng(seed).random(count)
        scores = rank(quality, schedule=schedule, seed=seed, aggregation="least_squares").scores
        assert scores.argmax() == quality.argmax() and scores.argmin() == quality.argmin()
