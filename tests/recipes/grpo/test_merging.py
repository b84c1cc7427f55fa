from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from trl.generation import vllm_generation

from llmv_recipes.grpo.merging import export, round_stochastically, send_whole_adapter_to_vllm
from llmv_recipes.grpo.policy import load_base_model, load_tokenizer, with_adapter
from llmv_recipes.grpo.settings import GrpoSettings
from support.tiny_models import saved, tiny_text_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_gives_a_neighbour_keeps_what_is_exact_and_is_right_on_average(dtype):
    torch.manual_seed(0)
    weights = (0.02 * torch.randn(400_000)).to(dtype)
    update = 1e-6 * torch.randn(400_000)
    state = torch.get_rng_state()
    rounded = round_stochastically(weights.float() + update, dtype)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(
        round_stochastically(weights.float(), dtype), weights
    )
    error = rounded.float() - weights.float() - update
    assert (error.abs() <= torch.finfo(dtype).eps * (weights.float() + update).abs() + 1e-7).all()
    assert (rounded.float() - weights.float()) @ update / (update @ update) == pytest.approx(1, abs=0.05)


@pytest.fixture
def young(tmp_path):
    """A bfloat16 policy whose adapter is as small as after a few steps."""
    model, tokenizer = tiny_text_model("qwen3")
    settings = GrpoSettings(model=saved(tmp_path / "base", model.bfloat16(), tokenizer), dtype="bfloat16")
    policy = with_adapter(load_base_model(settings), settings)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    policy.save_pretrained(tmp_path / "adapter")
    load_tokenizer(settings).save_pretrained(tmp_path / "adapter")
    return policy


def share_kept(policy, merged):
    kept = whole = 0
    for name, layer in policy.get_base_model().named_modules():
        if hasattr(layer, "lora_B"):
            update = layer.get_delta_weight("default").detach()
            kept += ((merged[f"{name}.weight"].float() - layer.base_layer.weight.float()) * update).sum()
            whole += update.square().sum()
    return float(kept / whole)


def test_trl_sends_vllm_the_whole_adapter(young, monkeypatch):
    sender = object.__new__(vllm_generation.VLLMGeneration)  # All of it but the engine.
    sender.model, sender._dist = young, SimpleNamespace(gather_params=lambda _: nullcontext(), is_fsdp=False)
    assert share_kept(young, dict(sender._iter_named_params())) < 0.5
    monkeypatch.setattr(vllm_generation, "_merge_lora", vllm_generation._merge_lora)  # It is put back afterwards.
    send_whole_adapter_to_vllm(torch.bfloat16)
    assert share_kept(young, dict(sender._iter_named_params())) == pytest.approx(1, abs=0.1)


def test_an_exported_model_keeps_the_whole_adapter_in_its_own_precision(young, tmp_path):
    export(tmp_path / "adapter", tmp_path / "merged")
    base, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    assert {name: weight.dtype for name, weight in merged.items()} == dict.fromkeys(base, torch.bfloat16)
    assert share_kept(young, merged) == pytest.approx(1, abs=0.1)
    assert (tmp_path / "merged" / "tokenizer.json").exists()
