"""The steps between a layer's matrix products as one CUDA kernel each."""

import math
from typing import Any

import torch
import triton  # type: ignore
import triton.language as tl  # type: ignore

from .plain import Blocks, Kernels

_GATED_AT_ONCE = 4096


class TritonKernels(Kernels):
    def gate(self, gates: torch.Tensor, ups: torch.Tensor) -> torch.Tensor:
        count = gates.numel()
        with torch.cuda.device_of(gates):
            _gate_kernel[(triton.cdiv(count, _GATED_AT_ONCE),)](gates, ups, count, _GATED_AT_ONCE, num_warps=8)
        return gates

    def rotate(self, heads: torch.Tensor, norm: Any, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        tokens, count, size = heads.shape
        weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
        shape = count, size // 2, triton.next_power_of_2(count), triton.next_power_of_2(size // 2)
        with torch.cuda.device_of(heads):
            _rotate_kernel[(tokens,)](heads, weight, cos, sin, epsilon, *shape)
        return heads

    def block_size(self, query: torch.Tensor, key: torch.Tensor) -> int:
        return _tile(query, key)[0] // (query.shape[1] // key.shape[1])

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Blocks, scale: float
    ) -> torch.Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        (tokens, heads, size), key_heads = query.shape, key.shape[1]
        lanes, keys_at_once, warps, stages = _tile(query, key)
        output = torch.empty_like(query)
        with torch.cuda.device_of(query):
            _attend_kernel[(len(blocks.bounds) - 1, key_heads)](
                *(query, key, value, output),
                *(blocks.bounds, blocks.rows, blocks.first, blocks.stop, blocks.horizon, blocks.depth),
                *(tokens, scale * math.log2(math.e), key_heads, heads // key_heads, size),
                *(max(16, triton.next_power_of_2(size)), lanes, keys_at_once),
                num_warps=warps,
                num_stages=stages,
            )
        return output


def _tile(query: torch.Tensor, key: torch.Tensor) -> tuple[int, int, int, int]:
    """Query rows and keys at once, warps and pipeline stages, within the 99 KB of shared memory of any GPU."""
    small = query.dtype == torch.float32 or query.shape[2] > 128
    lanes, keys_at_once, warps, stages = (32, 16, 4, 2) if small else (64, 64, 4, 3)
    return max(lanes, triton.next_power_of_2(query.shape[1] // key.shape[1])), keys_at_once, warps, stages


@triton.jit
def _gate_kernel(gates: tl.tensor, ups: tl.tensor, count: tl.tensor, at_once: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)
    gate = tl.load(gates + at, at < count).to(tl.float32)
    up = tl.load(ups + at, at < count).to(tl.float32)
    tl.store(gates + at, gate * tl.sigmoid(gate) * up, at < count)


@triton.jit
def _rotate_kernel(
    states: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_half)[None, :]
    at, live = states + (token * heads + head) * 2 * half + column, (head < heads) & (column < half)
    low, high = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + half, live, 0.0).to(tl.float32)
    if weights is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * half) + epsilon)
        low *= factor * tl.load(weights + column, column < half).to(tl.float32)
        high *= factor * tl.load(weights + half + column, column < half).to(tl.float32)
    cos = tl.load(cosines + token * half + column, column < half).to(tl.float32)
    sin = tl.load(sines + token * half + column, column < half).to(tl.float32)
    tl.store(at, low * cos - high * sin, live)
    tl.store(at + half, high * cos + low * sin, live)


@triton.jit(do_not_specialize=["tokens"])
def _attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    horizons: tl.tensor,
    depths: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    lanes: tl.constexpr,
    keys_at_once: tl.constexpr,
) -> None:
    """A running softmax over one block's keys, for all the query heads that share one key head."""
    block, key_head = tl.program_id(0), tl.program_id(1)
    lane, column = tl.arange(0, lanes), tl.arange(0, padded_size)[None, :]
    token = block * (lanes // group) + lane // group
    live = (lane < lanes // group * group) & (token < tokens)
    query_at = ((token.to(tl.int64) * key_heads + key_head) * group + lane % group)[:, None] * size + column
    query = tl.load(queries + query_at, live[:, None] & (column < size), 0.0)
    depth = tl.load(depths + token, live, 0)
    # Finite, so that a query which sees none of the first keys gets weights of 0 and not NaN.
    peak = tl.full([lanes], -1e30, tl.float32)
    total = tl.zeros([lanes], tl.float32)
    mixed = tl.zeros([lanes, padded_size], tl.float32)
    end = tl.load(bounds + block + 1)
    for start in range(tl.load(bounds + block), end, keys_at_once):
        # Entries past the end repeat the last key, and no query sees them.
        entry = start + tl.arange(0, keys_at_once)
        within = tl.minimum(entry, end - 1)
        key_at = (tl.load(rows + within).to(tl.int64) * key_heads + key_head)[:, None] * size + column
        key = tl.load(keys + key_at, column < size, 0.0)
        first, stop = tl.load(firsts + within), tl.where(entry < end, tl.load(stops + within), 0)
        visible = (first[None, :] <= token[:, None]) & (token[:, None] < stop[None, :])
        if horizons is not None:
            visible &= depth[:, None] < tl.load(horizons + within)[None, :]
        logits = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = tl.load(values + key_at, column < size, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(outputs + query_at, mixed / total[:, None], live[:, None] & (column < size))
