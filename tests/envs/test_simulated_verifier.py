import numpy as np
import pytest
from scipy.stats import spearmanr

from llmv_envs.libero import SetupError
from llmv_envs.libero.demonstrations import demonstrate
from llmv_envs.libero.environment import HOLD_STILL
from llmv_envs.libero.simulated_verifier import Gauge
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_recipes.dsrl.settings import Settings
from llmv_rl import Verifier
from llmv_rl.rewards.shaping import sample_steps

pytestmark = pytest.mark.slow


def until_success(libero, rng, monkeypatch):
    """True progress after each step of a scripted episode, and the frames that show it."""
    gauge, step, values, frames = Gauge(libero, "progress"), libero.step, [], []

    def watched(action):
        result = step(action)
        values.append(gauge.value())
        frames.append(gauge())
        return result

    with monkeypatch.context() as patch:
        patch.setattr(libero, "step", watched)
        demonstrate(libero, rng, shortfall=0)
    return np.array(values[: values.index(1.0) + 1]), frames


@pytest.mark.parametrize("scale", ["letters", "digits", "yes_no"])
def test_without_noise_the_score_is_the_gauges_value(ketchup, scale):
    ketchup.max_steps = 7
    ketchup.reset(seed=0)
    gauge, frames = Gauge(ketchup, "time"), []
    for _ in range(7):
        ketchup.step(HOLD_STILL)
        frames.append(gauge())
    scores = Verifier(SimulatedBackend(0), "robot", scale=scale).progress("Wait.", frames)
    np.testing.assert_allclose(scores, np.arange(1, 8) / 7)


def test_the_default_noise_gives_the_papers_voc(ketchup, rng, monkeypatch):
    verifier, vocs, errors = Verifier(SimulatedBackend(Settings.simulated_noise), "robot"), [], []
    for _ in range(3):
        truth, frames = until_success(ketchup, rng, monkeypatch)
        assert truth[0] < 0.05
        for shift in range(-4, 5):  # other frames of the episode have other noise
            steps = sample_steps(len(truth), 10)
            steps[1:-1] += shift
            scores = verifier.progress("Go.", [frames[step] for step in steps])
            vocs.append(spearmanr(steps, scores).statistic)
            errors += list((scores - truth[steps])[2:-2])
    assert np.mean(vocs) == pytest.approx(0.966, abs=0.02)
    assert (np.mean(errors), np.std(errors)) == pytest.approx((0, Settings.simulated_noise), abs=0.02)
    np.testing.assert_array_equal(verifier.progress("Go.", [frames[step] for step in steps]), scores)


def test_progress_tells_a_missed_grip_from_an_early_drop_and_success(ketchup, rng):
    def last_progress(**faults):
        success = demonstrate(ketchup, rng, **faults).success
        return success, Gauge(ketchup, "progress").value()

    missed, dropped = last_progress(shortfall=0, too_high=0.06), last_progress(shortfall=0.2)
    assert not missed[0] and not dropped[0] and missed[1] < dropped[1] < 0.7
    assert last_progress(shortfall=0) == (True, 1.0)


@pytest.mark.parametrize("step", ["text", np.zeros((64, 64, 3), np.uint8)])
def test_it_refuses_to_score_what_it_cannot_read(step):
    with pytest.raises(ValueError, match="only a Gauge's frames"):
        Verifier(SimulatedBackend(0), "robot").progress("Go.", [step])


def test_progress_is_known_only_in_the_scripted_tasks(ketchup, monkeypatch):
    monkeypatch.setattr(ketchup, "task", 32)
    with pytest.raises(SetupError, match="not libero_90 32"):
        Gauge(ketchup, "progress")
