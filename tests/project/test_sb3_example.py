import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

from llmv_rl import Verifier

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "sb3_pendulum.py"


def test_the_pendulum_example_shapes_the_episode_it_finishes(tiny_verifier, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    # Random weights put little of their probability on the scale.
    monkeypatch.setattr(Verifier, "from_pretrained", partial(Verifier.from_pretrained, min_mass=0))
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), tiny_verifier, "205"])
    buffer = runpy.run_path(str(EXAMPLE))["buffer"]
    bonus = (buffer.rewards - buffer.env_rewards)[:205, 0]
    assert ((bonus[:200] > 0) & (bonus[:200] < 1)).all() and not bonus[200:].any()


def test_the_fetch_example_says_that_it_is_simulated_and_shows_both_arms(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sb3_fetch.py", "1"])
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    runpy.run_path(str(EXAMPLE.with_name("sb3_fetch.py")))
    heading, sparse, shaped = capsys.readouterr().out.splitlines()[-3:]
    assert "simulated" in heading and "sparse reward" in sparse and "with the verifier" in shaped
