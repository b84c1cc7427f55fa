"""Run folders that the two earlier releases wrote. support/stored_runs.py made the archives."""

import json
import zipfile
from pathlib import Path

import pytest

from llmv_recipes.dsrl.settings import Settings as DsrlSettings
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs.comparison import compare_runs
from llmv_recipes.runs.folder import read_config
from llmv_recipes.runs.settings import open_run, parse_settings, read_flags
from llmv_rl.completions.combine import GuardedCombiner
from llmv_rl.flags import default_options, to_options
from llmv_rl.rewards.guard import Guard
from support.stored_runs import TRAINED, paid

KINDS = {"grpo_math": GrpoSettings, "dsrl_libero": DsrlSettings}
ARCHIVES = {commit: Path(__file__).with_name("stored") / f"{commit}.zip" for commit in ("49526e0", "3c97f8e")}
COMMANDS = [
    pytest.param(release, command, id=f"{release} {command['recipe']} {command['flags']}")
    for release, archive in ARCHIVES.items()
    for command in json.loads(zipfile.Path(archive, "commands.json").read_text())
]


@pytest.fixture
def unpacked(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("llmv_recipes.runs.folder.LIBRARIES", ())
    with zipfile.ZipFile(ARCHIVES[release]) as archive:
        archive.extractall()
    return json.loads(Path("commands.json").read_text())


def without_the_guards_corrections(monkeypatch):
    """Unseen thinking no longer counts as length, nor a blank as evidence. A judge of the answer alone meets both."""
    monkeypatch.setattr(GuardedCombiner, "_length", lambda _, sample: float(sample.length))
    monkeypatch.setattr(Guard, "learn", lambda guard, groups: guard.normalizer.update(groups))


def opened(recipe, flags):
    return open_run(KINDS[recipe], read_flags(KINDS[recipe], flags.split()))


@pytest.mark.parametrize(("release", "command"), COMMANDS)
def test_the_same_command_finds_an_old_run_which_keeps_its_settings_and_its_reward(unpacked, command, monkeypatch):
    if command["flags"] == "--preset cpu":
        without_the_guards_corrections(monkeypatch)
    recipe, folder = command["recipe"], Path(command["folder"])
    stored = json.loads((folder / "config.json").read_text())["settings"]
    # Or the missing setting would take today's default.
    assert read_config(folder)["settings"].keys() >= default_options(KINDS[recipe]).keys()
    for _ in ("as it was stored", "once it has been resumed"):
        settings, run = opened(recipe, command["flags"])
        assert run.path == folder
        # The run was cut short by --max-steps, and the other two now spell out what None meant.
        kept = {name: value for name, value in stored.items() if name not in ("max_steps", "view", "criteria_column")}
        assert {name: to_options(settings)[name] for name in kept} == kept
        with run:
            run.start()
    by_its_folder, _ = opened(recipe, f"--output-dir {folder}")
    assert to_options(by_its_folder) == to_options(settings) | {"output_dir": str(folder)}
    if command["rewards"]:
        assert paid(settings) == pytest.approx(command["rewards"], abs=1e-9)


@pytest.mark.parametrize("release", ARCHIVES)
def test_the_paper_preset_pays_what_it_did(unpacked):
    [command] = (each for each in unpacked if (each["recipe"], each["flags"]) == ("grpo_math", "--preset paper"))
    assert paid(parse_settings(GrpoSettings, ["--preset=paper"])) == pytest.approx(command["rewards"], abs=1e-9)


@pytest.mark.parametrize("release", ARCHIVES)
@pytest.mark.parametrize("recipe", KINDS)
def test_an_old_run_is_reported_and_is_one_arm_with_a_resumed_seed_of_it(unpacked, recipe):
    _, run = opened(recipe, TRAINED[recipe])
    other = Path("other")
    other.mkdir()
    for file in run.path.glob("*.json*"):
        (other / file.name).write_text(file.read_text().replace(f'"seed": {run.settings["seed"]}', '"seed": 9'))
    with run:
        run.start(step=1000)
    [arm] = compare_runs([run.path, other])["arms"].values()
    assert arm["seeds"] == 2


@pytest.mark.parametrize("release", ["3c97f8e"])
def test_a_run_of_a_later_format_is_refused(unpacked, capsys):
    config = Path(unpacked[0]["folder"], "config.json")
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(SystemExit):
        opened("grpo_math", f"--output-dir {config.parent}")
    assert "written by a newer llmv-rl" in capsys.readouterr().err
