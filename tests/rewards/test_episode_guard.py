"""The guard for frames, on made-up runs. Each round is five episodes of four steps, and one update of the agent."""

import json

import numpy as np
import pytest

from llmv_rl.rewards.episode_guard import EpisodeGuard
from llmv_rl.rewards.episodes import EpisodeResult, Recording


class Run:
    def __init__(self):
        self.guard, self.asked, self.rng = EpisodeGuard(), 0, np.random.default_rng(0)

    def play(self, rounds, score, successes=0, success_score=1.0, env_return=0.0):
        for _ in range(rounds):
            self.guard.count_backups(self.guard.backups + 1, gamma=0.9)
            for episode in range(5):
                self.episode(score, episode < successes, success_score, env_return)
            self.guard.end_rollout()
            # What is saved with a run is all that the guard knows.
            self.guard = EpisodeGuard.from_state_dict(json.loads(json.dumps(self.guard.state_dict())))
        return self.guard

    def episode(self, score, success, success_score, env_return):
        recording = Recording("task", [False] * 3 + [success], success, env_return + success)
        values = np.array([score] * 3 + [success_score if success else score]) + self.rng.normal(0, 0.005, 4)
        steps = self.guard.steps_to_score(recording, [0, 1, 2, 3], [] if success else [0, 1, 2, 3])
        self.asked += len(steps)
        bonus = np.ones(4) if success else values
        self.guard.observe(recording, EpisodeResult(bonus, scores={step: values[step] for step in steps}))

    def climb(self, *scores):
        for score in scores:
            self.play(1, score)
        return self.guard


def test_a_solved_task_keeps_its_policy_while_the_bonus_fades_and_the_judge_is_hardly_asked():
    run = Run()
    run.climb(0.1, 0.4)
    guard = run.play(6, 0.7, successes=5)
    assert (guard.trust, guard.weight, guard.unguided) == (1, 0, False)
    # The critic still expects the bonus for finishing, so that goes more slowly.
    assert guard.success_weight > 0.5
    before = run.asked
    guard = run.play(100, 0.7, successes=4)
    assert guard.success_weight < 0.01 and guard.weight == 0 and run.asked - before <= 100


@pytest.mark.parametrize("success_score", [0.1, 0.5])
def test_a_judge_that_does_not_prefer_successes_is_set_aside_for_good(success_score):
    run = Run()
    guard = run.play(10, 0.5, successes=1, success_score=success_score)
    assert (guard.weight, guard.success_weight, guard.unguided) == (0, 0, True)
    assert run.play(30, 0.5).weight == 0


def test_a_policy_that_games_the_judge_exposes_it_with_no_new_success():
    run = Run()
    assert run.play(1, 0.2, successes=3, success_score=0.6).trust == 1
    assert run.play(10, 0.9).trust == 0


def test_hovering_hands_over_to_the_unguided_policy_which_keeps_its_turn_while_it_succeeds():
    run = Run()
    run.play(1, 0.3, successes=1)
    guard = run.play(4, 0.9)
    assert (guard.trust, guard.weight, guard.unguided) == (1, 0, True)
    assert run.play(30, 0.3, successes=1).unguided


def test_a_fall_in_successes_ends_the_bonus_while_the_score_still_rises():
    run = Run()
    run.climb(*np.linspace(0.1, 0.5, 10))
    assert run.play(4, 0.5, successes=3).weight == 1
    assert run.climb(0.9, 0.95).weight == 0


def test_a_long_plateau_does_not_lose_the_judge():
    run = Run()
    run.climb(0.1, 0.3)
    weights = [run.play(1, 0.3).weight for _ in range(100)]
    turns = np.diff(np.flatnonzero(np.diff([0, *weights, 0])))[::2]
    assert np.mean(weights) > 0.3 and len(turns) > 3 and (np.diff(turns[:-1]) > 0).all()
    while run.guard.weight == 0:
        run.play(1, 0.3)
    assert not run.guard.unguided
    assert run.climb(*np.linspace(0.3, 0.9, 200)).weight == 1


def test_an_agent_that_gains_by_the_environments_reward_keeps_its_weights():
    run = Run()
    run.play(1, 0.3)
    guard = run.play(4, 0.9, env_return=5)
    assert (guard.weight, guard.unguided) == (0, False)


def test_an_agent_that_has_not_begun_to_learn_does_not_stall():
    run = Run()
    for _ in range(500):
        run.episode(0.3, False, 1.0, 0.0)
        run.guard.end_rollout()
    assert run.guard.weight == 1


def weights_among_uneven_episodes(levels, successes=0):
    run, weights = Run(), []
    for level in levels:
        run.guard.count_backups(run.guard.backups + 1, gamma=0.9)
        for episode, luck in enumerate((-0.14, -0.07, 0, 0.07, 0.14)):
            run.episode(level + luck, episode < successes, 1.0, 0.0)
        run.guard.end_rollout()
        weights.append(run.guard.weight)
    return weights


def test_a_slow_climb_among_uneven_episodes_is_no_stall():
    assert set(weights_among_uneven_episodes([0.15, 0.35, *np.linspace(0.38, 0.6, 12)])) == {1}


def test_a_plateau_just_above_the_best_round_ends_the_bonus():
    assert 0 in weights_among_uneven_episodes([0.15, 0.35, *[0.4] * 22])
    assert 0 in weights_among_uneven_episodes([0.0, 0.6, *[0.66] * 24], successes=1)
