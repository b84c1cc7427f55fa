"""The steps of a decoder layer in plain PyTorch, which is also the interface of the faster kernels."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from ...encoding import Tokens
from ..plan import PrefixPlan


def has_bfloat16_without_amx() -> bool:
    """In practice, AMD's Zen 4 or later."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


# From this size oneDNN's float32 products are 1.2 to 1.7 times as fast as MKL's, on AMD EPYCs.
# On a Skylake Xeon they are up to a quarter slower below the larger size, and about as fast or faster from it.
LARGE_WEIGHT = 256 * 256 if has_bfloat16_without_amx() else 2048 * 2048
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def to_device(array: NDArray[np.integer], device: torch.device) -> torch.Tensor:
    """Copy an array to the device without waiting for its queued work, so the host can prepare the next pass."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Blocks:
    """Which keys each block of `size` queries needs, so that a token pays for little more than its own ancestors.

    Neighbours in depth-first order share most ancestors, so a block needs few keys.

    Block b reads the keys `rows[bounds[b]:bounds[b + 1]]`. The key at `rows[e]` is visible to the queries from
    `first[e]` up to `stop[e]` that are shallower than `horizon[e]`, which is where a sliding window drops it.
    """

    size: int
    bounds: torch.Tensor
    rows: torch.Tensor
    first: torch.Tensor
    stop: torch.Tensor
    horizon: torch.Tensor | None
    depth: torch.Tensor
    dtype: torch.dtype
    group: int

    @classmethod
    def of(
        cls,
        plan: PrefixPlan,
        queries: Tokens,
        keys: Tokens,
        size: int,
        window: int | None,
        like: torch.Tensor,
        group: int,
    ) -> "Blocks":
        """Find the blocks of a pass. `queries` are sorted nodes, and `keys` has the node of each row of the keys.

        `group` query heads share each key head.
        """
        starts, stops = plan.seen_by(queries, keys)
        # A key has one entry for each of a run of blocks. They are counted here, so as not to wait for the device.
        counts = np.where(starts < stops, (stops - 1) // size - starts // size + 1, 0)
        entries = int(counts.sum())
        entry_to_block = starts // size - (counts.cumsum() - counts)
        columns = np.stack([starts, stops, plan.depth[keys], counts, entry_to_block]).astype(np.int32)
        first, stop, key_depth, repeats, shift = to_device(columns, like.device)
        rows = torch.repeat_interleave(repeats, output_size=entries)
        block, order = (shift[rows] + torch.arange(entries, device=like.device)).sort(stable=True)
        blocks = math.ceil(len(queries) / size)
        bounds = torch.searchsorted(block, torch.arange(blocks + 1, device=like.device)).int()
        rows = rows[order]
        horizon = None if window is None else key_depth[rows] + window
        depth = to_device(plan.depth[queries].astype(np.int32), like.device)
        return cls(size, bounds, rows, first[rows], stop[rows], horizon, depth, like.dtype, group)

    @classmethod
    def unmasked(cls, count: int, size: int, dtype: torch.dtype) -> "Blocks":
        """On a CPU, `count` queries that each see all of `count` keys, with a key head for each query head."""
        blocks = math.ceil(count / size)
        indices = torch.arange(count, dtype=torch.int32, device="cpu")
        bounds = torch.arange(blocks + 1, dtype=torch.int32, device="cpu") * count
        rows = indices.repeat(blocks)
        return cls(size, bounds, rows, torch.zeros_like(rows), torch.full_like(rows, count), None, indices, dtype, 1)

    @cached_property
    def masked(self) -> list[tuple[slice, torch.Tensor, torch.Tensor]]:
        """For each block its queries, the rows of its keys, and an additive [queries x group, keys] mask."""
        masked = []
        for index, (start, end) in enumerate(pairwise(self.bounds.tolist())):
            span = slice(index * self.size, min((index + 1) * self.size, len(self.depth)))
            queries = torch.arange(span.start, span.stop, device=self.rows.device)[:, None]
            hidden = (queries < self.first[start:end]) | (queries >= self.stop[start:end])
            if self.horizon is not None:
                hidden |= self.depth[span, None] >= self.horizon[start:end]
            mask = torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, -torch.inf)
            masked.append((span, self.rows[start:end], mask.repeat_interleave(self.group, dim=0)))
        return masked


class Kernels:
    """States are [tokens, width]; queries, keys and values are [tokens, heads, head size].

    A step may overwrite its first argument, and never a weight.
    """

    def project(self, states: torch.Tensor, layer: Any) -> torch.Tensor:
        if _suits_onednn(layer.weight):
            return torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")
        return linear(states, layer.weight, layer.bias)

    def add_projection(self, residual: torch.Tensor, states: torch.Tensor, layer: Any) -> torch.Tensor:
        if _suits_onednn(layer.weight):
            return residual.add_(self.project(states, layer))
        residual.addmm_(states, layer.weight.T)
        return residual if layer.bias is None else residual.add_(layer.bias)

    def gate(self, gates: torch.Tensor, ups: torch.Tensor) -> torch.Tensor:
        return silu(gates, inplace=True).mul_(ups)

    def normalize(self, states: torch.Tensor, norm: Any) -> torch.Tensor:
        """Apply an RMS norm, leaving `states` as they are."""
        return rms_norm(states, norm.weight.shape, norm.weight.to(states.dtype), norm.variance_epsilon)

    def rotate(self, heads: torch.Tensor, norm: Any, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Apply each head's norm, if any, and the rotary embedding. `cos` and `sin` are [tokens, head size / 2]."""
        heads = heads if norm is None else self.normalize(heads, norm)
        low, high = heads.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)], dim=-1)

    def block_size(self, query: torch.Tensor, key: torch.Tensor) -> int:
        return 128

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Blocks, scale: float
    ) -> torch.Tensor:
        # The query heads that share a key head go in as more rows of one head, which makes the products larger.
        grouped = query.unflatten(1, (key.shape[1], -1))
        output = torch.empty_like(grouped, memory_format=torch.contiguous_format)
        for span, rows, mask in blocks.masked:
            queries = grouped[span].transpose(0, 1).flatten(1, 2)
            keys, values = (each.index_select(0, rows).transpose(0, 1) for each in (key, value))
            attended = scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=scale)
            output[span] = attended[0].unflatten(1, (-1, blocks.group)).transpose(0, 1)
        return output.flatten(1, 2)


def _suits_onednn(weight: torch.Tensor) -> bool:
    return _HAS_BOTH and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LARGE_WEIGHT
