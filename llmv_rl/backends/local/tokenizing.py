"""Tokenising many texts that repeat each other, each distinct piece once."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from .plan import Tokens

# Tokens merge across the boundaries of a prompt's parts, so the cuts go between the first two words of a line.
_CUT = re.compile(r"\n[^\n]*?[a-z](?= [a-z])")
_TRIAL = "So:\n\n the sum's 12, and\nit is <b>not so</b>.\r\n\tx y  z\né a b\n"


class PieceTokenizer:
    """Gives the ids that the tokenizer gives for each whole text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        return self._in_pieces(texts) if self._may_cut else self._whole(texts)

    @cached_property
    def _may_cut(self) -> bool:
        """Only if the tokenizer itself splits between words before it merges, and marks no start of a text."""
        splitter = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        return (
            splitter is not None
            and [span for _, span in splitter.pre_tokenize_str("of the")] == [(0, 2), (2, 6)]
            and not any(_spans_a_cut(token) for token in self._tokenizer.added_tokens_decoder.values())
            and np.array_equal(self._in_pieces([_TRIAL])[0], self._whole([_TRIAL])[0])
        )

    def _in_pieces(self, texts: Sequence[str]) -> list[Tokens]:
        cut = [list(_pieces(text)) for text in texts]
        distinct = list(dict.fromkeys(piece for pieces in cut for piece in pieces))
        ids = dict(zip(distinct, self._whole(distinct), strict=True))
        return [np.concatenate([ids[piece] for piece in pieces]) for pieces in cut]

    def _whole(self, texts: Sequence[str]) -> list[Tokens]:
        batch = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, dtype=np.int64) for ids in batch["input_ids"]]


def _pieces(text: str) -> Iterator[str]:
    cuts = [0, *(match.end() for match in _CUT.finditer(text)), len(text)]
    return (text[start:stop] for start, stop in pairwise(cuts))


def _spans_a_cut(added: Any) -> bool:
    """An added token may hold a space between words, or swallow the one that follows it."""
    return bool(re.search(r"[a-z] |^ [a-z]", added.content) or (added.rstrip and re.search(r"[a-z]$", added.content)))
