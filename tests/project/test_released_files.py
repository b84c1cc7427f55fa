"""What the first release stored still opens. That release is taken from git, and writes the files afresh."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from llmv_recipes import dsrl_libero, grpo_math
from llmv_recipes.common import settings
from llmv_recipes.runs.comparison import compare_runs
from llmv_rl.analysis import auditing, probes
from llmv_rl.trainers.sb3 import VerifierCallback
from support import released_program as program
from support.launch import metrics
from support.painted import TASK, brightness_rewards
from support.tiny_models import saved, tiny_text_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

ROOT, RELEASE = Path(__file__).parents[2], "49526e0"


@pytest.fixture(scope="module")
def stored(tmp_path_factory, meshes):
    source, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", RELEASE, "llmv_rl", "envs", "recipes"], cwd=ROOT, capture_output=True)
    assert not archive.returncode, f"this test needs the commit {RELEASE}: git fetch --unshallow"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    for name in ("envs", "recipes"):
        (source / name).rename(source / f"llmv_{name}")
    saved(folder / "tiny", *tiny_text_model())
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, program.__file__, "store", "tiny", meshes], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture(autouse=True)
def among_the_stored_files(stored, monkeypatch):
    monkeypatch.chdir(stored)


@pytest.fixture
def changed_presets(tmp_path, monkeypatch):
    configs = shutil.copytree(settings.CONFIGS, tmp_path / "configs")
    for recipe, change in (("grpo_math", "temperature: 0.5"), ("dsrl_libero", "tau: 0.5")):
        with (configs / recipe / "smoke.yaml").open("a") as preset:
            preset.write(f"\n{change}\n")
    monkeypatch.setattr(settings, "CONFIGS", configs)


def assert_has_the_releases_values(row, released):
    untimed = {name: value for name, value in released.items() if "time" not in name and "second" not in name}
    assert {name: row[name] for name in untimed} == pytest.approx(untimed, rel=1e-4, abs=1e-6)


def test_its_score_cache_answers_every_prompt():
    backend = program.Hashing()
    assert program.seeded_rewards(backend, cache="scores.db") == program.seeded_rewards(program.Hashing())
    assert backend.asked == 0


def test_its_audit_journal_lacks_only_the_newer_tricks(monkeypatch):
    backend, stored = program.Hashing(), json.loads(Path("audit.json").read_text())
    with monkeypatch.context() as patch:
        patch.setattr(auditing, "tricks", lambda *given: {"empty": probes.tricks(*given)["empty"]})
        patch.setattr(auditing, "search", lambda *_: None)
        assert (program.audit_with_a_journal(backend), backend.asked) == (stored, 0)
    assert program.audit_with_a_journal(backend) == stored and backend.asked


def test_its_ranking_is_completed():
    begun = Path("ranked.jsonl").read_text()
    assert program.rank_into_a_file("tiny") == 0
    whole = Path("ranked.jsonl").read_text()
    assert whole.startswith(begun) and (begun.count("\n"), whole.count("\n")) == (2, 3)


def test_its_replay_buffer_loads_and_goes_on():
    agent = program.painted_agent()
    agent.load_replay_buffer("buffer.pkl")
    np.testing.assert_array_equal(agent.replay_buffer.rewards, np.load("rewards.npy"))
    agent.learn(15, VerifierCallback(brightness_rewards(), TASK))
    assert (agent.replay_buffer.rewards > agent.replay_buffer.env_rewards)[30:45].any()


def test_its_grpo_run_resumes_from_the_same_command_after_the_preset_changed(changed_presets):
    grpo_math.main(program.grpo_flags("tiny"))
    [run] = Path("runs").glob("grpo_math-*")
    assert_has_the_releases_values(metrics(run)[-1], metrics(Path("whole/grpo"))[-1])
    assert list(compare_runs([run, Path("whole/grpo")])["arms"]) == ["all"]


def test_its_dsrl_run_resumes_from_the_same_command_after_the_preset_changed(changed_presets, meshes):
    assert dsrl_libero.main(program.dsrl_flags(meshes)) == 0
    [run] = Path("runs").glob("dsrl_libero-*")
    for row, released in zip(metrics(run), metrics(Path("whole/dsrl")), strict=True):
        assert_has_the_releases_values(row, released)
    assert list(compare_runs([run, Path("whole/dsrl")])["arms"]) == ["all"]
