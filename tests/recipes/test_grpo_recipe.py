import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from math_verify.errors import TimeoutException
from safetensors.torch import load_file
from trl import GRPOTrainer

from llmv_envs.math.grading import GraderTimeoutWarning
from llmv_recipes import grpo_math, sample_rollouts
from llmv_recipes.grpo import settings as grpo_settings
from llmv_recipes.grpo.trainer import trainer_config
from llmv_recipes.runs.settings import CONFIGS, PRESETS, parse_settings
from llmv_rl import Verifier, VerifierError
from llmv_rl.analysis import read_tasks
from llmv_rl.backends.local.backend import TransformersBackend
from support.launch import ENVIRONMENT, launcher, metrics
from support.scripted_policy import saved_policy
from support.tiny_models import saved, tiny_text_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

RECIPE = str(Path(__file__).parents[2] / "recipes" / "grpo_math.py")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"), *tiny_text_model("qwen3"))


@pytest.fixture
def flags(tiny, tmp_path):
    def build(*more, preset="smoke", folder="run"):
        small = "--group-size 4 --groups-per-step 2 --max-new-tokens 6 --eval-size 3 --min-mass 0 --learning-rate 0.01"
        data = "--train-data generated --eval-data generated --require-box true --threads 1"
        return [
            f"--preset={preset}",
            f"--model={tiny}",
            f"--output-dir={tmp_path / folder}",
            *f"{small} {data}".split(),
            *more,
        ]

    return build


@pytest.fixture
def steps(monkeypatch):
    """The real trainer's trainer object and advantages, a step at a time."""
    seen, real = [], GRPOTrainer._generate_and_score_completions

    def spy(trainer, inputs):
        batch = real(trainer, inputs)
        seen.append((trainer, batch["advantages"].cpu()))
        return batch

    monkeypatch.setattr(GRPOTrainer, "_generate_and_score_completions", spy)
    return seen


def untimed(rows):
    return [{k: v for k, v in row.items() if "time" not in k and "second" not in k} for row in rows]


def test_tied_groups_get_advantages_only_from_the_verifier(flags, steps, tmp_path):
    grpo_math.main(flags("--guard=false"))
    for _, advantages in steps:
        assert advantages.view(2, 4).std(dim=1, correction=0) == pytest.approx([0.1, 0.1], abs=1e-4)
    rows = metrics(tmp_path / "run")
    assert [(row["step"], "eval/accuracy" in row) for row in rows] == [(0, True), (1, False), (2, True)]
    assert (rows[1]["rewards/correct/std"], rows[1]["verifier/only_gradient_share"]) == (0, 1)
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (config["format_version"], config["settings"]["beta"], "trl" in config["versions"]) == (2, 0.1, True)

    steps.clear()
    grpo_math.main(flags("--beta=0", "--verifier=/never/loaded", folder="sparse"))
    assert len(steps) == 2 and not any(advantages.any() for _, advantages in steps)


@pytest.mark.parametrize("mode", ["outcome", "process"])
def test_the_guard_is_the_only_reward_that_is_paid_and_its_trust_is_saved(flags, tmp_path, mode):
    grpo_math.main(flags(f"--mode={mode}", "--provisional-trust=0.25"))
    assert [row["verifier/trust"] for row in metrics(tmp_path / "run")[1:]] == [0.25, 0.25]
    for row in metrics(tmp_path / "run")[1:]:
        assert row["grad_norm"] > 0 and row["rewards/correct/mean"] == 0
        assert row["verifier/only_gradient_share"] == 1
    assert '"lent": 0.25' in (tmp_path / "run" / "checkpoint-2" / "trainer_state.json").read_text()


def test_the_verifier_can_be_the_only_reward(flags, steps, tiny):
    only = ["--correct-weight=0", "--format-weight=0", "--beta=1", "--mode=outcome", "--standardize=False"]
    grpo_math.main(flags(*only, f"--verifier={tiny}", "--use-reference", "--max-steps=1"))
    [(trainer, advantages)] = steps
    scores = np.reshape(trainer._logs["rewards"]["verifier"], (2, 4))
    assert advantages.numpy() == pytest.approx((scores - scores.mean(axis=1, keepdims=True)).ravel(), abs=1e-6)
    assert advantages.any()


def test_the_placebo_pays_the_same_rewards_to_other_completions(flags, steps):
    for placebo in (False, True):
        grpo_math.main(flags("--mode=outcome", "--max-steps=1", f"--placebo={placebo}", folder=str(placebo)))
    true, shuffled = (advantages.view(2, 4) for _, advantages in steps)
    torch.testing.assert_close(true.sort().values, shuffled.sort().values)
    assert not torch.allclose(true, shuffled)


def test_the_gpu_preset_trains_and_its_self_verifier_does_not_move(flags, steps, tiny, tmp_path):
    grpo_math.main(flags("--max-steps=2", "--use-vllm=false", preset="gpu"))
    trainer = steps[0][0]
    verifier, base = trainer.reward_funcs[-1].model.verifier, trainer.model.get_base_model()
    assert verifier.backend.source.model is base
    adapter = load_file(tmp_path / "run" / "adapter" / "adapter_model.safetensors")
    assert all(weight.abs().max() > 1e-3 for name, weight in adapter.items() if "lora_B" in name)
    untrained = Verifier.from_pretrained(tiny, "math", min_mass=0, dtype=base.dtype)
    assert np.array_equal(*(each.score("1 + 1?", ["2", "3"]) for each in (verifier, untrained)))


def test_a_verifier_failure_leaves_a_checkpoint_that_resumes(flags, steps, tmp_path, monkeypatch, capsys):
    arguments, read = flags("--mode=outcome", "--max-steps=3", "--save-every=10"), TransformersBackend.read

    def fails_in_step_two(*args):
        if steps:
            raise VerifierError("down")
        return read(*args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(TransformersBackend, "read", fails_in_step_two)
        grpo_math.main(arguments)
    assert "failed after step 1: down" in capsys.readouterr().err
    grpo_math.main(arguments)
    assert len(steps) == 3 and [row["step"] for row in metrics(tmp_path / "run")] == [0, 1, 2, 3]


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a CPU process")
def test_ctrl_c_leaves_a_run_that_resumes_to_the_same_result(flags, tmp_path):
    longer = ["--max-steps=12", "--save-every=100", "--dtype=float32", "--mode=outcome"]
    log = tmp_path / "run" / "metrics.jsonl"
    process = subprocess.Popen(
        [*launcher(), RECIPE, *flags(*longer)],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    assert b"Stopped with a checkpoint" in process.communicate(timeout=120)[0]
    (tmp_path / "run" / "checkpoint-11").mkdir()  # Torn by a kill, as is this line.
    log.write_text(log.read_text() + '{"step": 9')

    grpo_math.main(flags(*longer))
    grpo_math.main(flags(*longer, folder="whole"))
    for resumed, whole in zip(untimed(metrics(log.parent)), untimed(metrics(tmp_path / "whole")), strict=True):
        for row in (resumed, whole):  # A new process computes the preamble once more.
            row["tokens"] = row.pop("verifier/cached_tokens", 0) + row.pop("verifier/computed_tokens", 0)
        assert resumed == pytest.approx(whole, abs=1e-3, rel=1e-2)


def test_a_finished_run_is_kept_can_be_extended_and_refuses_other_settings(flags, steps, tmp_path, capsys):
    grpo_math.main(flags("--max-steps=1"))
    grpo_math.main(flags("--max-steps=1"))
    (tmp_path / "run" / "summary.json").unlink()
    grpo_math.main(flags("--max-steps=1"))
    assert len(steps) == 1 and (tmp_path / "run" / "summary.json").exists()
    with pytest.raises(SystemExit):
        grpo_math.main(flags("--seed=1"))
    assert "holds a run with --seed 0" in capsys.readouterr().err
    grpo_math.main(flags("--max-steps=2"))
    assert len(steps) == 2 and [row["step"] for row in metrics(tmp_path / "run")] == [0, 1, 2]


def test_the_process_mode_credits_steps_and_shows_them_across_a_resume(flags, tmp_path):
    arguments = flags("--mode=process", "--split=lines", "--max-new-tokens=200", "--only-tied-groups", "--eval-size=0")
    grpo_math.main([*arguments, "--max-steps=1"])
    grpo_math.main(arguments)
    rows = metrics(tmp_path / "run")
    assert max(row["verifier/steps"] for row in rows) > 1
    for row in rows:
        assert (row["reward_std"], row["verifier/skipped_groups"], row["verifier/only_gradient_share"]) == (0, 0, 1)
        assert row["grad_norm"] > 0
    shown = [json.loads(line) for line in (tmp_path / "run" / "steps.jsonl").read_text().splitlines()]
    assert [(row["step"], row["completion"]) for row in shown if row["part"] == 1] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def test_two_processes_credit_steps_and_log_a_table(flags, tmp_path):
    arguments = flags("--mode=process", "--groups-per-step=3", "--wandb", "--eval-size=0", "--max-steps=1")
    subprocess.run(
        [*launcher(2), RECIPE, *arguments, "--show-steps=12", "--guard=false"], env=ENVIRONMENT, check=True, timeout=300
    )
    [file] = (tmp_path / "run" / "wandb").glob("offline-*/files/media/table/verifier/step_table*.json")
    table = json.loads(file.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert rows == [json.loads(line) for line in (tmp_path / "run" / "steps.jsonl").read_text().splitlines()]
    # The middle group lies on both ranks.
    assert np.reshape([row["advantage"] for row in rows], (3, 4)).std(axis=1) == pytest.approx([1, 1, 1])
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0


def test_a_run_that_cannot_learn_is_warned_of_once(flags, capsys):
    grpo_math.main(flags("--beta=0", "--max-steps=6", "--eval-size=0", "--thinking=false", "--save-every=6"))
    cut_off, flat = (line for line in capsys.readouterr().out.splitlines() if line.startswith("warning"))
    assert (
        "cut off at --max-new-tokens 6" in cut_off and "gradient has been zero" in flat and "--max-new-tokens" in flat
    )
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "bad, message",
    [
        ("--bogus", "unrecognized arguments: --bogus"),
        ("--preset=huge", "invalid choice"),
        ("--max-steps=0", "--max-steps must be at least 1"),
        ("--beta=nan", "--beta must be finite"),
        ("--beta=0 --correct-weight=0 --format-weight=0", "no reward"),
        ("--only-tied-groups --correct-weight=0", "leaves the other groups"),
        ("--train-data=missing.jsonl", "missing.jsonl does not exist"),
        ("--eval-data=columns.csv", "no column 'answer'"),
        ("--criteria=columns.csv", "no criteria found"),
        ("--output-dir=columns.csv/run", "columns.csv is not a writable folder"),
        ("--max-problem-tokens=2", "over --max-problem-tokens 2"),
        ("--verifier=/no/such/model", "cannot load model '/no/such/model'"),
    ],
)
def test_bad_input_gets_one_line_before_a_model_loads(flags, bad, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("llmv_recipes.grpo.policy.AutoModelForCausalLM", None)
    Path("columns.csv").write_text("problem,other\nx,1\n")
    with pytest.raises(SystemExit, match="2"):
        grpo_math.main(flags(*bad.split()))
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_makes_a_valid_trainer_config(preset, tmp_path):
    settings = parse_settings(grpo_settings.GrpoSettings, [f"--preset={preset}"])
    config = trainer_config(settings, tmp_path, [1.0, 0.1, settings.beta])
    assert config.generation_batch_size == settings.completions_per_step
    assert (config.beta, config.scale_rewards) == (0, "none")
    if preset == "paper":
        assert (config.generation_batch_size, config.num_generations, config.use_vllm) == (1024, 16, True)
        assert (config.learning_rate, config.max_completion_length, settings.tournament.aggregation) == (
            2e-5,
            512,
            "wins",
        )
    if preset == "gpu":
        assert (config.use_vllm, config.max_completion_length, settings.thinking) == (True, 2048, False)


def test_accelerate_reads_the_shipped_configs():
    from accelerate.commands.config.config_args import load_config_from_file

    files = sorted((CONFIGS / "accelerate").glob("*.yaml"))
    assert [load_config_from_file(str(file)).num_processes for file in files] == [8, 16, 1]


def test_a_run_cut_short_is_evaluated_where_it_ends_and_an_edited_file_is_noticed(flags, tmp_path, capsys):
    data = tmp_path / "train.csv"
    data.write_text("problem,answer\n1+1,2\n2+2,4\n" + "long " * 1100 + ",1\n")
    arguments = flags(f"--train-data={data}", "--beta=0", "--save-rollouts")
    grpo_math.main([*arguments, "--max-steps=3"])
    assert "row 4 (over --max-problem-tokens 1024)" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "run" / "checkpoint-3")
    (tmp_path / "run" / "summary.json").unlink()
    grpo_math.main([*arguments, "--max-steps=2", "--micro-batch-size=2"])
    assert [row["step"] for row in metrics(tmp_path / "run") if "eval/accuracy" in row] == [0, 2]
    saved_tasks = read_tasks(tmp_path / "run" / "rollouts.jsonl")
    groups = sorted((task.reference, len(task.candidates)) for task in saved_tasks)
    assert groups == [("2", 4), ("2", 4), ("4", 4), ("4", 4)]

    data.write_text("problem,answer\n1+1,3\n2+2,4\n")
    with pytest.raises(SystemExit):
        grpo_math.main(arguments)
    assert "--train-data has changed" in capsys.readouterr().err


def rollouts_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507"])
def test_the_checker_reads_the_reply_and_gives_no_grade_when_it_times_out(flags, tmp_path, monkeypatch, template):
    thought = "<think>\n" * (template == "qwen3") + "\\boxed{42}"
    endings = ["\n</think>\n\n\\boxed{42}", "\n</think>\n\n48", " so" * 99, "\n</think>\n\n\\boxed{6*7}"]
    model = saved_policy(tmp_path / "model", monkeypatch, lambda row, _: thought + endings[row % 4], template)
    monkeypatch.setattr("llmv_envs.math.grading.verify", Mock(side_effect=TimeoutException))
    data = tmp_path / "sums.csv"
    data.write_text("problem,answer\n" + "".join(f"Add {n} and {42 - n}.,42\n" for n in range(1, 5)))
    more = [f"--train-data={data}", f"--eval-data={data}", "--eval-size=4", "--max-new-tokens=60", "--max-steps=1"]
    with pytest.warns(GraderTimeoutWarning):
        grpo_math.main(flags(*more, f"--model={model}", "--groups-per-step=1", "--save-rollouts"))
    for name in ("rollouts.jsonl", "eval_rollouts.jsonl"):
        rows = rollouts_in(tmp_path / "run" / name)[:4]
        assert [row["label"] for row in rows] == [1, 0, 0, None]
        assert [block["type"] for block in rows[1]["completion"][0]["content"]] == ["thinking", "text"]
    last = metrics(tmp_path / "run")[-1]
    assert (last["rewards/format/mean"], last["eval/accuracy"], last["groups/mixed"]) == (0.5, 0.25, 1)


def test_the_kl_term_the_mask_and_the_length_penalty_reach_trl_and_survive_a_resume(flags, steps, tmp_path):
    more = ["--kl-weight=0.1", "--overlong-penalty=0.5", "--eval-size=0"]
    grpo_math.main(flags(*more, "--max-steps=1"))
    grpo_math.main(flags(*more))
    first, second = metrics(tmp_path / "run")
    assert first["kl"] == 0 < second["kl"] and first["rewards/soft_overlong_punishment_reward/mean"] < -0.5
    grpo_math.main(flags("--mask-cut-off", "--max-steps=1", "--eval-size=0", folder="masked"))
    [row] = metrics(tmp_path / "masked")
    assert (row["completions/clipped_ratio"], row["grad_norm"]) == (1, 0)


def test_sampled_rollouts_give_advice_and_a_run_trains_on_the_problems_that_they_left_unsolved(
    flags, tmp_path, monkeypatch, capsys
):
    model = saved_policy(tmp_path / "model", monkeypatch, lambda row, _: "\\boxed{2}")
    data, samples = tmp_path / "sums.csv", tmp_path / "samples.jsonl"
    data.write_text("problem,answer\n1+1,2\n3-1,2\n2+2,4\n2+3,5\n")
    arguments = flags(f"--model={model}", f"--train-data={data}", "--max-new-tokens=16", "--eval-size=0")
    sample_rollouts.main([str(samples), *arguments])
    advice = capsys.readouterr().out
    assert "50.00% of 16 completions are right" in advice and "and the judge" in advice and "no gain" in advice

    grpo_math.main([*arguments, f"--unsolved-in={samples}", "--save-rollouts", "--max-steps=1"])
    assert {row["reference"] for row in rollouts_in(tmp_path / "run" / "rollouts.jsonl")} == {"4", "5"}
    advice = capsys.readouterr().out
    assert "100% are all wrong" in advice and "too few completions" in advice

    data.write_text("problem,answer\n4-2,2\n5-3,2\n")
    sample_rollouts.main([str(tmp_path / "easy.jsonl"), *arguments, "--verifier-weight=0"])
    assert "no judge can help" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        grpo_math.main([*arguments, f"--unsolved-in={samples}", f"--output-dir={tmp_path / 'other'}"])
    assert "has none of these problems" in capsys.readouterr().err
