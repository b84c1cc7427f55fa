"""From the last hidden states or logits to the probability of each score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear

_ROWS_AT_ONCE = 256


class ScoreHead:
    """Gives [prompts, scores] log-probabilities over the whole vocabulary, with the spellings of a score summed."""

    def __init__(self, spellings: Sequence[Sequence[int]]) -> None:
        self._ids = [token for tokens in spellings for token in tokens]
        self._sizes = [len(tokens) for tokens in spellings]

    def from_hidden(self, output_layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = output_layer.weight[self._ids].float(), getattr(output_layer, "bias", None)
        bias = None if bias is None else bias[self._ids].float()
        rows = []
        for states in hidden.split(_ROWS_AT_ONCE):
            logits = output_layer(states).float()
            # bfloat16 rounds a logit near 20 to an eighth, so the rows that decide the score are done in float32.
            logits[:, self._ids] = linear(states.float(), weight, bias)
            rows.append(self.from_logits(logits))
        return torch.cat(rows)

    def from_logits(self, logits: torch.Tensor) -> torch.Tensor:
        spelled = logits.log_softmax(dim=1)[:, self._ids].cpu().double()
        return torch.stack([each.logsumexp(dim=1) for each in spelled.split(self._sizes, dim=1)], dim=1)
