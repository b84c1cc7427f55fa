"""Sweeps and reports that the releases wrote. Each zip has a sweep of grid.yaml and its report."""

import json
import shutil
from pathlib import Path

import pytest

from llmv_rl.cli import main

STORED = Path(__file__).with_name("stored") / "sweeps"


def cut_to(stored, new):
    """Today's JSON, without the keys that were added later. A rate's interval has since been cut off at 0 and 1."""
    if isinstance(stored, dict):
        if {"low", "high", "seeds"} <= stored.keys():
            stored |= {"low": max(stored["low"], 0), "high": min(stored["high"], 1)}
        return {key: cut_to(stored[key], new[key]) for key in stored}
    if isinstance(stored, list):
        return [cut_to(*pair) for pair in zip(stored, new, strict=True)]
    return pytest.approx(new) if isinstance(new, float) else new


@pytest.mark.parametrize("release", ["49526e0", "3c97f8e"])
def test_its_sweep_counts_as_finished_and_its_report_comes_out_again(release, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    shutil.unpack_archive(f"{release}.zip")

    assert main(["sweep", "grid.yaml", f"--output-dir={release}", "--set=seed=[0, 1, 2]", "--dry-run"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert len(commands) == 2 and all("--seed=2" in command for command in commands)

    assert main(["report", *map(str, sorted(Path(release).iterdir())), "--json", "--targets", "0.3"]) == 0
    stored = json.loads(Path(f"{release}.json").read_text())
    assert cut_to(stored, json.loads(capsys.readouterr().out)) == stored
