"""Attention, norms and rotary embeddings as one C loop each, compiled at first use for the CPU at hand."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .plain import Blocks, Kernels

COMPILER = "cc"
_FLAGS = ["-O3", "-fno-math-errno", "-fstack-clash-protection", "-fopenmp", "-shared", "-fPIC"]


class NativeKernels(Kernels):
    """C checks no bounds, so a `view` stands wherever a model could bring another shape than the loop expects."""

    def __init__(self, dtype: torch.dtype, architecture: str = "native") -> None:
        self._dtype = dtype
        self._library = _compile(dtype, architecture)
        self._lanes = ctypes.c_int.in_dll(self._library, "lanes").value

    @staticmethod
    def fits(group: int, size: int) -> bool:
        """A key head's query heads must fit AVX2's 24 lanes, and a head must fill whole tiles and fit the stack."""
        return group <= 24 and size % 4 == 0 and size <= 512

    def normalize(self, states: torch.Tensor, norm: Any) -> torch.Tensor:
        width = states.shape[-1]
        states, weight = self._dense(states, norm.weight.view(width))
        output = torch.empty_like(states)
        self._call("normalize", states, weight, output, states.numel() // width, width, float(norm.variance_epsilon))
        return output

    def rotate(self, heads: torch.Tensor, norm: Any, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        tokens, count, size = heads.shape
        heads = heads if norm is None else self.normalize(heads, norm)
        heads, cos, sin = self._dense(heads, cos.view(tokens, size // 2), sin.view(tokens, size // 2))
        self._call("rotate", heads, cos, sin, tokens, count, size // 2)
        return heads

    def block_size(self, query: torch.Tensor, key: torch.Tensor) -> int:
        return self._lanes // (query.shape[1] // key.shape[1])

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Blocks, scale: float
    ) -> torch.Tensor:
        if query.dtype != self._dtype:  # A model's own layers may mix precisions.
            return super().attend(query, key, value, blocks, scale)
        query, key, value = self._dense(query, key, value.view(key.shape))
        output = torch.empty_like(query)
        self._call(
            "attend",
            *(query, key, value, output),
            *(blocks.bounds, blocks.rows.int(), blocks.first, blocks.stop, blocks.horizon, blocks.depth),
            *(len(query), blocks.size, key.shape[1], blocks.group, query.shape[2], float(scale)),
        )
        return output

    def _dense(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [each.to(self._dtype).contiguous() for each in tensors]

    def _call(self, name: str, *arguments: torch.Tensor | int | float | None) -> None:
        getattr(self._library, name)(torch.get_num_threads(), *map(_to_c, arguments))


def _to_c(argument: torch.Tensor | int | float | None) -> Any:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if argument is not None and not argument.is_cpu:
        raise RuntimeError(f"part of the model is on {argument.device}, and no longer on the CPU with the rest")
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


@cache
def _compile(dtype: torch.dtype, architecture: str) -> ctypes.CDLL:
    # It takes about a second. A library kept on disk might be opened by another CPU, through a shared home folder.
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        command = [COMPILER, *_FLAGS, f"-march={architecture}", str(Path(__file__).with_suffix(".c")), "-o", library]
        if dtype == torch.bfloat16:
            command.append("-DBFLOAT16")
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{COMPILER} failed: {done.stderr.strip()}")
        return ctypes.CDLL(library)
