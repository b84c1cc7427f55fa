"""Which kernels run a model's layers: Triton's on a GPU or ours in C on a CPU, and otherwise plain PyTorch."""

import shutil
import sys
import warnings
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ....errors import VerifierWarning
from ..plan import plan_prefixes
from .native import COMPILER, NativeKernels
from .plain import Blocks, Kernels, has_bfloat16_without_amx

# The relative error of a row. In half precision it is a few roundings, and a wrong key or mask gives ten times more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.02}


class Heads(NamedTuple):
    """With the precision, this is all that a kernel is compiled for."""

    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, config: Any) -> "Heads":
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        keys = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return cls(config.num_attention_heads, keys, size)


@cache
def choose_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> Kernels:
    """Give the fastest kernels that pass their check on this device."""
    try:
        if (kernels := _fused_kernels(device, dtype, heads)) is not None:
            check_kernels(kernels, device, dtype, heads)
            return kernels
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton or a working C compiler may be missing, and there is no one error for that.
        warnings.warn(
            f"the fused kernels do not work here ({error}); scoring with plain PyTorch, which is exact but slower",
            VerifierWarning,
            stacklevel=2,
        )
    return Kernels()


def check_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype, heads: Heads) -> None:
    """Raise `ArithmeticError` unless each step agrees with plain float32 PyTorch on a random prefix tree."""
    found = _run_steps(kernels, device, dtype, dtype, heads)
    for step, expected in _run_steps(Kernels(), device, dtype, torch.float32, heads).items():
        error = ((found[step] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()
        if not error <= _TOLERANCE[dtype]:
            raise ArithmeticError(f"{step} is off by {error:.2g}")


def _fused_kernels(device: torch.device, dtype: torch.dtype, heads: Heads) -> Kernels | None:
    if device.type == "cpu":
        return NativeKernels(dtype) if _suits_native(dtype, heads) else None
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    from .triton import TritonKernels

    return TritonKernels()


def _suits_native(dtype: torch.dtype, heads: Heads) -> bool:
    fits = NativeKernels.fits(heads.queries // heads.keys, heads.size)
    if not (fits and sys.platform == "linux" and shutil.which(COMPILER)):
        return False
    if dtype == torch.bfloat16:  # With AMX, PyTorch has matrix instructions that ours do not use.
        return has_bfloat16_without_amx()
    return dtype == torch.float32 and torch.cpu._is_avx2_supported()


def _run_steps(
    kernels: Kernels, device: torch.device, rounded_to: torch.dtype, dtype: torch.dtype, heads: Heads
) -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal(shape)).to(device, rounded_to).to(dtype)

    stem = np.zeros(150, dtype=np.int64)
    plan = plan_prefixes([np.concatenate([stem[:fork], np.full(21, 1)]) for fork in (30, 100, 149, 150)])
    nodes = np.arange(len(plan))
    fresh = nodes[70:]
    query, key, value = draw(len(fresh), heads.queries, heads.size), *draw(2, len(nodes), heads.keys, heads.size)
    cos, sin = (draw(len(fresh), heads.size // 2) for _ in range(2))
    norm = SimpleNamespace(weight=draw(heads.size), variance_epsilon=0.1)
    steps = {"the gate": kernels.gate(draw(len(fresh), 96), draw(len(fresh), 96))}
    steps["the norm"] = kernels.normalize(draw(len(fresh), heads.size), norm)
    steps["the rotary embedding"] = kernels.rotate(query.clone(), None, cos, sin)
    steps["the heads' norm"] = kernels.rotate(query.clone(), norm, cos, sin)
    for step, window in (("attention", None), ("windowed attention", 40)):
        blocks = Blocks.of(
            plan, fresh, nodes, kernels.block_size(query, key), window, query, heads.queries // heads.keys
        )
        steps[step] = kernels.attend(query, key, value, blocks, heads.size**-0.5)
    return steps
