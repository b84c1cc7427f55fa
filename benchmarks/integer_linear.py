"""A judge's linear layers in 16-bit integers, so that a study of a 3B model fits on two cores without bfloat16.

Each row of the weights and of the input is scaled to a fixed length. The product of two such lengths fits in 32
bits, so by Cauchy-Schwarz no sum overflows, and rounding costs less than it does in bfloat16.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from llmv_rl.backends.local import sharing

ROWS, NORM = 6, 32767.0


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder) / "integer_linear.so"
        subprocess.run(
            ["cc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True
        )
        return ctypes.CDLL(str(built))


def _call(name: str, *arguments: torch.Tensor | int | float) -> None:
    kinds: dict[type, Any] = {int: ctypes.c_long, float: ctypes.c_float}
    given = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else kinds[type(a)](a) for a in arguments]
    getattr(_library(), name)(*given)


def _packed(rows: torch.Tensor, tile: int) -> tuple[torch.Tensor, torch.Tensor]:
    count, width = rows.shape
    packed, scales = torch.empty(-(-count // tile) * tile, width, dtype=torch.int16), torch.empty(count)
    _call("pack", rows.float().contiguous(), count, width, tile, NORM, packed, scales)
    return packed, scales


class IntegerLinear(torch.nn.Module):
    packed: torch.Tensor
    scales: torch.Tensor

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        columns = _library().columns()
        if linear.bias is not None or linear.in_features % 8 or linear.out_features % columns:
            raise ValueError(f"{linear} has a bias, or a shape that the tiles do not cover")
        self.packed, self.scales = _packed(linear.weight.detach(), columns)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        rows = states.reshape(-1, states.shape[-1])
        result = torch.empty(len(rows), len(self.scales))
        _call("multiply", *_packed(rows, ROWS), len(rows), self.packed, self.scales, *self.packed.shape, result)
        return result.view(*states.shape[:-1], -1)


def in_integers(model: Any) -> Any:
    """`model` with integer layers in its blocks, and everything else in float32."""
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, IntegerLinear(child))
    return model.float().eval()


def load_in_integers(name: str) -> Any:
    sharing.FLOAT32_TOLERANCE = sharing.TF32_TOLERANCE  # These layers round about as TF32 does.
    return in_integers(AutoModelForCausalLM.from_pretrained(name, dtype="auto"))
