"""Prefix sharing for hybrid models, whose recurrent layers ignore a mask: copy the cache at each fork."""

import copy
import inspect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from ..encoding import Tokens, common_prefix
from .decoder import Decoder, DecoderOutput, KVState


class _Subtree(NamedTuple):
    """The indices of sequences that share their first `depth` tokens, and the model's cache after those."""

    members: list[int]
    depth: int
    cache: DynamicCache


def run_forks(
    decoder: Decoder, sequences: Sequence[Tokens], stems: Sequence[Tokens], start: KVState, batch_tokens: int
) -> DecoderOutput:
    """Walk the prefix tree depth first from `start`, with one forward pass for each unbranched run of tokens."""
    # transformers renamed this argument, and would take the wrong name silently through **kwargs.
    cache_name = "cache" if "cache" in inspect.signature(decoder.layers.forward).parameters else "past_key_values"
    everything = [*sequences, *stems]
    hidden: dict[int, torch.Tensor] = {}
    stem_caches: dict[int, DynamicCache] = {}
    computed_tokens = np.zeros(len(sequences), dtype=np.int64)
    stack = _roots(decoder, everything, len(sequences), start)
    while stack:
        members, depth, cache = stack.pop()
        longest = max(members, key=lambda member: len(everything[member]))
        tokens = everything[longest]
        fork = min(common_prefix(tokens, everything[member]) for member in members)
        if fork > depth:
            cache = copy.deepcopy(cache)
            positions = decoder.positions(tokens)
            for first in range(depth, fork, batch_tokens):
                span = slice(first, min(first + batch_tokens, fork))
                states = decoder.forward(tokens[span], positions[:, span], use_cache=True, **{cache_name: cache})
            computed_tokens[longest if longest < len(sequences) else 0] += fork - depth

        children: dict[int, list[int]] = {}
        for member in members:
            if len(everything[member]) > fork:
                children.setdefault(int(everything[member][fork]), []).append(member)
            elif member < len(sequences):
                hidden[member] = states[-1].clone()
            else:
                stem_caches[member] = cache
        # The largest subtree goes last, when its parent's cache has no other use: few caches are alive at once.
        stack += [_Subtree(child, fork, cache) for child in sorted(children.values(), key=len, reverse=True)]

    kv_state = KVState([everything[member] for member in stem_caches], list(stem_caches.values()))
    return DecoderOutput(torch.stack([hidden[index] for index in range(len(sequences))]), computed_tokens, kv_state)


def _roots(decoder: Decoder, everything: Sequence[Tokens], reads: int, start: KVState) -> list[_Subtree]:
    """Start each sequence from the longest kept stem that it continues. A recurrent state cannot be rewound."""
    kept = sorted(zip(start.stems, start.cache or [], strict=True), key=lambda pair: len(pair[0]))
    kept.insert(0, (np.empty(0, dtype=np.int64), DynamicCache(config=decoder.layers.config)))
    roots: dict[int, _Subtree] = {}
    for index, sequence in enumerate(everything):
        usable = sequence[:-1] if index < reads else sequence  # A read needs its last token computed anew.
        best = max(i for i, (stem, _) in enumerate(kept) if common_prefix(stem, usable) == len(stem))
        stem, cache = kept[best]
        roots.setdefault(best, _Subtree([], len(stem), cache)).members.append(index)
    return list(roots.values())
