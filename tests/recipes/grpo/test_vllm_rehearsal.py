"""TRL's generation and weight sync through a real vLLM engine. scripts/check-vllm runs this on vLLM's CPU build."""

import os

import pytest
import torch
from qwen import qwen_config, qwen_tokenizer, random_model

from llmv_recipes import grpo_math
from llmv_recipes.grpo import evaluation
from support.launch import metrics
from support.tiny_models import saved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]


@pytest.fixture
def weights_as_on_a_card(monkeypatch):
    """The CPU build packs each matrix as it loads and drops the original, which leaves TRL nothing to overwrite."""

    def keep_plain(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    monkeypatch.setattr("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", keep_plain)
    monkeypatch.setenv("LLMV_SKIP_CHECKS", "generation")


@pytest.mark.skipif("LLMV_REQUIRE_VLLM" not in os.environ, reason="scripts/check-vllm runs this")
def test_vllm_samples_from_and_evaluates_the_policy_as_it_is_now(weights_as_on_a_card, tmp_path, monkeypatch):
    tiny = random_model(qwen_config("toy", initializer_range=0.15), "cpu", torch.float32)
    model = saved(tmp_path / "qwen", tiny, qwen_tokenizer())
    by_vllm, by_transformers, real = [], [], evaluation.generate_with_vllm

    def both(*arguments):
        by_transformers.append(evaluation.generate_with_transformers(*arguments))
        by_vllm.append(real(*arguments))
        return by_vllm[-1]

    monkeypatch.setattr(evaluation, "generate_with_vllm", both)
    flags = ["--preset=gpu", f"--model={model}", f"--output-dir={tmp_path / 'run'}", "--learning-rate=0.02"]
    flags += ["--train-data=generated", "--eval-data=generated", "--eval-size=16", "--min-mass=0", "--dtype=float32"]
    grpo_math.main(
        [*flags, "--group-size=4", "--groups-per-step=2", "--max-new-tokens=8", "--max-steps=3", "--vllm-memory=0.1"]
    )

    def same_start(ours, theirs):
        return sum(one[0] == other[0] for one, other in zip(ours, theirs, strict=True))

    # vLLM runs in half precision, so a near tie may go the other way.
    agreement = [same_start(*pair) for pair in zip(by_vllm, by_transformers, strict=True)]
    gaps = [row["sampling/sampling_logp_difference/mean"] for row in metrics(tmp_path / "run")[1:]]
    print(f"first tokens in agreement {agreement}, unchanged by training {same_start(*by_vllm)}; logprob gaps {gaps}")
    assert len(agreement) == 2 and min(agreement) >= 12 and same_start(*by_vllm) <= 4
    assert len(gaps) == 3 and max(gaps) < 0.1
