"""Merges a LoRA adapter into half-precision weights without losing it.

An early update is far smaller than the gap between two bfloat16 numbers, so rounding `W + BA` to the nearest one gives
`W` back. Rounding up or down at random, in proportion to the distances, keeps the update on average.
"""

import os
from functools import partial
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners.lora import LoraLayer
from transformers import AutoTokenizer
from trl.generation import vllm_generation

_SEED = 2_718_281_828  # Not a usual one: numbers that also drew the weights would bias their rounding.


def round_stochastically(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round each number to one of its two neighbours in `dtype`, so that its expected value stays the same.

    The random numbers are the same in every call, so that a policy which changes little is rounded nearly alike.
    """
    nearest = exact.to(dtype)
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
    chance_of_other = error / (other - nearest)
    generator = torch.Generator(exact.device).manual_seed(_SEED)
    return torch.where(
        torch.rand(exact.shape, generator=generator, device=exact.device) < chance_of_other, other, nearest
    )


@torch.no_grad()
def merged_weight(layer: Any, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A LoRA layer's base `weight` with its adapter added, in `dtype`."""
    [adapter] = layer.active_adapters
    return round_stochastically(weight.float() + layer.get_delta_weight(adapter).float(), dtype)


def send_whole_adapter_to_vllm(dtype: torch.dtype) -> None:
    """Make TRL merge with `merged_weight`, for an engine that holds its weights in `dtype`."""
    if not hasattr(vllm_generation, "_merge_lora"):
        raise ValueError("this version of TRL merges adapters for vLLM in a way that we cannot correct; use trl 1.20")
    vllm_generation._merge_lora = partial(merged_weight, dtype=dtype)


def export(adapter: str | os.PathLike[str], folder: str | os.PathLike[str]) -> None:
    """Save a trained adapter and its base model as one model, in the base model's own precision."""
    policy = AutoPeftModelForCausalLM.from_pretrained(os.fspath(adapter), dtype="auto")
    for layer in policy.modules():
        if isinstance(layer, LoraLayer):
            weight = layer.get_base_layer().weight
            weight.data = merged_weight(layer, weight.data, weight.dtype)
    policy.unload().save_pretrained(folder)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(folder)
