"""Estimates of what a GRPO step needs on a card beside the weights. benchmarks/memory.py measures the same."""

from typing import Any

from llmv_envs.math.problems import GENERATED

from .settings import GrpoSettings

# The in-process verifier computes this many tokens at once, and keeps as many between a tournament's rounds.
SCORED_AT_ONCE = 16_384
# The longest generated problem, with an instruction and a chat template.
GENERATED_TOKENS = 128
# TRL's loss works on tiles of 4,096 tokens by 32,768 words, a few of which are alive at once in float32.
LOSS_TILES = 3 * 4096 * 32_768 * 4


def cache_bytes_a_token(config: Any, itemsize: int) -> int:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * head_size * itemsize


def adapter_bytes(config: Any, settings: GrpoSettings) -> int:
    """In float32, on each of a layer's seven matrices."""
    return 4 * config.num_hidden_layers * settings.lora_rank * (10 * config.hidden_size + 3 * _inner_width(config))


def generating_bytes(config: Any, settings: GrpoSettings, itemsize: int) -> int:
    """With transformers, whose cache grows for the whole batch until its longest completion ends."""
    evaluated = min(settings.eval_batch_size, settings.eval_size)
    batch = max(settings.completions_per_step // settings.processes, evaluated)
    return batch * _longest(settings) * cache_bytes_a_token(config, itemsize)


def training_bytes(config: Any, settings: GrpoSettings, itemsize: int) -> int:
    width, inner, layers = config.hidden_size, _inner_width(config), config.num_hidden_layers
    adapter = 5 * adapter_bytes(config, settings)  # With two gradients and Adam's two moments.
    one_layer = (5 * itemsize + 4) * inner + (8 * itemsize + 28) * width
    a_token = layers * width * itemsize + one_layer if settings.gradient_checkpointing else layers * one_layer
    return adapter + max(LOSS_TILES, settings.micro_batch_size * _longest(settings) * a_token)


def scoring_bytes(config: Any, settings: GrpoSettings, itemsize: int) -> int:
    # The kept prefixes of the last round and of this one, and the path to the next pass.
    cached = 2 * SCORED_AT_ONCE + 2 * _longest(settings)
    one_layer = (2 * _inner_width(config) + 6 * config.hidden_size) * itemsize
    return cached * cache_bytes_a_token(config, itemsize) + SCORED_AT_ONCE * one_layer


def _longest(settings: GrpoSettings) -> int:
    generated = settings.train_data == settings.eval_data == GENERATED
    return (GENERATED_TOKENS if generated else settings.max_problem_tokens) + settings.max_new_tokens


def _inner_width(config: Any) -> int:
    return getattr(config, "intermediate_size", None) or 4 * config.hidden_size
