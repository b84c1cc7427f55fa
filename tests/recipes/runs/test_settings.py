"""A flag changes one setting, and a run keeps the settings that it began with."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from llmv_recipes.dsrl.settings import Settings as DsrlSettings
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs import settings
from llmv_recipes.runs.settings import PRESETS, RecipeSettings, open_run, parse_settings, read_flags
from llmv_rl.flags import flag, option, to_options


@dataclass(frozen=True)
class Toy(RecipeSettings):
    RECIPE = "toy"
    MAY_CHANGE = ("steps",)

    rate: float = option(1.0, "")
    weight: float = option(1.0, "")
    steps: int = option(1, "")
    data: str = option("", "")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "CONFIGS", tmp_path)
    monkeypatch.setattr("llmv_recipes.runs.folder.LIBRARIES", ())
    Path("toy").mkdir()

    def run(preset, *flags):
        Path("toy/cpu.yaml").write_text(preset)
        chosen, folder = open_run(Toy, read_flags(Toy, ["--preset=cpu", *flags]))
        with folder:
            folder.start()
        return chosen, folder.path

    return run


@pytest.mark.parametrize("flags", [[], ["--weight=0"], ["--output-dir=mine"]])
def test_the_same_command_resumes_through_two_changes_of_its_preset(start, flags, capsys):
    first = start("rate: 0.1\nsteps: 5", *flags)
    assert start("rate: 0.2\nsteps: 9", *flags) == start("weight: 7", *flags) == first
    assert (first[0].rate, first[0].steps) == (0.1, 5)
    assert "keeps the settings that it began with: --rate 0.1" in capsys.readouterr().out


def test_other_flags_or_another_seed_start_a_new_run_under_todays_preset(start):
    _, old = start("rate: 0.1")
    for given in ("--weight=0", "--seed=1", "--output-dir=new", "--rate=0.2"):
        chosen, folder = start("rate: 0.2", given)
        assert chosen.rate == 0.2 and folder != old
    assert start("rate: 0.3", "--steps=7") == (Toy(rate=0.1, steps=7), old)


def test_a_run_is_found_by_its_settings_and_not_by_its_name(start):
    _, first = start("rate: 0.1", "--weight=0")
    moved = shutil.move(first, first.with_name("toy-cpu-seed0-00000000"))
    assert start("rate: 0.1", "--weight=0")[1] == moved
    assert start("rate: 0.1")[1] != moved


def test_an_edited_input_file_starts_a_new_run_and_is_refused_in_a_named_folder(start, capsys):
    Path("data.txt").write_text("one")
    _, first = start("{}", "--data=data.txt")
    Path("data.txt").write_text("two")
    assert start("{}", "--data=data.txt")[1] != first
    with pytest.raises(SystemExit):
        start("{}", f"--output-dir={first}")
    assert "the file of --data has changed" in capsys.readouterr().err


def test_a_named_folder_resumes_with_its_own_settings_and_refuses_other_flags(start, capsys):
    first = start("rate: 0.1", "--output-dir=mine", "--weight=3", "--steps=4")
    assert start("rate: 0.2", "--output-dir=mine") == first
    assert start("rate: 0.2", "--output-dir=mine", "--weight=3")[0].steps == 1  # The same command, less its limit.
    with pytest.raises(SystemExit):
        start("rate: 0.2", "--output-dir=mine", "--weight=0")
    assert "holds a run with --weight 3.0;" in capsys.readouterr().err


GRPO_FLAGS = [
    *[("beta", 0.1), ("beta", 0.05), ("beta", 0), ("format_weight", 0), ("standardize", False), ("correct_weight", 0)],
    *[("mode", "outcome"), ("mode", "tournament"), ("pivots", 3), ("aggregation", "wins"), ("guard", False)],
    *[("style", "paper"), ("style", "plain"), ("criteria", "code"), ("verifier", "other"), ("use_reference", False)],
]
DSRL_FLAGS = [("successful_only", False), ("style", "paper"), ("weight", 0), ("shaping", "potential")]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("kind", "flags"), [(GrpoSettings, GRPO_FLAGS), (DsrlSettings, DSRL_FLAGS)])
def test_a_flag_changes_exactly_one_setting(kind, flags, preset):
    plain = to_options(parse_settings(kind, [f"--preset={preset}"]))
    for name, value in flags:
        changed = parse_settings(kind, [f"--preset={preset}", flag(name), str(value)])
        assert to_options(changed) == plain | {name: value}


@pytest.mark.parametrize("given", ["", "--beta=0.1", "--verifier-weight=0.05", "--format-weight=0"])
def test_the_gpu_preset_stays_guarded_in_the_outcome_mode(given):
    chosen = parse_settings(GrpoSettings, ["--preset=gpu", *given.split()])
    assert chosen.is_guarded and (chosen.mode, chosen.verifier.style) == ("outcome", "plain")


@pytest.mark.parametrize("preset", PRESETS)
def test_no_presets_way_with_maths_reaches_another_task(preset):
    chosen = parse_settings(GrpoSettings, [f"--preset={preset}", "--reward=mine:check"])
    assert (chosen.instruction, chosen.format_weight, chosen.use_reference) == ("", 0, False)
    assert (chosen.verifier.criteria, chosen.verifier.view) == (None, None)


@pytest.mark.parametrize(
    ("given", "idle"),
    [("", 0), ("--pivots=3", 1), ("--pivots=3 --mode=tournament", 0), ("--standardize=no", 1), ("--preset=paper", 0)],
)
def test_a_flag_that_has_no_effect_is_named(given, idle):
    assert len(parse_settings(GrpoSettings, ["--preset=gpu", *given.split()]).idle_settings()) == idle


def test_help_shows_the_common_flags_first_with_the_presets_values(capsys):
    with pytest.raises(SystemExit) as ended:
        read_flags(GrpoSettings, ["--preset=cpu", "--help"])
    common = " ".join(capsys.readouterr().out.partition("the task:")[0].split())
    assert ended.value.code == 0 and "--learning-rate X constant over the run (default: 0.0003)" in common
    assert "--group-size" in common and "--lora-rank" in common and "--style" not in common
