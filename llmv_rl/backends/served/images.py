"""Frames as requests carry them."""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from ...trajectory import Frame

BLANK = Frame("blank", np.zeros((64, 64, 3), dtype=np.uint8))


@lru_cache(maxsize=256)
def png(frame: Frame) -> bytes:
    """Lossless, so that the server sees the pixels that the in-process backend sees."""
    file = io.BytesIO()
    Image.fromarray(frame.pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def png_base64(frame: Frame) -> str:
    return base64.b64encode(png(frame)).decode()


def data_url(frame: Frame) -> str:
    return f"data:image/png;base64,{png_base64(frame)}"


def chat_content(pieces: Sequence[str | Frame]) -> Any:
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    return [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": data_url(piece)}}
        for piece in pieces
        if piece != ""
    ]
