"""Attention over a prefix tree, in which each token pays for little more than its own ancestors."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .plan import PrefixPlan, Tokens

TREE_ATTENTION = "llmv_prefix_tree"
BLOCK_QUERIES = 128
MAX_GATHERED_KEYS = 262_144

KeyValues = dict[int, tuple[torch.Tensor, torch.Tensor]]


class TreePass:
    """One forward pass over the `fresh` nodes of a plan, given the keys and values of the `held` ones.

    As each layer runs, its entry in `store` is replaced by that of the nodes to `retain` for later passes.
    """

    def __init__(
        self, plan: PrefixPlan, held: Tokens, fresh: Tokens, retain: Tokens, store: KeyValues, device: torch.device
    ) -> None:
        self.plan, self.fresh, self.store, self.device = plan, fresh, store, device
        nodes = np.concatenate([held, fresh])
        self.rows = np.argsort(nodes)
        self.nodes = nodes[self.rows]
        self.retained_rows = self._tensor(self.rows[np.searchsorted(self.nodes, retain)])
        self._masked_blocks: dict[int | None, list[tuple[slice, torch.Tensor, torch.Tensor]]] = {}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """All tensors are [tokens, heads, head size]."""
        if layer in self.store:
            key, value = torch.cat([self.store[layer][0], key]), torch.cat([self.store[layer][1], value])
        self.store[layer] = key[self.retained_rows], value[self.retained_rows]
        attend = self._attend_in_chains if _has_flash_kernel(query) else self._attend_in_blocks
        return attend(query, key, value, scale, window)

    def _attend_in_blocks(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """Neighbours in depth-first order share most ancestors, so a block's masked keys are few."""
        if window not in self._masked_blocks:
            starts = range(0, len(self.fresh), BLOCK_QUERIES)
            self._masked_blocks[window] = [
                self._block(slice(s, s + BLOCK_QUERIES), window, query.dtype) for s in starts
            ]
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for block, rows, mask in self._masked_blocks[window]:
            inputs = (query[block], key.index_select(0, rows), value.index_select(0, rows))
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in inputs)
            attended = scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
            output[block] = attended[0].transpose(0, 1)
        return output

    def _block(self, block: slice, window: int | None, dtype: torch.dtype) -> tuple[slice, torch.Tensor, torch.Tensor]:
        queries = self.fresh[block]
        needed = self.plan.leading_to(queries, self.nodes)
        keys = self.nodes[needed]
        visible = self.plan.sees(queries, keys)
        if window is not None:
            visible &= self.plan.depth[queries, None] - self.plan.depth[keys] < window
        mask = torch.zeros(visible.shape, dtype=dtype, device=self.device)
        return block, self._tensor(self.rows[needed]), mask.masked_fill_(self._tensor(~visible), -torch.inf)

    def _attend_in_chains(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """Each unbranched run of tokens is a causal suffix of its path: variable-length FlashAttention."""
        outputs = [
            torch.ops.aten._flash_attention_forward(
                *(query[span], key.index_select(0, rows), value.index_select(0, rows), *layout),
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                scale=scale,
                **({} if window is None else {"window_size_left": window - 1, "window_size_right": 0}),
            )[0]
            for span, rows, layout in self._chains
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @cached_property
    def _chains(self) -> list[tuple[slice, torch.Tensor, tuple[Any, ...]]]:
        fresh, plan = self.fresh, self.plan
        continues = (fresh[1:] < plan.subtree_end[fresh[:-1]]) & (np.diff(plan.depth[fresh]) == 1)
        bounds = np.concatenate([[0], np.flatnonzero(~continues) + 1, [len(fresh)]])
        ends = plan.subtree_end[self.nodes]
        paths = [self.rows[(self.nodes <= last) & (last < ends)] for last in fresh[bounds[1:] - 1]]
        key_bounds = np.cumsum([0, *map(len, paths)])
        _, firsts = np.unique(key_bounds[:-1] // MAX_GATHERED_KEYS, return_index=True)
        calls = []
        for first, stop in zip(firsts, [*firsts[1:], len(paths)], strict=True):
            offsets = [each[first : stop + 1] - each[first] for each in (bounds, key_bounds)]
            layout = (*(self._tensor(o.astype(np.int32)) for o in offsets), *(int(np.diff(o).max()) for o in offsets))
            calls.append((slice(bounds[first], bounds[stop]), self._tensor(np.concatenate(paths[first:stop])), layout))
        return calls

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def _has_flash_kernel(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree_pass: TreePass,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return tree_pass.attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
