"""Absorbing shaping uses failures, and never pays for stalling."""

import numpy as np
import pytest

from llmv_rl import Trajectory
from support.painted import TASK, brightness_rewards


def bonus(rewards, levels, **ending):
    frames = [np.full((8, 8, 3), level, np.uint8) for level in levels]
    return rewards([[Trajectory(TASK, frames, **ending)]])[0][0]


def discounted(rewards, gamma):
    return rewards @ gamma ** np.arange(len(rewards))


def rises_by_idling(shaping, step_reward, seed):
    """The judge's scores are random, and it gives an idle step whatever it likes."""
    rng = np.random.default_rng(seed)
    gamma, weight, frames = rng.uniform(0.5, 0.999), rng.uniform(0, 5), int(rng.integers(2, 12))
    rewards = brightness_rewards(shaping=shaping, gamma=gamma, weight=weight, frames=frames)
    quick = rng.integers(256, size=rng.integers(1, 40))
    idle = rng.integers(1, 20)
    slow = np.insert(quick, rng.integers(len(quick), size=idle), rng.integers(256, size=idle))
    before, after = (
        discounted(step_reward + np.eye(len(each))[-1] + bonus(rewards, each, success=True), gamma)
        for each in (quick, slow)
    )
    return after > before + 1e-9


@pytest.mark.parametrize("step_reward", [-1, 0])
def test_idle_steps_never_raise_a_successs_return(step_reward):
    assert not any(rises_by_idling("absorbing", step_reward, seed) for seed in range(200))
    assert any(rises_by_idling("additive", step_reward, seed) for seed in range(200))


def test_no_failure_is_paid_more_than_a_success():
    rng, rewards = np.random.default_rng(0), brightness_rewards(shaping="absorbing", gamma=0.9)
    success = discounted(bonus(rewards, [0] * 7, success=True), 0.9)
    assert success == pytest.approx(10)
    for ending in ({"success": False}, {"success": False, "terminated": True}, {"terminated": True}):
        for levels in ([255] * 90, *rng.integers(256, size=(10, 15))):
            assert discounted(bonus(rewards, levels, **ending), 0.9) <= success + 1e-9


@pytest.mark.parametrize(
    "ending, expected",
    [
        ({"success": True}, [2, 2, 2 + 2]),
        ({"success": True, "terminated": False}, [2, 2, 2]),
        ({"success": False}, [0, 0.4, 0.8]),
        ({"success": False, "terminated": True}, [0, 0.4, 0.8]),
        ({"terminated": True}, [0, 0.4, 0.8]),
    ],
)
def test_each_ending_by_hand(ending, expected):
    rewards = brightness_rewards(shaping="absorbing", gamma=0.5, weight=2)
    np.testing.assert_allclose(bonus(rewards, [0, 51, 102], **ending), expected)


def test_what_it_cannot_do_is_refused():
    for settings in ({"gamma": 1}, {"successful_only": True}):
        with pytest.raises(ValueError, match="absorbing"):
            brightness_rewards(shaping="absorbing", **settings)
    with pytest.raises(ValueError, match="for frames"):
        brightness_rewards(shaping="absorbing")([[Trajectory(TASK, ["Some text."])]])
