"""What a chat template puts around a user's turn, found by rendering a marked one."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..trajectory import Frame
from .base import Part, Prompt

BEFORE, AFTER = "llmvBeforeMark", "llmvAfterMark"


class ChatFrame(NamedTuple):
    """What stands before the user's text, in the place of an image, and before the reply."""

    opening: str
    placeholder: str
    closing: str

    @classmethod
    def of(cls, rendered: str) -> "ChatFrame":
        """`rendered` is a user's turn of `BEFORE`, perhaps an image, and `AFTER`, up to the start of the reply."""
        match = re.fullmatch(f"(.*){BEFORE}(.*){AFTER}(.*)", rendered, re.DOTALL)
        if match is None:
            raise ValueError("the model's chat template does not show the user's message")
        opening, placeholder, closing = match.groups()
        if closing.rfind("<think>") > closing.rfind("</think>"):
            closing = closing.rstrip("\n") + "\n\n</think>\n\n"  # Some templates always open a think block.
        return cls(opening, placeholder, closing)


def runs(parts: Sequence[Part], as_text: Callable[[str], str]) -> list[str | Frame]:
    """Frames and the whole runs of text between them. The first and the last are text, if only an empty one."""
    pieces: list[str | Frame] = [""]
    for is_frame, run in groupby(parts, key=lambda part: isinstance(part, Frame)):
        if is_frame:
            pieces += [*(part for part in run if isinstance(part, Frame)), ""]
        else:
            pieces[-1] = as_text(Prompt(tuple(run), "").text)
    return pieces
