"""The prefix plan: token sequences as one tree, in depth-first order. Pure NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..encoding import Tokens, common_prefix


class Branch(NamedTuple):
    """The nodes from `start` on are `sequences[sequence][shared:]`; what precedes them is already in the tree."""

    sequence: int
    shared: int
    start: int


@dataclass(frozen=True)
class PrefixPlan:
    """One node for each distinct prefix. Node k is node q or an ancestor of it iff `k <= q < subtree_end[k]`."""

    tokens: Tokens
    depth: Tokens
    subtree_end: Tokens
    last_nodes: Tokens
    branches: tuple[Branch, ...]

    def __len__(self) -> int:
        return len(self.tokens)

    def sees(self, queries: Tokens, keys: Tokens) -> NDArray[np.bool_]:
        """Give a [queries, keys] mask of which node may attend to which."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.subtree_end[keys])

    def seen_by(self, queries: Tokens, keys: Tokens) -> tuple[Tokens, Tokens]:
        """For each key, give where the run of the sorted `queries` that may attend to it starts and stops."""
        return np.searchsorted(queries, keys), np.searchsorted(queries, self.subtree_end[keys])

    def leading_to(self, targets: Tokens, among: Tokens) -> NDArray[np.bool_]:
        """Say which nodes of `among` lie on the path to one of the sorted `targets`."""
        starts, stops = self.seen_by(targets, among)
        return starts < stops


def plan_prefixes(sequences: Sequence[Tokens]) -> PrefixPlan:
    """Merge non-empty sequences into a tree. Nodes keep their relative order when further sequences are merged in."""
    branches = []
    last_nodes = np.empty(len(sequences), dtype=np.int64)
    closed: list[tuple[Tokens, int]] = []
    path = previous = np.empty(0, dtype=np.int64)
    size = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        if shared < len(sequence):
            branches.append(Branch(index, shared, size))
            closed.append((path[shared:].copy(), size))
            path = np.concatenate([path[:shared], size + np.arange(len(sequence) - shared)])
            size += len(sequence) - shared
        last_nodes[index] = path[-1]
        previous = sequence
    subtree_end = np.full(size, size)
    for nodes, end in closed:
        subtree_end[nodes] = end
    return PrefixPlan(
        tokens=np.concatenate([sequences[branch.sequence][branch.shared :] for branch in branches]),
        depth=np.concatenate([np.arange(branch.shared, len(sequences[branch.sequence])) for branch in branches]),
        subtree_end=subtree_end,
        last_nodes=last_nodes,
        branches=tuple(branches),
    )
