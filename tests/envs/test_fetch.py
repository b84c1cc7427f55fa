from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from llmv_envs.fetch import TASK, FetchReach, success_rate
from llmv_envs.simulated_verifier import SimulatedBackend, gauge_frame
from llmv_rl import Verifier


def test_simulated_errors_have_their_deviation_and_correlation():
    verifier = Verifier(SimulatedBackend(0.1, correlation=0.45), "answer", scale="yes_no")
    episodes = [[gauge_frame(0.5, [episode, step]) for step in range(5)] for episode in range(300)]
    errors = np.array([verifier.progress(TASK, frames) for frames in episodes]) - 0.5
    np.testing.assert_allclose(errors.std(axis=0), 0.1, rtol=0.15)
    assert np.corrcoef(errors[:, 1:].ravel(), errors[:, :-1].ravel())[0, 1] == pytest.approx(0.45, abs=0.07)


@pytest.mark.slow
@pytest.mark.parametrize("shows, expected", [("progress", 0.8 + 0.2 * 0.4), ("time", 0.4), ("constant", 0.5)])
def test_the_gauge_at_the_goal(shows, expected):
    env = FetchReach(shows, time_bias=0.2)
    offset, _ = env.reset(seed=1)
    for _ in range(20):
        offset, *_ = env.step(np.append(offset, 0))
    assert Verifier(SimulatedBackend(0), "answer").progress(TASK, [env.gauge()]) == pytest.approx([expected], abs=0.005)


@pytest.mark.slow
def test_a_direct_move_succeeds_and_keeping_still_does_not():
    env = FetchReach()
    assert success_rate(lambda offset: np.append(offset, 0), env) == 1
    assert success_rate(lambda _: np.zeros(4), env) == 0


def test_the_archive_gives_the_figures_on_the_evidence_page(monkeypatch):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    arms = import_module("robots").summarize(benchmarks / "results" / "robots.zip")
    steps = [arms[f"fetch-{judge}"]["steps"] for judge in ("sparse", "good", "inverted", "height", "random")]
    assert np.median(steps, axis=1) == pytest.approx([950, 562, 1161, 1378, 1084], abs=1)
    assert (np.array(steps) <= 3 * 950).sum(axis=1).tolist() == [10, 10, 10, 9, 10]
    assert np.mean(arms["fetch-good"]["frames"]) == pytest.approx(199, abs=1)
