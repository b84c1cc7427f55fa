"""Cutting a completion into steps for the process mode, without changing or losing a character."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from ..errors import check_choice
from ..trajectory import POLICY, Block, Frame, Turn, text_of

Split = str | Callable[[str], Sequence[str]]
Span = tuple[int, int]

DEFAULT_SPLIT = "paragraphs"
DEFAULT_MAX_STEPS = 16

_SEPARATORS = {
    "paragraphs": re.compile(r"\n(?:[^\S\n]*+\n)++"),
    "lines": re.compile(r"\n(?:[^\S\n]*+\n)*+"),
    "turns": re.compile(r"(?!)"),
}


class PlacedTurn(NamedTuple):
    """A turn, where it begins in its completion's text, and where each of its blocks lies."""

    turn: Turn
    start: int
    spans: Sequence[Span]


class Steps(NamedTuple):
    """Each step's text, and the completion's turns as they stand after it."""

    texts: list[str]
    prefixes: list[tuple[Turn, ...]]


@dataclass(frozen=True)
class Layout:
    """A completion as one text, with its turns placed in it. `clean` takes control tokens out of a piece of it."""

    text: str
    turns: Sequence[PlacedTurn]
    clean: Callable[[str], str] = str

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "Layout":
        """Lay the turns' blocks out as paragraphs."""
        paragraphs, placed = [], []
        position = 0
        for turn in turns:
            start, spans = position, []
            for text in [text_of(block) for block in turn.content] or [""]:
                paragraphs.append(text)
                spans.append((position, position + len(text)))
                position += len(text) + 2
            placed.append(PlacedTurn(turn, start, spans[: len(turn.content)]))
        return cls("\n\n".join(paragraphs), placed)

    def find_cuts(self, split: Split, max_steps: int) -> list[int]:
        """Find where each step but the first begins. Separators and tool results stay with the step before them."""
        starts = []
        for turn, turn_start, spans in self.turns:
            if turn.role != POLICY:
                continue
            found = [begin + start for begin, end in spans for start in _step_starts(self.text[begin:end], split)]
            if found:
                starts += [turn_start] if split == "turns" else [turn_start, *found[1:]]
        # A run of repeats is merged first, or it could push a bad step into a later one.
        if len(starts) > max_steps:
            starts = _without_repeats(self.text, starts)
        if len(starts) > max_steps:
            starts = [starts[index * len(starts) // max_steps] for index in range(max_steps)]
        return starts[1:]

    def cut(self, cuts: Sequence[int]) -> Steps:
        texts = [self.clean(self.text[begin:end]) for begin, end in pairwise([0, *cuts, len(self.text)])]
        whole = tuple(placed.turn for placed in self.turns)
        return Steps(texts, [*(self._prefix(end) for end in cuts), whole])

    def _prefix(self, end: int) -> tuple[Turn, ...]:
        turns = []
        for turn, start, spans in self.turns:
            if start >= end:
                break
            blocks = [
                block if stop <= end else _with_text(block, self.clean(self.text[begin:end]))
                for block, (begin, stop) in zip(turn.content, spans, strict=True)
                if begin < end
            ]
            turns.append(replace(turn, content=tuple(blocks), cut_off=False))
        return tuple(turns)


def check_split(split: Split) -> None:
    if not callable(split):
        check_choice("split", split, _SEPARATORS)


def _with_text(block: Block, text: str) -> Block:
    if isinstance(block, str):
        return text
    return block if isinstance(block, Frame) else replace(block, text=text)


def _step_starts(text: str, split: Split) -> list[int]:
    if not text.strip():
        return []
    cuts = _locate(text, split(text)) if callable(split) else [gap.end() for gap in _SEPARATORS[split].finditer(text)]
    starts = [start for start, end in pairwise([0, *cuts, len(text)]) if text[start:end].strip()]
    return [0, *starts[1:]]


def _without_repeats(text: str, starts: Sequence[int]) -> list[int]:
    """Keep the start of each step that is new, or that follows a new one."""
    seen: set[str] = set()
    kept, follows_new = [], True
    for start, end in pairwise([*starts, len(text)]):
        step = text[start:end].strip()
        is_new = step not in seen
        if is_new or follows_new:
            kept.append(start)
        seen.add(step)
        follows_new = is_new
    return kept


def _locate(text: str, pieces: Sequence[str]) -> list[int]:
    """Find where the pieces after the first begin. A function may leave out what lies between them."""
    if isinstance(pieces, str) or not isinstance(pieces, Sequence) or not all(isinstance(p, str) for p in pieces):
        raise ValueError(f"split must give a list of strings, not {pieces!r:.80}")
    starts, position = [], 0
    for piece in filter(str.strip, pieces):
        start = text.find(piece, position)
        if start < 0:
            raise ValueError(f"split must give pieces of the text, unchanged and in order, but gave {piece!r:.80}")
        starts.append(start)
        position = start + len(piece)
    return starts[1:]
