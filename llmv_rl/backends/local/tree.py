"""Prefix sharing for models in which only attention mixes tokens: the whole prefix tree runs as one packed sequence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from ..encoding import Tokens
from .decoder import Decoder, DecoderOutput, KVState
from .kernels.choice import Heads, choose_kernels
from .kernels.plain import Blocks, Kernels, to_device
from .plan import PrefixPlan, plan_prefixes

TREE_ATTENTION = "llmv_prefix_tree"

# Each layer's keys and values, as [tokens, heads, head size].
KeyValues = dict[int, tuple[torch.Tensor, torch.Tensor]]

_HARMLESS_ATTENTION_ARGUMENTS = {"dropout", "position_ids", "cache_position", "is_causal", "return_dict"}
# Every one is tested against independent forward passes.
_LLAMA_LAYERS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText", "SmolLM3")}


def run_tree(
    decoder: Decoder, sequences: Sequence[Tokens], stems: Sequence[Tokens], start: KVState, batch_tokens: int
) -> DecoderOutput:
    """Compute each distinct token once, in passes of at most `batch_tokens`, going on from `start`.

    Between passes only the path to the next token and the `stems` are held, so memory does not grow with the job.
    """
    everything = [*sequences, *stems, *start.stems]
    plan = plan_prefixes(everything)
    reads, stem_ends, known_ends = np.split(plan.last_nodes, np.cumsum([len(sequences), len(stems)]))
    nodes = np.arange(len(plan))
    is_known = plan.leading_to(np.sort(known_ends), nodes)
    if is_known[reads].any():  # Keys and values were kept, but a read needs a hidden state.
        return run_tree(decoder, sequences, stems, KVState(), batch_tokens)
    is_in_a_stem = plan.leading_to(np.sort(stem_ends), nodes)
    positions = np.concatenate(
        [decoder.positions(everything[branch.sequence])[:, branch.shared :] for branch in plan.branches], axis=1
    )

    device, config = decoder.model.device, decoder.layers.config
    kernels = choose_kernels(device, decoder.layers.dtype, Heads.of(config))
    forward = _run_llama_layers if _has_llama_layers(decoder) else _run_the_models_layers
    read_nodes, read_of_sequence = np.unique(reads, return_inverse=True)
    store: KeyValues = dict(start.cache or {})
    held = nodes[is_known]
    to_compute = remaining = nodes[~is_known]
    hidden = []
    for fresh in np.array_split(to_compute, math.ceil(len(to_compute) / batch_tokens)):
        remaining = remaining[len(fresh) :]
        at_hand = np.union1d(held, fresh)
        retained = at_hand[is_in_a_stem[at_hand] | plan.leading_to(remaining, at_hand)]
        tree_pass = TreePass(plan, held, fresh, retained, read_nodes, store, kernels, device)
        hidden.append(forward(decoder, plan.tokens[fresh], positions[:, fresh], tree_pass))
        held = retained

    if len(store) != config.num_hidden_layers:
        raise NotImplementedError("some layers mix tokens by other means than attention")
    if forward is _run_the_models_layers and not tree_pass.had_a_window and _passes_a_window(config, plan):
        raise NotImplementedError("the window is only in the model's mask, which the tree does not get")
    states = torch.cat(hidden)[to_device(read_of_sequence, device)]
    # After the last pass no path is open, so the store holds the stems and nothing else.
    return DecoderOutput(states, _charge_tokens(to_compute, reads), KVState(list(stems), store))


class TreePass:
    """One forward pass over the `fresh` nodes of a plan, given the keys and values of the `held` ones.

    As each layer runs, its entry in `store` is replaced by that of the nodes that are `retained` for later passes.
    `read_rows` says which of the fresh nodes are among the `reads`, whose final states are wanted.
    """

    def __init__(
        self,
        plan: PrefixPlan,
        held: Tokens,
        fresh: Tokens,
        retained: Tokens,
        reads: Tokens,
        store: KeyValues,
        kernels: Kernels,
        device: torch.device,
    ) -> None:
        is_read = np.isin(fresh, reads)
        self.kernels = kernels
        self.read_rows = to_device(np.flatnonzero(is_read), device)
        self._plan = plan
        self._store = store
        self._fresh = fresh
        self._reads = fresh[is_read]
        self._keys = np.concatenate([held, fresh])
        order = np.argsort(self._keys)
        self._retained_rows = to_device(order[np.searchsorted(self._keys[order], retained)], device)
        self._blocks: dict[tuple[int, int | None], Blocks] = {}

    @property
    def had_a_window(self) -> bool:
        return any(window for _, window in self._blocks)

    def extend(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Give the held keys and values followed by the fresh ones, and store those that later passes need."""
        if layer in self._store:
            held_key, held_value = self._store[layer]
            key, value = torch.cat([held_key, key]), torch.cat([held_value, value])
        self._store[layer] = key.index_select(0, self._retained_rows), value.index_select(0, self._retained_rows)
        return key, value

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        """Let each node attend to its ancestors. `query` is that of all the fresh nodes, or of the reads alone."""
        kind = len(query), window
        if kind not in self._blocks:
            queries = self._fresh if len(query) == len(self._fresh) else self._reads
            size = self.kernels.block_size(query, key)
            heads_a_key = query.shape[1] // key.shape[1]
            self._blocks[kind] = Blocks.of(self._plan, queries, self._keys, size, window, query, heads_a_key)
        return self.kernels.attend(query, key, value, self._blocks[kind], scale)


def _charge_tokens(computed: Tokens, reads: Tokens) -> Tokens:
    """Charge each computed node to the first sequence that passes through it."""
    order = np.argsort(reads, kind="stable")
    return np.bincount(order[np.searchsorted(reads[order], computed)], minlength=len(reads))


def _passes_a_window(config: Any, plan: PrefixPlan) -> bool:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) or 0
    return "sliding_attention" in layer_types and 0 < window <= plan.depth.max()


# Any model can run its own layers, with the tree's attention in the place of its own.


def _run_the_models_layers(decoder: Decoder, tokens: Tokens, positions: Tokens, tree_pass: TreePass) -> torch.Tensor:
    config = decoder.layers.config
    # The model may be a policy's too, so its own attention is put back.
    original = config._attn_implementation
    config._attn_implementation = TREE_ATTENTION
    try:
        return decoder.forward(tokens, positions, use_cache=False, tree_pass=tree_pass)[tree_pass.read_rows]
    finally:
        config._attn_implementation = original


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree_pass: TreePass,
    scaling: float,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Attend over the tree, as one of transformers' attention functions."""
    # Such as a cap on the scores or a sink, whose effect might be too small for the self-check to see.
    unsupported = {name for name, given in others.items() if given is not None and given is not False}
    unsupported -= _HARMLESS_ATTENTION_ARGUMENTS
    if unsupported or attention_mask is not None:
        raise NotImplementedError(f"the tree's attention takes no {', '.join(sorted(unsupported)) or 'mask'}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if (query.shape[1], *key.shape[1:]) != Heads.of(module.config) or value.shape != key.shape:
        raise NotImplementedError("the kernels were checked for other heads")
    key, value = tree_pass.extend(module.layer_idx, key, value)
    return tree_pass.attend(query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(TREE_ATTENTION, tree_attention)


# Llama-shaped layers run straight from their weights, in fewer and larger steps than their own forward takes.


def _has_llama_layers(decoder: Decoder) -> bool:
    """Not so with experts, quantised weights or merged adapters. A trainer may change the answer between calls."""
    stack = decoder.layers
    dtype = stack.get_input_embeddings().weight.dtype
    return getattr(stack.config, "hidden_act", None) == "silu" and all(
        type(layer).__name__ in _LLAMA_LAYERS
        and type(layer).__module__.startswith("transformers.")
        and all(_is_plain_linear(projection, dtype) for projection in _projections(layer))
        and all("variance_epsilon" in vars(norm) for norm in _norms(layer))
        for layer in stack.layers
    )


def _run_llama_layers(decoder: Decoder, tokens: Tokens, positions: Tokens, tree_pass: TreePass) -> torch.Tensor:
    stack, kernels = decoder.layers, tree_pass.kernels
    states, frame_rows, deep_features = decoder.embed(tokens)
    angles = stack.rotary_emb(states, decoder.position_ids(positions))
    cos, sin = (table[0].chunk(2, dim=-1)[0].contiguous() for table in angles)
    layers = stack.layers[: stack.config.num_hidden_layers]
    for index, layer in enumerate(layers):
        attention = layer.self_attn
        to_query, to_key, to_value, to_output, gate, up, down = _projections(layer)
        heads = -1, attention.head_dim
        rotates = getattr(attention, "use_rope", True)  # Every fourth layer of SmolLM3 has no positions.
        is_last = index == len(layers) - 1

        normed = kernels.normalize(states, layer.input_layernorm)
        key = kernels.project(normed, to_key).unflatten(1, heads)
        value = kernels.project(normed, to_value).unflatten(1, heads)
        if rotates:
            key = kernels.rotate(key, getattr(attention, "k_norm", None), cos, sin)
        key, value = tree_pass.extend(index, key, value)
        if is_last:  # Nothing follows, so the other tokens were needed only for their keys and values.
            states, normed, cos, sin = (tensor[tree_pass.read_rows] for tensor in (states, normed, cos, sin))
            if not len(states):
                return states
        query = kernels.project(normed, to_query).unflatten(1, heads)
        if rotates:
            query = kernels.rotate(query, getattr(attention, "q_norm", None), cos, sin)
        attended = tree_pass.attend(query, key, value, attention.scaling, _window(attention))
        states = kernels.add_projection(states, attended.flatten(1), to_output)

        normed = kernels.normalize(states, layer.post_attention_layernorm)
        gated = kernels.gate(kernels.project(normed, gate), kernels.project(normed, up))
        states = kernels.add_projection(states, gated, down)
        if index < len(deep_features) and not is_last:  # A read is never a frame's token.
            states.index_add_(0, frame_rows, deep_features[index])
    return stack.norm(states)


def _projections(layer: Any) -> list[Any]:
    """Give query, key, value, output, gate, up and down, from under any adapter, since adapters are off for scoring."""
    attention, mlp = layer.self_attn, layer.mlp
    wrapped = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    wrapped += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    return [each.get_base_layer() if "base_layer" in each._modules and not each.merged else each for each in wrapped]


def _norms(layer: Any) -> list[Any]:
    of_heads = [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
    return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads]


def _window(attention: Any) -> int | None:
    if attention.config.model_type == "mistral":
        return attention.config.sliding_window
    return getattr(attention, "sliding_window", None)


def _is_plain_linear(projection: object, dtype: torch.dtype) -> bool:
    if type(projection) is not torch.nn.Linear:
        return False
    return type(projection.weight) is torch.nn.Parameter and projection.weight.dtype == dtype
