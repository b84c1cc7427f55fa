"""A model's language layers, run on token ids that may stand for frames."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .plan import Tokens

if TYPE_CHECKING:
    from .frames import FrameTable


@dataclass
class Decoder:
    """`frames` is `None` where there are none, so that text needs no vision libraries."""

    model: Any
    frames: "FrameTable | None" = None

    @property
    def layers(self) -> Any:
        return self.model.get_decoder()

    def positions(self, sequence: Tokens) -> Tokens:
        return np.arange(len(sequence))[None] if self.frames is None else self.frames.positions(sequence)

    def __call__(self, tokens: Tokens, positions: Tokens, **arguments: Any) -> torch.Tensor:
        """The final hidden state of each token."""
        ids = torch.from_numpy(tokens).to(self.model.device)
        embeddings = self.layers.get_input_embeddings()(ids.clamp(min=0))
        if self.frames is not None and (tokens < 0).any():
            features, *deeper = self.frames.features(tokens[tokens < 0]).to(embeddings.dtype)
            embeddings[ids < 0] = features
            if deeper:
                arguments |= {"visual_pos_masks": (ids < 0)[None], "deepstack_visual_embeds": deeper}
        position_ids = torch.from_numpy(np.ascontiguousarray(positions)).to(ids.device)
        position_ids = position_ids if len(position_ids) == 1 else position_ids[:, None]
        return self.layers(inputs_embeds=embeddings[None], position_ids=position_ids, **arguments).last_hidden_state[0]


@dataclass(frozen=True)
class Memory:
    """The stems that an engine kept, and its own state for them."""

    stems: list[Tokens] = field(default_factory=list)
    state: Any = None


@dataclass(frozen=True)
class Computed:
    """For each sequence, its last hidden state and how many tokens were first computed for it."""

    hidden: torch.Tensor
    tokens: Tokens
    memory: Memory
