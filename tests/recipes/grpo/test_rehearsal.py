"""GRPO's gpu preset, as near to the real thing as a CPU gets. test_vllm_rehearsal.py has the part that needs vLLM."""

import json
import subprocess
from pathlib import Path

import memory
import pytest
import torch
from qwen import EMBEDDINGS, WORDS, qwen_config, qwen_tokenizer, random_model, real_vocabulary_file

from llmv_recipes.grpo.memory import scoring_bytes, training_bytes
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs.machine import GIB, GPU_OVERHEAD
from llmv_recipes.runs.settings import parse_settings
from llmv_rl import Verifier
from support.launch import ENVIRONMENT, launcher, metrics
from support.tiny_models import saved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def qwen():
    assert real_vocabulary_file(), "dashscope, of the dev extra, is not installed"
    return random_model(qwen_config("toy", initializer_range=0.15), "cpu", torch.float32), qwen_tokenizer()


def test_the_tokenizer_has_qwen3s_ids(qwen):
    chat = qwen[1].apply_chat_template(
        [{"role": "user", "content": "Hello world"}], add_generation_prompt=True, enable_thinking=False
    )
    assert chat["input_ids"] == [
        151644,
        872,
        198,
        9707,
        1879,
        151645,
        198,
        151644,
        77091,
        198,
        151667,
        271,
        151668,
        271,
    ]
    assert WORDS < len(qwen[1]) < EMBEDDINGS


@pytest.mark.parametrize("scale", ["letters", "digits", "yes_no"])
def test_shared_scores_equal_plain_ones_in_qwens_vocabulary(qwen, scale):
    shared, plain = (Verifier.from_model(*qwen, "short_answer", scale=scale, min_mass=0) for _ in range(2))
    plain.backend.share_prefixes = False
    answers = ["<think>\n2 + 3\n</think>\n\n\\boxed{5}", "六<|im_end|>"]
    scores = shared.score("2 + 3?", answers)
    assert scores == pytest.approx(plain.score("2 + 3?", answers), abs=1e-4) and scores[0] != scores[1]


def test_two_ranks_train_the_gpu_preset_with_a_group_split_between_them(qwen, tmp_path):
    run = tmp_path / "run"
    flags = ["--preset=gpu", f"--model={saved(tmp_path / 'qwen', *qwen)}", f"--output-dir={run}", "--use-vllm=false"]
    flags += ["--train-data=generated", "--eval-data=generated", "--eval-size=3", "--min-mass=0", "--wandb"]
    flags += ["--group-size=4", "--groups-per-step=3", "--max-new-tokens=6", "--max-steps=2"]
    subprocess.run([*launcher(2), ROOT / "recipes" / "grpo_math.py", *flags], env=ENVIRONMENT, check=True, timeout=300)
    rows = metrics(run)
    assert json.loads((run / "config.json").read_text())["settings"]["verifier"] == "self"
    assert [row["step"] for row in rows] == [0, 1, 2] and rows[2]["grad_norm"] > 0
    # The guard's bonus sums to zero within each whole group.
    assert rows[2]["rewards/verifier/mean"] == pytest.approx(rows[2]["rewards/correct/mean"], abs=1e-7)
    assert (rows[2]["verifier/trust"], rows[2]["verifier/uncompared"]) == (0.5, 0) and rows[2][
        "rewards/verifier/std"
    ] > 0
    [offline_log] = (run / "wandb").glob("offline-*/*.wandb")
    assert b"verifier/mean" in offline_log.read_bytes()


def test_the_gpu_presets_peak_at_real_widths_fits_80_gb_and_the_doctors_estimate_is_near():
    settings = parse_settings(GrpoSettings, ["--preset=gpu"])
    whole = qwen_config("8b")
    weights = sum(each.nbytes for each in random_model(whole, "meta", torch.bfloat16).parameters())
    assert weights == 2 * 8_190_735_360
    few = qwen_config("8b", num_hidden_layers=6)  # benchmarks/memory.py measures all 36.
    for measure, estimate in ((memory.measure_training, training_bytes), (memory.measure_scoring, scoring_bytes)):
        error = estimate(few, settings, 2) / measure(few, settings)
        assert 0.85 < error < 1.15
        assert weights + estimate(whole, settings, 2) / error + GPU_OVERHEAD < (1 - settings.vllm_memory) * 79 * GIB
