"""A padded batch of token ids goes in, and each step's values come out as tensors of its shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import needs_extra
from .decoding import decode, decodes_to
from .template import ChatTemplate

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TokenRewards:
    """Tensors of shape [completions, tokens]. Both kinds of value are 0 where `mask` is false.

    `rewards` has each step's reward on its last token, for a trainer that computes its own returns. `advantages`
    has each step's advantage within its group on all of its tokens. `mask` is false on padding and tool results.
    """

    rewards: "torch.Tensor"
    advantages: "torch.Tensor"
    mask: "torch.Tensor"


@dataclass(frozen=True)
class StepValues:
    """For each step of one completion: how many tokens the policy wrote, its reward and its advantage."""

    token_counts: Sequence[int]
    rewards: NDArray[np.float64]
    advantages: NDArray[np.float64]


class TokenBatch:
    """`ids` has each completion's tokens without padding, and `own` says which of them the policy wrote."""

    def __init__(self, completion_ids: Any, tokenizer: Any, mask: Any, tool_mask: Any) -> None:
        if not (hasattr(tokenizer, "decode") or hasattr(getattr(tokenizer, "tokenizer", None), "decode")):
            raise ValueError(f"tokenizer must be the policy's tokenizer or processor, not {tokenizer!r:.80}")
        self.template = ChatTemplate.of(tokenizer)
        rows = _rows("completion_ids", completion_ids)
        present = [self._unpadded(row) for row in rows] if mask is None else _masks("mask", mask, rows)
        written = present if tool_mask is None else _masks("tool_mask", tool_mask, rows)
        self._device = getattr(completion_ids, "device", None)
        self._width = max(map(len, rows), default=0)
        self._columns = [np.flatnonzero(flags) for flags in present]
        self.own = [flags[columns] for flags, columns in zip(written, self._columns, strict=True)]
        self.ids: list[list[int]] = [row[columns].tolist() for row, columns in zip(rows, self._columns, strict=True)]
        if any(min(ids, default=0) < 0 for ids in self.ids):
            raise ValueError("completion_ids holds a negative id; give a mask that is 0 there")

    def texts(self) -> list[str]:
        return [self.template.clean(decode(ids, self.template)) for ids in self.ids]

    def check_against(self, completions: Sequence[Any]) -> None:
        if isinstance(completions, str) or len(completions) != len(self.ids):
            raise ValueError(f"completions must have one entry for each of the {len(self.ids)} rows of ids")
        for row, (ids, text, completion) in enumerate(zip(self.ids, self.texts(), completions, strict=True)):
            if not decodes_to(ids, completion, self.template):
                raise ValueError(
                    f"the ids of completion {row} decode to {text!r:.80}, not to "
                    f"{completion!r:.80}; give the policy's own tokenizer, and the ids without the prompt's"
                )

    def spread(self, completions: Sequence[StepValues]) -> TokenRewards:
        """Put each step's reward on its last token, and its advantage on all of its tokens."""
        with needs_extra("local"):
            import torch
        shape = len(self.ids), self._width
        rewards, advantages, mask = np.zeros(shape, np.float32), np.zeros(shape, np.float32), np.zeros(shape, bool)
        for row, steps in enumerate(completions):
            columns = self._columns[row][self.own[row]]
            if len(columns):
                mask[row, columns] = True
                rewards[row, columns[np.cumsum(steps.token_counts) - 1]] = steps.rewards
                advantages[row, columns] = np.repeat(steps.advantages, steps.token_counts)
        return TokenRewards(*(torch.from_numpy(values).to(self._device) for values in (rewards, advantages, mask)))

    def _unpadded(self, row: NDArray[np.int64]) -> NDArray[np.bool_]:
        pad = getattr(self.template.tokenizer, "pad_token_id", None)
        if pad is None or pad != getattr(self.template.tokenizer, "eos_token_id", None):
            return row != pad
        # Where the stop token also pads, the first of the closing run is the policy's own.
        return np.arange(len(row)) <= np.flatnonzero(row != pad).max(initial=-1) + 1


def _rows(name: str, values: Any) -> list[NDArray[np.int64]]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(listed, Sequence):
        rows = [np.asarray(row.tolist() if hasattr(row, "tolist") else row) for row in listed]
        if all(row.ndim == 1 and row.dtype.kind in "biuf" and (row % 1 == 0).all() for row in rows):
            return [row.astype(np.int64) for row in rows]
    raise ValueError(f"{name} must have a row of whole numbers for each completion, not {values!r:.80}")


def _masks(name: str, values: Any, ids: Sequence[NDArray[np.int64]]) -> list[NDArray[np.bool_]]:
    rows = _rows(name, values)
    if list(map(len, rows)) != list(map(len, ids)) or not all(np.isin(row, (0, 1)).all() for row in rows):
        raise ValueError(f"{name} must have the shape of completion_ids, and hold only 0 and 1")
    return [row == 1 for row in rows]
