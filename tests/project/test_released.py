"""Named settings give the rewards that the releases gave, and the releases' caches and guard states go on working."""

import json
import zipfile
from pathlib import Path

import pytest

from support import seeded_rewards as program

PROGRAMS = {
    "49526e0": lambda backend, **shared: program.first_release(backend, style="paper", **shared),
    "3c97f8e": program.second_release,
}
# Thinking that the judge does not read no longer counts towards an answer's length.
CORRECTED = {"plain reply guarded outcome", "plain answer guarded outcome"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(Path(__file__).with_name("released.zip")) as archive:
        archive.extractall(folder)
    return folder


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert {name for name in expected if found[name] != pytest.approx(expected[name], abs=1e-6)} <= CORRECTED


def test_seeded_rewards_in_every_mode_and_style_are_the_releases(stored):
    expected = json.loads((stored / "3c97f8e" / "rewards.json").read_text())["rewards"]
    assert_same(program.second_release(program.Hashing()), expected)


@pytest.mark.parametrize("release", PROGRAMS)
def test_a_releases_cache_answers_every_prompt(stored, release):
    backend = program.Hashing()
    found = PROGRAMS[release](backend, cache=stored / release / "scores.db")
    assert_same(found, json.loads((stored / release / "rewards.json").read_text())["rewards"])
    assert backend.asked == 0


def test_a_releases_guard_state_goes_on_as_it_would_have(stored):
    released = json.loads((stored / "3c97f8e" / "rewards.json").read_text())
    assert released["guard"]["format_version"] == 1
    rewards, _ = program.guard_after(range(6, 8), released["guard"])
    assert rewards == pytest.approx(released["guard_goes_on"])
    assert rewards != pytest.approx(program.guard_after(range(6, 8))[0])
