"""Both real recipes, from a sweep file's flags to W&B's offline log and `llmv report`."""

import json
from pathlib import Path

import pytest

from llmv_recipes import dsrl_libero, grpo_math
from llmv_recipes.runs.sweep_file import read_grid
from llmv_rl.cli import main
from support.launch import metrics
from support.tiny_models import saved, tiny_text_model
from support.wandb_log import axis_of, history

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

ROOT = Path(__file__).parents[3]


@pytest.fixture
def run_from(tmp_path, monkeypatch):
    """Runs a shipped sweep's first seed with the verifier, in this process, and gives its folder."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(recipe, file, *overrides):
        overrides = ["preset=smoke", "wandb=true", "seed=0", *overrides]
        *_, last = read_grid(ROOT / "wandb_configs" / file, overrides, tmp_path)
        recipe.main([*last.flags, last.command[-1]])
        return last.folder

    return run


def check_log_and_report(folder, capsys, scored_at, unit, end):
    logged = history(folder)
    assert logged == metrics(folder)
    assert [row["step"] for row in logged if "verifier/mean" in row] == scored_at
    assert all(row["verifier/prompt_tokens"] > 0 for row in logged if "verifier/mean" in row)
    assert axis_of(folder, "verifier/mean") == "step"

    capsys.readouterr()
    assert main(["report", str(folder), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    [arm] = report["arms"].values()
    assert (report["unit"], report["notes"], arm["curves"]["samples"][-1]["at"]) == (unit, [], end)
    assert 0 < arm["verifier_time_share"] < 1


def test_grpo_logs_the_verifier_by_optimiser_step(run_from, tmp_path, capsys):
    model = saved(tmp_path / "tiny", *tiny_text_model("qwen3"))
    folder = run_from(grpo_math, "grpo_paper.yaml", f"model={model}", "min_mass=0", "threads=1")
    check_log_and_report(folder, capsys, scored_at=[1, 2], unit="completions", end=8)


def test_dsrl_logs_the_verifier_by_simulator_step(run_from, tiny_verifier, meshes, capsys):
    folder = run_from(dsrl_libero, "dsrl_paper.yaml", f"verifier={tiny_verifier}", f"assets={meshes}")
    check_log_and_report(folder, capsys, scored_at=[20, 40], unit="steps", end=40)
