"""The shipped sweep files, and `llmv sweep` on a small program that keeps a run folder as the recipes do."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from llmv_recipes.dsrl.settings import Settings
from llmv_recipes.grpo import settings as grpo_settings
from llmv_recipes.runs.settings import parse_settings
from llmv_recipes.runs.sweep_file import read_grid
from llmv_rl.cli import main
from llmv_rl.flags import default_options

ROOT = Path(__file__).parents[3]
SHIPPED = sorted((ROOT / "wandb_configs").glob("*.yaml"))
PROGRAM = """
import os, signal, sys, time
from pathlib import Path

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
folder = Path(flags["output_dir"])
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), (folder / "checkpoint").touch(), sys.exit(130)))
with open("started", "a") as started:
    print(folder.name, file=started)
if Path(f"fail {folder.name}").exists():
    sys.exit("error: no luck\\nTraceback of a launcher")
if flags.get("token_budget"):
    sys.exit(print("The budget is spent."))
while Path(f"hold {folder.name}").exists():
    time.sleep(0.01)
(folder / "summary.json").write_text(repr(flags))
"""
SWEEP = """
program: program.py
method: grid
parameters:
  beta: {values: [0, 0.1]}
  seed: {values: [0, 1]}
  thinking: {value: false}
  wandb: {value: true}
"""
NAMES = ["beta=0,seed=0", "beta=0.1,seed=0", "beta=0,seed=1", "beta=0.1,seed=1"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)
    Path("grid.yaml").write_text(SWEEP)
    Path("started").touch()


def started():
    return Path("started").read_text().split()


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_every_run_of_a_shipped_sweep_is_valid_for_its_recipe(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    sweep = yaml.safe_load(file.read_text())
    recipe = Path(sweep["program"]).stem
    kind = {"grpo_math": grpo_settings.GrpoSettings, "dsrl_libero": Settings}[recipe]
    assert sweep["parameters"].keys() <= default_options(kind).keys()
    assert sweep["metric"]["name"] == {"grpo_math": "eval/accuracy", "dsrl_libero": "eval/success"}[recipe]
    runs = read_grid(file, [f"wandb={sweep['parameters']['wandb']['value']}"], Path("runs"))
    parsed = [parse_settings(kind, run.flags) for run in runs]
    assert len(set(map(repr, parsed))) == len({run.folder for run in runs}) == len(runs)
    assert all(settings.wandb for settings in parsed)
    assert all(each.verifier.repeats <= 2 or each.verifier.reasoning_tokens for each in parsed)  # Or all are alike.
    assert len({settings.seed for settings in parsed}) == {"grpo_math": 3, "dsrl_libero": 5}[recipe]


def test_the_shipped_sweeps_cover_the_papers_settings():
    sweeps = [yaml.safe_load(file.read_text())["parameters"] for file in SHIPPED]
    swept = {name for parameters in sweeps for name, given in parameters.items() if "values" in given}
    assert swept == {"seed", "beta", "weight", "scale", "repeats", "criteria", "pivots"}


@pytest.mark.slow
def test_flags_are_spelt_as_wandbs_agent_spells_them():
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    values = dict(beta=0.1, seed=0, thinking=False)
    theirs = create_sweep_command_args({"args": {name: {"value": value} for name, value in values.items()}})["args"]
    assert read_grid(Path("grid.yaml"), [], Path("runs"))[1].flags == theirs


def test_a_failed_run_is_passed_over_and_only_it_is_tried_again(capsys):
    Path(f"fail {NAMES[1]}").touch()
    assert main(["sweep", "grid.yaml"]) == 1
    assert started() == NAMES and f"{NAMES[1]}: failed, exit status 1: error: no luck\n" in capsys.readouterr().out
    Path(f"fail {NAMES[1]}").unlink()
    assert main(["sweep", "grid.yaml"]) == main(["sweep", "grid.yaml"]) == 0
    assert started() == [*NAMES, NAMES[1]]


def test_a_run_that_stops_cleanly_before_its_end_is_not_finished(capsys):
    assert main(["sweep", "grid.yaml", "--set=token_budget=1", "--set=seed=0", "--set=beta=0"]) == 1
    assert "failed, no summary.json: The budget is spent." in capsys.readouterr().out


def test_a_narrowed_grid_counts_towards_the_whole_and_other_flags_go_to_the_recipe_again(capsys):
    assert main(["sweep", "grid.yaml", "--set", "seed=1"]) == main(["sweep", "grid.yaml"]) == 0
    assert started() == NAMES[2:] + NAMES[:2]
    capsys.readouterr()
    assert main(["sweep", "grid.yaml", "--set", "max-steps=9", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("--max_steps=9") == 4 and len(started()) == 4


def test_values_stay_text_and_folders_stay_inside():
    odd = ["../../up", "$(touch x); `y`", "a" * 300, "a" * 301]
    assert main(["sweep", "grid.yaml", "--set=seed=0", "--set=beta=0", f"--set=note={odd!r}", "--output-dir=out"]) == 0
    summaries = "".join(file.read_text() for file in Path("out").glob("*/summary.json"))
    assert all(repr(value) in summaries for value in odd) and not Path("x").exists()


@pytest.mark.parametrize("how", ["all killed", "only the sweep killed", "asked to stop"])
@pytest.mark.slow
def test_a_sweep_killed_midway_finishes_without_redoing_finished_runs(how, monkeypatch):
    hold = Path(f"hold {NAMES[1]}")
    hold.touch()
    command = [sys.executable, "-c", "import sys, llmv_rl.cli; sys.exit(llmv_rl.cli.main())", "sweep", "grid.yaml"]
    process = subprocess.Popen(command, start_new_session=True)
    while process.poll() is None and len(started()) < 2:
        time.sleep(0.01)
    kill = os.killpg if how == "all killed" else os.kill
    kill(process.pid, signal.SIGTERM if how == "asked to stop" else signal.SIGKILL)
    status = process.wait(60)
    if how == "asked to stop":
        assert status == 130 and Path("runs/grid", NAMES[1], "checkpoint").exists()
    survives = how == "only the sweep killed"
    if survives:  # The orphan goes on until the next sweep has come upon it.
        monkeypatch.setattr("llmv_recipes.runs.sweep._say", lambda text: "another process" in text and hold.unlink())
    else:
        hold.unlink()
    assert main(["sweep", "grid.yaml"]) == 0
    assert sorted(started()) == sorted(NAMES + ([] if survives else [NAMES[1]]))
    assert len(list(Path("runs/grid").glob("*/summary.json"))) == 4


@pytest.mark.parametrize(
    "old, new, message",
    [
        (SWEEP, "", "no sweep file"),
        ("{value: false}", "{value: false", "not valid YAML"),
        ("method: grid", "method: bayes", "only 'grid'"),
        ("program.py", "gone.py", "is no file"),
        ("thinking:", "beta:", "'beta' is given twice"),
        ("thinking:", "output_dir:", "its own output_dir"),
        ("thinking:", "a b:", "cannot be a flag"),
        ("{value: false}", "false", "needs either"),
        ("{value: false}", "{min: 0, max: 1}", "needs either"),
        ("{value: false}", "{values: []}", "needs either"),
        ("{value: false}", "{values: abc}", "needs either"),
        ("{value: false}", "{value: [1]}", "numbers, booleans, text or null"),
        ("{value: false}", "{value: false, probabilities: [1]}", "'probabilities', which llmv sweep would ignore"),
        ("{value: false}", "[" * 600, "nested too deeply"),
        ("method:", "run_cap: 2\nmethod:", "'run_cap', which llmv sweep would ignore"),
        ("method:", "arms: {sparse: {beta: 0}}\nmethod:", "benchmarks/study.py"),
        ("{value: false}", f"{{values: {list(range(2501))}}}", "over the limit"),
        ("method:", "command: python program.py\nmethod:", "must be a list"),
        ("method:", "command: [python, '${args}', '${args_json}']\nmethod:", "has ${args_json}"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_sweep_file_gets_one_line_and_starts_nothing(old, new, message, capsys):
    Path("grid.yaml").write_text(SWEEP.replace(old, new))
    assert main(["sweep", "grid.yaml"]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error and not Path("runs").exists()


def test_null_leaves_the_flag_out():
    Path("grid.yaml").write_text(SWEEP.replace("[0, 0.1]", "[null, 0.1]"))
    first, second = read_grid(Path("grid.yaml"), ["seed=0", "thinking=null"], Path("runs"))
    assert (first.folder.name, first.flags, second.flags) == (
        "beta=null,seed=0",
        ["--seed=0"],
        ["--beta=0.1", "--seed=0"],
    )
