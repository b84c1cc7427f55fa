import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file, save_to_zip_file

from llmv_envs.libero import LiberoEnv, simulated_verifier, stand_in
from llmv_recipes import dsrl_libero
from llmv_recipes.dsrl.evaluation import Evaluator
from llmv_recipes.dsrl.settings import Settings
from llmv_recipes.runs.comparison import compare_runs
from llmv_recipes.runs.settings import PRESETS, parse_settings
from llmv_rl import VerifierError
from llmv_rl.analysis import read_tasks
from llmv_rl.backends.local.backend import TransformersBackend
from support.tiny_models import saved, tiny_text_model

pytestmark = pytest.mark.slow

RECIPE = Path(__file__).parents[2] / "recipes" / "dsrl_libero.py"


@pytest.fixture(scope="module")
def flags(tiny_verifier, meshes, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield [
            *("--preset", "smoke", "--seed", "3", "--max-steps", "60"),
            f"--verifier={tiny_verifier}",
            f"--assets={meshes}",
            "--video-stride=0",
            "--min-mass=0",  # Random weights put little of their probability on the scale.
        ]


@pytest.fixture(scope="module")
def simulator(meshes):
    with contextlib.closing(LiberoEnv(assets=meshes, max_steps=20)) as libero:
        yield libero


@pytest.fixture(scope="module")
def train(flags, simulator):
    """Runs the recipe in this process, on one simulator, since each takes seconds to build."""

    def run(folder, *more):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dsrl_libero, "build_task", lambda settings: simulator)
            patch.setattr(simulator, "close", lambda: None)
            return dsrl_libero.main([*flags, f"--output-dir={folder}", *more])

    return run


@pytest.fixture(scope="module")
def whole_run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert train(folder, "--video-stride", "10") == 0
    return folder


def metrics(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if "time" not in key and "second" not in key} for row in rows]


def checkpoint(folder):
    [path] = folder.glob("checkpoint-*")
    return path


def bonuses(folder):
    buffer = load_from_pkl(checkpoint(folder) / "buffer.pkl")
    return (buffer.rewards - buffer.env_rewards)[: buffer.size(), 0]


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    weights = [load_from_zip_file(checkpoint(each) / "agent.zip")[1]["policy"] for each in (folder, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def on_read(monkeypatch, number, act):
    """Calls `act` before the verifier's `number`-th read. The first is the check before training."""
    read, calls = TransformersBackend.read, []

    def watched(self, prompts, scale):
        calls.append(1)
        if len(calls) == number:
            act()
        return read(self, prompts, scale)

    monkeypatch.setattr(TransformersBackend, "read", watched)


def break_down():
    raise VerifierError("the scorer is down")


def test_a_run_evaluates_the_base_policy_first_and_shapes_only_the_buffer(whole_run):
    rows = metrics(whole_run)
    assert "eval/base_success" in rows[0]
    assert [row["step"] for row in rows if "eval/success" in row] == [0, 40, 60]
    episodes = [row for row in rows if "episode" in row]
    assert [(row["step"], row["train/return"]) for row in episodes] == [(20, -2), (40, -2), (60, -2)]
    assert all(row["train/critic_loss"] > 0 for row in episodes)
    assert bonuses(whole_run).all() and all(row["verifier/trust"] == 1 for row in episodes)
    np.testing.assert_allclose(
        bonuses(whole_run).reshape(3, 2).mean(1), [row["verifier/mean"] for row in episodes], atol=1e-6
    )
    summary = json.loads((whole_run / "summary.json").read_text())
    assert (summary["policy"], summary["steps"], summary["scored_episodes"]) == ("stand-in", 60, 3)


def test_each_evaluation_has_a_video_with_the_reward_beside_it(whole_run):
    videos = whole_run / "videos"
    assert {path.stem for path in videos.iterdir()} == {"base", "step-0", "step-40", "step-60"}
    frames = np.array(imageio.mimread(videos / "step-60.mp4"), int)
    assert frames.shape == (2, 320, 640, 3)
    plot = frames[0, :, 320:]
    assert (plot[..., 2] - plot[..., 0] > 60).sum() > 50  # the curve is the only blue in it


def test_a_killed_run_resumes_to_the_same_metrics_and_weights(flags, train, whole_run, tmp_path):
    command = [sys.executable, RECIPE, *flags, f"--output-dir={tmp_path}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.glob("checkpoint-*")):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "summary.json").exists()
    assert train(tmp_path) == 0
    assert_same_run(tmp_path, whole_run)


def test_ctrl_c_saves_and_the_run_resumes(train, whole_run, tmp_path, monkeypatch):
    on_read(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGINT))
    assert train(tmp_path, "--save-every", "1000") == 130
    assert checkpoint(tmp_path).name == "checkpoint-40"
    assert train(tmp_path) == 0
    assert_same_run(tmp_path, whole_run)


@pytest.mark.parametrize("max_pending", ["0", "2"])
def test_a_failed_scoring_stops_with_a_checkpoint_and_is_retried(train, tmp_path, monkeypatch, capsys, max_pending):
    on_read(monkeypatch, 2, break_down)
    with pytest.raises(SystemExit):
        train(tmp_path, "--max-pending", max_pending, "--save-every", "1000")
    assert "scoring failed: the scorer is down" in capsys.readouterr().err.splitlines()[-1]
    assert not bonuses(tmp_path).any()
    assert train(tmp_path) == 0
    assert bonuses(tmp_path)[:2].all()


def test_a_skipped_episode_is_counted(train, tmp_path, monkeypatch):
    on_read(monkeypatch, 2, break_down)
    assert train(tmp_path, "--on-error", "skip", "--max-steps", "40") == 0
    assert (bonuses(tmp_path) > 0).tolist() == [False, False, True, True]
    assert json.loads((tmp_path / "summary.json").read_text())["skipped_episodes"] == 1


def test_the_sparse_baseline_loads_no_verifier_and_logs_to_wandb(train, whole_run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert train(tmp_path, "--weight", "0", "--verifier", "absent", "--max-steps", "20", "--wandb") == 0
    assert metrics(tmp_path)[0] == metrics(whole_run)[0]
    assert metrics(tmp_path)[1]["train/critic_loss"] != metrics(whole_run)[1]["train/critic_loss"]
    assert "verifier/" not in (tmp_path / "metrics.jsonl").read_text()
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/critic_loss" in record.read_bytes()


def test_the_placebo_pays_elapsed_time_and_the_simulated_verifier_draws_nothing(
    train, simulator, tmp_path, draws, monkeypatch
):
    served = "--verifier-url=http://127.0.0.1:9/v1", "--reasoning-tokens=8", "--repeats=3"  # as in the paper preset
    assert train(tmp_path / "time", *served, "--verifier=elapsed-time", "--simulated-noise=0", "--weight=2") == 0
    np.testing.assert_allclose(bonuses(tmp_path / "time"), [1, 2] * 3)
    draws.clear()
    monkeypatch.setattr(
        simulated_verifier, "remaining_path", lambda seen, _: 4 if seen is simulator.episode.first else 3
    )
    assert train(tmp_path / "true", "--verifier=simulated", "--simulated-noise=0", "--observe=objects") == 0
    np.testing.assert_allclose(bonuses(tmp_path / "true"), [0.25] * 6)
    assert draws == []


def test_the_stand_ins_faults_reach_its_script_and_its_cache(train, tmp_path, monkeypatch):
    faults, script = [], stand_in.demonstrate
    monkeypatch.setattr("llmv_envs.libero.demonstrations.MAX_STEPS", 12)
    monkeypatch.setattr(stand_in, "demonstrate", lambda env, rng, *drawn: faults.append(drawn) or script(env, rng, 0))
    for index, too_high in enumerate([0, 0.5, 0.5]):
        more = "--stand-in-shortfall=0.3", "--stand-in-spread=0", f"--stand-in-too-high={too_high}"
        assert train(tmp_path / str(index), "--weight=0", "--max-steps=0", *more) == 0
    assert faults == [(0.3, 0), (0.3, pytest.approx(0.5, abs=0.06))]


def test_a_simulated_verifier_is_filmed_and_resumes_exactly(train, tmp_path):
    assert train(tmp_path / "whole", "--verifier=simulated", "--video-stride=10") == 0
    assert (tmp_path / "whole" / "videos" / "step-60.mp4").exists()
    for steps in (40, 60):
        assert train(tmp_path / "parts", "--verifier=simulated", f"--max-steps={steps}") == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_damaged_checkpoint_is_left_alone(train, tmp_path, capsys):
    assert train(tmp_path, "--weight", "0", "--max-steps", "20") == 0
    before = metrics(tmp_path)
    (checkpoint(tmp_path) / "buffer.pkl").write_bytes(b"")
    with pytest.raises(SystemExit):
        train(tmp_path, "--weight", "0")
    assert "cannot resume from" in capsys.readouterr().err
    assert metrics(tmp_path) == before


def test_episodes_evaluated_side_by_side_give_what_they_give_in_turn(train, simulator, tmp_path, monkeypatch):
    batches, ends = [], {}

    def act_batch(policy, scenes, noises):
        batches.append(len(scenes))
        return np.stack([policy.act(*each) for each in zip(scenes, noises, strict=True)])

    def keep(evaluator, env, name):
        ends.setdefault(env.initial_state, []).extend([env.observation["state"]] * (name == "step-0"))

    monkeypatch.setattr(stand_in.StandInPolicy, "act_batch", act_batch, raising=False)
    monkeypatch.setattr(Evaluator, "_save_episode", keep)
    for size in (1, 2):
        batches.clear()
        few = "--weight=0", "--max-steps=0", "--observe=objects", "--eval-episodes=3"
        assert train(tmp_path / str(size), *few, f"--eval-batch-size={size}") == 0
    assert batches == [2, 2, 1, 1] * 2 and sorted(ends) == [0, 1, 2]
    for in_turn, side_by_side in ends.values():
        np.testing.assert_array_equal(in_turn, side_by_side)


@pytest.mark.parametrize("weight", [0, 1])
def test_both_arms_give_up_alike_and_stay_in_reports(train, tmp_path, capsys, weight):
    hopeless = "--verifier=simulated", f"--weight={weight}", "--observe=objects"
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path, *hopeless, "--give-up-after=2")
    printed = capsys.readouterr()
    assert "warning: the base policy never succeeded" in printed.out
    assert "none of the first 2 training episodes" in printed.err and checkpoint(tmp_path).name == "checkpoint-40"
    assert json.loads((tmp_path / "summary.json").read_text())["gave_up"]
    assert list(compare_runs([tmp_path])["arms"]) == ["all"]
    assert train(tmp_path, *hopeless, "--give-up-after=3") == 0


@pytest.mark.usefixtures("flags")
@pytest.mark.parametrize("release", ["49526e0", "3c97f8e"])
def test_a_released_run_is_evaluated_and_resumes_with_its_own_reward(simulator, tmp_path, monkeypatch, meshes, release):
    """The archive holds a run after one episode, and under `whole` the metrics of the same run after three."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"dsrl-{release}.zip", tmp_path)
    monkeypatch.setattr(dsrl_libero, "build_task", lambda settings: simulator)
    monkeypatch.setattr(simulator, "close", lambda: None)
    monkeypatch.setenv("LIBERO_ASSETS", str(meshes))
    assert dsrl_libero.main([f"--evaluate={tmp_path / 'run'}", "--video-stride=0"]) == 0
    began = "--preset smoke --seed 3 --verifier simulated --observe objects --critics 1 --warm-up 3 --eval-every 20"
    assert dsrl_libero.main([*began.split(), "--max-steps=60", f"--output-dir={tmp_path / 'run'}"]) == 0
    for row, released in zip(metrics(tmp_path / "run"), metrics(tmp_path / "whole"), strict=True):
        assert {name: row[name] for name in released} == pytest.approx(released, rel=1e-3, abs=1e-5)


def test_the_sparse_baselines_checkpoint_holds_only_what_is_filled(train, tmp_path):
    assert train(tmp_path, "--weight=0", "--max-steps=20", "--buffer-size=10000") == 0
    assert (checkpoint(tmp_path) / "buffer.pkl").stat().st_size < 200_000


def refusal(capsys, run):
    with pytest.raises(SystemExit) as stopped:
        run()
    assert stopped.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["--assets", "nowhere"], "--assets or LIBERO_ASSETS"),
        (["--task", "90"], "choose from 0 to 89"),
        (["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_a_bad_setup_is_one_line(flags, tmp_path, capsys, bad, message):
    assert message in refusal(capsys, lambda: dsrl_libero.main([*flags, f"--output-dir={tmp_path / 'run'}", *bad]))
    assert not (tmp_path / "run").exists()


def test_bad_models_are_one_line_before_training(train, tmp_path, capsys):
    text_only = saved(tmp_path / "text", *tiny_text_model())
    run = tmp_path / "run"
    assert "frames" in refusal(capsys, lambda: train(run, f"--verifier={text_only}"))
    assert "cannot load model" in refusal(capsys, lambda: train(run, f"--verifier={tmp_path}"))
    assert "pi-zero" in refusal(capsys, lambda: train(run, f"--policy={tmp_path}"))
    assert "horizon of 10" in refusal(capsys, lambda: train(run, "--chunk", "20"))
    assert not run.exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_parses(preset):
    settings = parse_settings(Settings, ["--preset", preset, "--device", "cpu"])
    assert (settings.policy == "stand-in") == (preset in ("smoke", "cpu")) != settings.linear_textures


def test_saved_rollouts_can_be_audited(train, tmp_path):
    assert train(tmp_path, "--weight=0", "--max-steps=20", "--save-rollouts", "--eval-episodes=2", "--frames=3") == 0
    tasks = read_tasks(tmp_path / "rollouts.jsonl")
    assert [[candidate.label for candidate in task.candidates] for task in tasks] == [[False] * 3] * 2
    assert len(set(tasks[1].attempts(frames=10, use_reference=False)[0].steps)) == 3


def test_independent_steering_trains_an_agent_with_a_noise_vector_for_each_step(train, tmp_path):
    assert train(tmp_path, "--steering=independent", "--weight=0", "--max-steps=20") == 0
    size = stand_in.HORIZON * stand_in.COMMAND_DIM
    assert load_from_pkl(checkpoint(tmp_path) / "buffer.pkl").actions.shape[-1] == size
    assert load_from_zip_file(checkpoint(tmp_path) / "agent.zip")[0]["target_entropy"] == -size / 2


def test_evaluate_plays_the_runs_own_agent_films_it_and_changes_nothing_of_the_run(
    whole_run, simulator, tmp_path, monkeypatch
):
    run = shutil.copytree(whole_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    monkeypatch.setattr(dsrl_libero, "build_task", lambda settings: simulator)
    monkeypatch.setattr(simulator, "close", lambda: None)
    on_read(monkeypatch, 1, break_down)
    assert dsrl_libero.main(["--evaluate", str(run), "--eval-episodes=2"]) == 0
    folder = run / "evaluations" / "libero_90-task58-2x20"
    written = json.loads((folder / "evaluation.json").read_text())
    assert (written["step"], written["eval_episodes"], written["eval/episode_steps"]) == (60, 2, 20)
    first, second, trained = (
        np.array(imageio.mimread(video), float)[-1, :256, :256]
        for video in (folder / "videos/step-60.mp4", folder / "videos/step-60-state-1.mp4", run / "videos/step-60.mp4")
    )
    assert np.abs(first - trained).mean() < np.abs(second - trained).mean()
    assert {path: path.read_bytes() for path in before} == before


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_evaluate_reads_only_weights(whole_run, simulator, tmp_path, monkeypatch, capsys):
    run, trap = shutil.copytree(whole_run, tmp_path / "run"), Trap(tmp_path / "unpickled")
    monkeypatch.setattr(dsrl_libero, "build_task", lambda settings: simulator)
    monkeypatch.setattr(simulator, "close", lambda: None)
    agent, command = checkpoint(run) / "agent.zip", [f"--evaluate={run}", "--video-stride=0"]
    weights = load_from_zip_file(agent)[1]["policy"]
    (checkpoint(run) / "buffer.pkl").write_bytes(pickle.dumps(trap))
    save_to_zip_file(agent, {"policy_class": trap}, {"policy": weights}, {"log_ent_coef": trap})
    assert dsrl_libero.main(command) == 0
    save_to_zip_file(agent, {}, {"policy": {"actor.mu.bias": trap}})
    assert "other than weights" in refusal(capsys, lambda: dsrl_libero.main(command))
    assert not trap.folder.exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--chunk=5"], "and not --chunk"),
        (["--preset=cpu"], "and not --preset"),
        (["--output-dir={run}"], "holds a run"),
        (["--evaluate={run}/videos"], "is no run of dsrl_libero"),
    ],
)
def test_evaluate_refuses_what_the_agent_was_not_trained_for(whole_run, capsys, more, message):
    with pytest.raises(SystemExit):
        dsrl_libero.main([f"--evaluate={whole_run}", *(each.format(run=whole_run) for each in more)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("preset", PRESETS)
def test_only_the_papers_preset_goes_without_the_guard(preset):
    settings = parse_settings(Settings, [f"--preset={preset}", "--successful-only=false"])
    expected = ("additive", False, 300) if preset == "paper" else ("absorbing", True, None)
    assert (settings.shaping, settings.guard, settings.give_up_after) == expected
    assert settings.video_stride > 0
