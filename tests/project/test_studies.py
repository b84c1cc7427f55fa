"""The studies' files, their runner, and the archived runs that the docs' tables come from."""

import json
import runpy
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import psutil
import pytest
import yaml

from llmv_recipes.common.settings import parse_settings
from llmv_recipes.dsrl.settings import Settings
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs.comparison import compare_runs
from llmv_recipes.runs.sweep_grid import read_grid

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
RECIPES = {"dsrl": (Settings, "dsrl_libero"), "grpo": (GrpoSettings, "grpo_math")}
PROGRAM = """
import json, sys, time
from pathlib import Path

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
folder, weight = Path(flags["output_dir"]), float(flags["weight"])
if weight < 0:
    sys.exit("error: no luck")
with open("started", "a") as started:
    print(weight, flags["seed"], file=started)
if weight > 1:
    time.sleep(60)
settings = {"weight": weight, "output_dir": str(folder)}
(folder / "config.json").write_text(json.dumps({"format_version": 1, "seed": int(flags["seed"]), "settings": settings}))
rows = [{"step": step, "eval/success": step * (1 + weight) / 20, "unused": 1} for step in (0, 10)]
(folder / "metrics.jsonl").write_text("\\n".join(map(json.dumps, rows)))
(folder / "summary.json").write_text("{}")
"""


@pytest.mark.parametrize("name", RECIPES)
def test_the_archive_has_every_run_of_the_study_with_the_settings_that_its_file_gives(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    file, results = Path("benchmarks/studies") / f"{name}.yaml", Path("benchmarks/results") / name
    study = yaml.safe_load(file.read_text())
    seeds = study["parameters"]["seed"]["values"]
    for arm, changes in study["arms"].items():
        runs = read_grid(file, [f"{key}={value}" for key, value in changes.items()], Path("runs"))
        for seed, run in zip(seeds, runs, strict=True):
            stored = json.loads((results / f"{arm}-seed{seed}" / "config.json").read_text())["settings"]
            wanted = vars(parse_settings(*RECIPES[name], run.flags))
            assert stored == {key: wanted[key] for key in stored}
    report = compare_runs(results.iterdir(), study["targets"])
    assert [arm["seeds"] for arm in report["arms"].values()] == [len(seeds)] * len(study["arms"])
    assert report["notes"] == []


def test_the_fetch_archive_has_twenty_seeds_of_every_arm_with_the_benchmarks_settings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for study, arms in runpy.run_path(str(ROOT / "benchmarks" / "fetch.py"))["STUDIES"].items():
        for (arm, settings), seed in product(arms.items(), range(20)):
            config = ROOT / "benchmarks" / "results" / study / f"{arm}-seed{seed}" / "config.json"
            assert json.loads(config.read_text())["settings"] == vars(settings) | {"seed": seed}


def test_the_fetch_archive_gives_the_verdict_that_the_docs_state():
    report = compare_runs((ROOT / "benchmarks" / "results" / "fetch").iterdir(), [0.8])
    assert report["verdict"] == "absorbing, the best of 3 arms, learns faster than sparse and than every placebo."
    assert report["notes"] == []


def test_the_review_archives_have_every_seed_with_the_benchmarks_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    reviews = import_module("reviews")
    monkeypatch.setattr(reviews, "recipe_flags", partial(reviews.recipe_flags, root=tmp_path))
    monkeypatch.setattr("llmv_envs.reviews.flags.write_policy", lambda *_: None)
    for study, arms in reviews.STUDIES.items():
        for name, arm in arms.items():
            for seed in range(reviews.FIRST_SEED, reviews.FIRST_SEED + arm.seeds):
                stored = json.loads((RESULTS / study / f"{name}-seed{seed}" / "config.json").read_text())["settings"]
                wanted = vars(parse_settings(*RECIPES["grpo"], arm.command(seed, Path("run"))))
                for key in stored.keys() - {"output_dir"}:  # A file is known by its last two names.
                    assert Path(str(stored[key])).parts[-2:] == Path(str(wanted[key])).parts[-2:]


def test_a_stored_seed_of_the_control_runs_again(monkeypatch, tmp_path):
    """Another kind of CPU rounds differently, and so samples differently. Only the cost is held to the archive."""
    monkeypatch.chdir(tmp_path)
    name = "grpo_control/6-lines/guarded-seed20"
    flags = ["--studies=grpo_control/6-lines", "--arms=guarded", "--seeds=20", "--jobs=1"]
    subprocess.run([sys.executable, ROOT / "benchmarks" / "reviews.py", *flags], check=True)
    again, stored = (
        next(iter(compare_runs([each / name], [0.5])["arms"].values())) for each in (Path("runs"), RESULTS)
    )
    assert again["targets"][0]["reached"] == 1
    assert again["targets"][0]["samples"]["value"] == pytest.approx(stored["targets"][0]["samples"]["value"], rel=0.5)


def toy_study(folder, **arms):
    (folder / "program.py").write_text(PROGRAM)
    study = {"program": "program.py", "method": "grid", "parameters": {"seed": {"values": [7]}}, "targets": [0.4]}
    study["arms"] = {name: {"weight": weight} for name, weight in arms.items()} or None
    (folder / "toy.yaml").write_text(yaml.safe_dump(study))
    return [sys.executable, ROOT / "benchmarks" / "study.py", "toy.yaml"]


@pytest.mark.parametrize(("arms", "message"), [({}, "needs 'arms'"), ({"a": 0, "b": [0, 1]}, "b has 2 runs a seed")])
def test_a_faulty_study_is_refused_before_any_training(tmp_path, arms, message):
    assert message in subprocess.run(toy_study(tmp_path, **arms), cwd=tmp_path, capture_output=True, text=True).stderr
    assert not (tmp_path / "started").exists()


def test_a_terminated_runner_stops_its_run_and_starts_no_other(tmp_path):
    with psutil.Popen([*toy_study(tmp_path, a=2, b=3), "--jobs=1"], cwd=tmp_path) as runner:
        while runner.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        family = runner.children(recursive=True)
        runner.terminate()
        assert runner.wait(30) == 130
    assert len(family) == 2 and not any(member.is_running() for member in family)
    assert "3.0" not in (tmp_path / "started").read_text()


def test_the_runner_archives_and_reports_goes_past_a_failure_and_repeats_nothing(tmp_path):
    command = toy_study(tmp_path, sparse=0, broken=-1, dense=1)
    first = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert first.returncode == 1 and "error: no luck" in first.stdout and "2.00" in first.stdout
    assert subprocess.run([*command, "--arms", "dense"], cwd=tmp_path).returncode == 0
    assert sorted((tmp_path / "started").read_text().splitlines()) == ["0.0 7", "1.0 7"]
    archived = tmp_path / "runs" / "study-toy" / "results" / "dense-seed7"
    assert (archived / "metrics.jsonl").read_text().splitlines()[-1] == '{"step":10,"eval/success":1.0}'
    assert "study-toy" not in (archived / "config.json").read_text()
