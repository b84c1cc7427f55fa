"""Which keys each block of queries needs, so that a token pays for little more than its own ancestors."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from .plan import PrefixPlan, Tokens


@dataclass(frozen=True)
class Blocks:
    """Queries in runs of `size`. Neighbours in depth-first order share most ancestors, so a run needs few keys.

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

    @classmethod
    def of(
        cls, plan: PrefixPlan, queries: Tokens, keys: Tokens, size: int, window: int | None, like: torch.Tensor
    ) -> "Blocks":
        """`queries` are sorted nodes, and `keys` has the node of each row of the keys."""
        columns = np.stack([*plan.seen_by(queries, keys), plan.depth[keys]]).astype(np.int32)
        first, stop, key_depth = torch.from_numpy(columns).to(like.device)
        starts = torch.arange(0, len(queries), size, device=like.device)[:, None]
        needed = (first < stop) & (first < starts + size) & (starts < stop)
        bounds = torch.nn.functional.pad(needed.sum(1).cumsum(0), (1, 0)).int()
        rows = needed.nonzero()[:, 1].int()
        horizon = None if window is None else key_depth[rows] + window
        depth = torch.from_numpy(plan.depth[queries].astype(np.int32)).to(like.device)
        return cls(size, bounds, rows, first[rows], stop[rows], horizon, depth, like.dtype)

    @cached_property
    def masked(self) -> list[tuple[slice, torch.Tensor, torch.Tensor]]:
        """For each block its queries, the rows of its keys, and an additive [queries, keys] mask."""
        masked = []
        for index, (start, end) in enumerate(pairwise(self.bounds.tolist())):
            span = slice(index * self.size, min((index + 1) * self.size, len(self.depth)))
            queries = torch.arange(span.start, span.stop, device=self.rows.device)[:, None]
            hidden = (queries < self.first[start:end]) | (queries >= self.stop[start:end])
            if self.horizon is not None:
                hidden |= self.depth[span, None] >= self.horizon[start:end]
            mask = torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, -torch.inf)
            masked.append((span, self.rows[start:end], mask))
        return masked
