"""A model's language layers, run on token ids that may stand for frames, and the head that reads scores from them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from ..encoding import Tokens
from .frames import FrameTable
from .kernels.plain import to_device

_ROWS_OF_LOGITS_AT_ONCE = 256


@dataclass(frozen=True)
class KVState:
    """Token sequences that stay computed, and their keys and values in the form that the strategy gave them."""

    stems: list[Tokens] = field(default_factory=list)
    cache: Any = None


@dataclass(frozen=True)
class DecoderOutput:
    """For each sequence its last hidden state, and how many tokens were first computed for it."""

    hidden: torch.Tensor
    computed_tokens: Tokens
    kv_state: KVState


@dataclass
class Decoder:
    """A transformers model without its output layer. `frames` is `None` for as long as it has met only text."""

    model: Any
    frames: FrameTable | None = None

    @property
    def layers(self) -> Any:
        return self.model.get_decoder()

    def positions(self, sequence: Tokens) -> Tokens:
        return np.arange(len(sequence))[None] if self.frames is None else self.frames.positions(sequence)

    def position_ids(self, positions: Tokens) -> torch.Tensor:
        ids = to_device(positions, self.model.device)
        return ids if len(ids) == 1 else ids[:, None]

    def embed(self, tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        """Give each token's embedding, the rows that are frames', and what the first layers add to those rows."""
        ids = to_device(tokens, self.model.device)
        embeddings = self.layers.get_input_embeddings()(ids.clamp(min=0))
        frame_rows = to_device(np.flatnonzero(tokens < 0), ids.device)
        if self.frames is None or not len(frame_rows):
            return embeddings, frame_rows, []
        features = self.frames.features(tokens[tokens < 0]).to(embeddings.dtype)
        embeddings[frame_rows] = features[0]
        return embeddings, frame_rows, list(features[1:])

    def forward(self, tokens: Tokens, positions: Tokens, **arguments: object) -> torch.Tensor:
        """Give the final hidden state of each token, from the model's own layers."""
        embeddings, _, deep_features = self.embed(tokens)
        if deep_features:
            is_frame = torch.from_numpy(tokens < 0).to(embeddings.device)
            arguments |= {"visual_pos_masks": is_frame[None], "deepstack_visual_embeds": deep_features}
        output = self.layers(inputs_embeds=embeddings[None], position_ids=self.position_ids(positions), **arguments)
        return output.last_hidden_state[0]


class ScoreHead:
    """Turns hidden states or logits into the log-probability of each score, over the whole vocabulary."""

    def __init__(self, score_ids: Sequence[Sequence[int]]) -> None:
        self._ids = np.concatenate(score_ids)
        self._spellings_a_score = [len(ids) for ids in score_ids]

    def from_hidden(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        """Give [prompts, spellings] log-probabilities, on the device."""
        ids = to_device(self._ids, hidden.device)
        output_layer = model.get_output_embeddings()
        weight = output_layer.weight[ids].float()
        bias = None if getattr(output_layer, "bias", None) is None else output_layer.bias[ids].float()
        rows = []
        for states in hidden.split(_ROWS_OF_LOGITS_AT_ONCE):
            logits = output_layer(states).float()
            # bfloat16 rounds a logit near 20 to an eighth, so the logits that decide the score are done in float32.
            logits.index_copy_(1, ids, linear(states.float(), weight, bias))
            rows.append(self.from_logits(scale_logits(model, logits)))
        return torch.cat(rows)

    def from_logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(dim=1)[:, to_device(self._ids, logits.device)]

    def sum_spellings(self, by_spelling: torch.Tensor) -> torch.Tensor:
        """Give [prompts, scores] log-probabilities. This waits for the device."""
        by_score = by_spelling.cpu().double().split(self._spellings_a_score, dim=1)
        return torch.stack([spellings.logsumexp(dim=1) for spellings in by_score], dim=1)


def scale_logits(model: Any, logits: torch.Tensor) -> torch.Tensor:
    """Do what Granite, Cohere and Gemma 2 do after their output layer. A model that does more fails the self-check."""
    config = model.config.get_text_config()
    factor = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if factor != 1:
        logits = logits * factor
    cap = getattr(config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits


def plain_logits(model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Give the next token's logits after one prompt, from the model's own forward pass."""
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    # The class's method, because a trainer may have wrapped the instance's in autocast or a fused loss.
    forward = model.forward if hasattr(model, "_hf_hook") else type(model).forward.__get__(model)
    return forward(**on_device, use_cache=False, **last_only).logits[0, -1].float()
