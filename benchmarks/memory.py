"""The peak memory of a GRPO step at Qwen3-8B's widths, on the meta device, where tensors have shapes and no values.

    python benchmarks/memory.py [the recipe's flags]

The real model, adapter, TRL loss head and scorer run, with every problem and completion at its longest.
"""

import contextlib
import json
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton  # type: ignore
from qwen import qwen_config, random_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface
from trl.trainer.utils import add_fused_lm_head

from llmv_recipes.grpo.memory import scoring_bytes, training_bytes
from llmv_recipes.grpo.policy import with_adapter
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs.machine import GIB
from llmv_recipes.runs.settings import parse_settings
from llmv_rl.backends.local import tree
from llmv_rl.backends.local.backend import GPU_BATCH_TOKENS, SESSION_TOKENS
from llmv_rl.backends.local.decoder import Decoder, KVState
from llmv_rl.backends.local.kernels.triton import TritonKernels


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._alive = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self._alive += change
        self.peak = max(self.peak, self._alive)


def _storages(values: Any) -> dict[int, Any]:
    storages = [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each) and each.is_meta]
    return {id(storage): storage for storage in storages}


def _gpu_attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    """What PyTorch runs for a padded batch on a GPU. The meta device would pick the version that is quadratic."""
    key, value = (each.repeat_interleave(module.num_key_value_groups, dim=1) for each in (key, value))
    mask = query.new_empty(len(query), 1, query.shape[2], key.shape[2]).expand(-1, query.shape[1], -1, -1)
    output = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]
    return output.transpose(1, 2).contiguous(), None


def measure_training(config: Any, settings: GrpoSettings) -> int:
    """Without autocast, which the meta device lacks, the adapter's activations are float32, so this errs high."""
    AttentionInterface.register("as_on_a_gpu", _gpu_attention)
    base = random_model(config, "meta", torch.bfloat16)
    base.config._attn_implementation = "as_on_a_gpu"
    add_fused_lm_head(base, outputs=("log_probs", "entropy"))
    with torch.device("meta"):
        policy = with_adapter(base, settings).train()
    if settings.gradient_checkpointing:
        policy.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [each for each in policy.parameters() if each.requires_grad]
    length = settings.max_problem_tokens + settings.max_new_tokens
    ids = torch.zeros(settings.micro_batch_size, length, dtype=torch.long, device="meta")
    with PeakMemory() as memory, patch.object(torch, "is_autocast_enabled", lambda *_: False):
        # The adapter, its gradient from the micro-batch before, and Adam's two moments.
        held = [torch.empty_like(each) for each in trained * 4]
        policy(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum().backward()
        del held
    return memory.peak


def measure_scoring(config: Any, settings: GrpoSettings) -> int:
    """A group's ring of comparisons on three criteria, and then each completion against another."""
    rng = np.random.default_rng(0)
    task = rng.integers(0, 1000, settings.max_problem_tokens)
    answers = rng.integers(0, 1000, (settings.group_size, settings.max_new_tokens))
    criteria = rng.integers(0, 1000, (3, 150))
    stems = [np.concatenate([task, answer]) for answer in answers]
    kept = stems[: max(1, SESSION_TOKENS // len(stems[0]))]
    decoder, held = Decoder(random_model(config, "meta", torch.bfloat16)), KVState()
    with PeakMemory() as memory, _unlaunched_kernels(), torch.no_grad():
        for shift in (1, 2):
            pairs = zip(stems, np.roll(answers, shift, axis=0), strict=True)
            prompts = [np.concatenate([*pair, criterion]) for pair in pairs for criterion in criteria]
            held = tree.run_tree(decoder, prompts, kept, held, GPU_BATCH_TOKENS).kv_state
    return memory.peak


@contextlib.contextmanager
def _unlaunched_kernels() -> Iterator[None]:
    with (
        patch.object(tree, "choose_kernels", lambda *_: TritonKernels()),
        patch.object(triton.JITFunction, "run", lambda *_, **__: None),
    ):
        yield


def main(argv: Sequence[str]) -> None:
    settings, config = parse_settings(GrpoSettings, ["--preset=gpu", *argv]), qwen_config("8b")
    sizes = {
        "weights": sum(each.nbytes for each in random_model(config, "meta", torch.bfloat16).parameters()),
        "training": measure_training(config, settings),
        "training_as_the_doctor_estimates": training_bytes(config, settings, 2),
        "scoring": measure_scoring(config, settings),
        "scoring_as_the_doctor_estimates": scoring_bytes(config, settings, 2),
    }
    print(json.dumps({f"{name}_gib": round(size / GIB, 1) for name, size in sizes.items()}, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])
