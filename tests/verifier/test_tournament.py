import random
from collections import Counter

import numpy as np
import pytest

from llmv_rl.verifier import ratings, schedules
from support.scripted import ScriptedBackend, paper_verifier


def play(count, pivots, seed, score):
    ring = [ratings.Comparison(a, b, *score(a, b)) for a, b in schedules.ring_pairs(count, seed)]
    return ring + [ratings.Comparison(a, b, *score(a, b)) for a, b in schedules.pivot_pairs(count, ring, pivots)]


def test_the_schedule_has_the_papers_size_and_a_balanced_ring():
    rng = np.random.default_rng(0)
    for seed in range(100):
        count, pivots = int(rng.integers(2, 20)), int(rng.integers(1, 6))
        games, k = play(count, pivots, seed, lambda a, b: rng.random(2)), min(pivots, count)
        assert len(games) == count + k * (count - k) + k * (k - 1) // 2
        assert Counter(g.a for g in games[:count]) == Counter(g.b for g in games[:count]) == Counter(range(count))
        assert all(game.a != game.b for game in games)


def test_mean_wins_by_hand():
    games = [ratings.Comparison(0, 1, 1.0, 0.0), ratings.Comparison(1, 2, 0.5, 0.5)]
    assert ratings.mean_wins(3, games) == pytest.approx([0.7310586, (0.2689414 + 0.5) / 2, 0.5])


def test_tied_pivots_go_to_the_lower_index():
    ring = [ratings.Comparison(a, b, 0.5, 0.5) for a, b in schedules.ring_pairs(4, 0)]
    assert schedules.pivot_pairs(4, ring, 2) == [(2, 0), (2, 1), (3, 0), (3, 1), (0, 1)]


def test_least_squares_recovers_qualities_and_slot_bias_where_wins_misorder():
    rng, misordered = np.random.default_rng(1), 0
    for seed in range(100):
        quality, bias = rng.uniform(0.1, 0.9, rng.integers(2, 17)), rng.uniform(-0.1, 0.1)
        games = play(len(quality), 2, seed, lambda a, b, q=quality, bias=bias: (q[a] + bias, q[b]))
        fitted, fitted_bias = ratings.fit_qualities(len(quality), games)
        assert fitted == pytest.approx(quality - quality.mean(), abs=1e-9)
        assert fitted_bias == pytest.approx(bias, abs=1e-9)
        misordered += (np.argsort(ratings.mean_wins(len(quality), games)) != np.argsort(quality)).any()
    assert misordered > 50


def test_slot_bias_alone_separates_no_one():
    assert set(ratings.fit_qualities(9, play(9, 2, 0, lambda a, b: (0.7, 0.3)))[0]) == {0}


@pytest.mark.slow
def test_the_winner_is_the_authors_in_1000_cases():
    peer = pytest.importorskip("llm_verifier.pivot_tournament", reason="opt-in: pip install llm-verifier==0.3.0")
    for seed in range(1000):
        rng = random.Random(seed)
        count, pivots = rng.randint(2, 16), rng.randint(1, 4)
        draw = rng.random if seed % 2 else lambda rng=rng: rng.choice([0.0, 0.5, 1.0])  # Half have many ties.
        table = {(a, b): (draw(), draw()) for a, b in schedules.round_robin_pairs(count)}

        def score(a, b, table=table):
            return table[a, b]

        games = play(count, pivots, seed, score)
        ours = int(ratings.mean_wins(count, games).argmax()), len(games)
        assert ours == peer.select_best(count, schedules.ring_pairs(count, seed), pivots, score)

        verifier = paper_verifier(ScriptedBackend(lambda prompt, rng=rng: rng.random()), "answer")
        ranking = verifier.rank("task", [str(index) for index in range(count)], pivots, seed)
        played = {(game.a, game.b): game[2:] for game in ranking.comparisons}
        ring = [game[:2] for game in ranking.comparisons[:count]]
        assert ranking.best == peer.select_best(count, ring, pivots, lambda a, b, p=played: p[a, b])[0]
