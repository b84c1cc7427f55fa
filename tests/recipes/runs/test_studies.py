"""The studies' files, their runner, and the archived runs that the docs' tables come from."""

import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import yaml

from llmv_recipes.runs.comparison import compare_runs
from llmv_recipes.runs.curves import read_runs

ROOT = Path(__file__).parents[3]
RESULTS = ROOT / "benchmarks" / "results"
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


@pytest.mark.parametrize(
    ("archive", "target", "arm", "seeds", "speed_up"),
    [
        ("grpo_real_judge", 0.5, "real-judge", 8, [25.3, 14.5, 38.9]),
        ("grpo_control_4_lines", 0.5, "guarded", 20, [1.88, 1.40, 2.47]),
        ("grpo", 0.3, "verifier", 3, [1.28, 0.05, 10.67]),
        ("dsrl", 0.6, "absorbing", 12, [1.49, 0.95, 2.32]),
    ],
)
def test_an_archive_gives_the_figure_on_the_evidence_page(archive, target, arm, seeds, speed_up):
    report = compare_runs([RESULTS / f"{archive}.zip"], [target])
    [figures] = [each for each in report["arms"].values() if each["label"] == arm]
    ratio = figures["targets"][0]["samples_ratio"]
    assert [ratio["value"], ratio["low"], ratio["high"]] == pytest.approx(speed_up, abs=0.05)
    assert (figures["seeds"], report["notes"]) == (seeds, [])


@pytest.mark.slow
def test_a_stored_seed_of_the_control_runs_again(monkeypatch, tmp_path):
    """Another kind of CPU rounds differently, and so samples differently. Only the cost is held to the archive."""
    import reviews

    monkeypatch.chdir(tmp_path)
    study = "grpo_control_6_lines"
    monkeypatch.setattr("gc.freeze", lambda: None)
    reviews.train(reviews.STUDIES[study]["guarded"], 20, Path("again"))
    [again] = read_runs([Path("again")], None, [])
    [stored] = [run for run in read_runs([RESULTS / f"{study}.zip"], None, []) if run.folder.name == "guarded-seed20"]
    assert again.values[-1] >= 0.5 and again.samples[-1] == pytest.approx(stored.samples[-1], rel=0.5)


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


@pytest.mark.slow
def test_a_terminated_runner_stops_its_run_and_starts_no_other(tmp_path):
    with psutil.Popen([*toy_study(tmp_path, a=2, b=3), "--jobs=1"], cwd=tmp_path) as runner:
        while runner.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        family = runner.children(recursive=True)
        runner.terminate()
        assert runner.wait(30) == 130
    assert len(family) == 2 and not any(member.is_running() for member in family)
    assert "3.0" not in (tmp_path / "started").read_text()


@pytest.mark.slow
def test_the_runner_archives_and_reports_goes_past_a_failure_and_repeats_nothing(tmp_path):
    command = toy_study(tmp_path, sparse=0, broken=-1, dense=1)
    first = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert first.returncode == 1 and "error: no luck" in first.stdout and "2.00" in first.stdout
    assert subprocess.run([*command, "--arms", "dense"], cwd=tmp_path).returncode == 0
    assert sorted((tmp_path / "started").read_text().splitlines()) == ["0.0 7", "1.0 7"]
    archived = zipfile.Path(tmp_path / "runs" / "study-toy" / "results.zip", "dense-seed7/")
    assert (archived / "metrics.jsonl").read_text().splitlines()[-1] == '{"step":10,"eval/success":1.0}'
    assert "study-toy" not in (archived / "config.json").read_text()
