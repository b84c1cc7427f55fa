"""What differs from one kind of server to the next, and what their requests have in common."""

import base64
import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from PIL import Image

from ...scale import Scale
from ...text import token_breaker
from ...trajectory import Frame
from ..base import Analysis, Prompt, Reading
from ..encoding import score_token_ids
from ..template import TurnTemplate, merge_text, pin_dates
from .dispatch import locked_property
from .pool import Pool
from .replies import Json

# A model's entry in a server's list of models.
ModelCard = dict[str, Json]

DEFAULT_CONCURRENCY = 32
DEFAULT_MAX_ERROR = 0.01
# Spelt out, or the model's own generation settings would apply.
PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}

# Overlapping, so that a control token is found inside brackets too.
_MAYBE_A_CONTROL_TOKEN = re.compile(r"(?=(<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]))")
_MOST_REMEMBERED_TOKENS = 100_000


@dataclass(frozen=True)
class ServedModel:
    """A model on a server, and the user's settings for reading it."""

    name: str
    card: ModelCard
    max_error: float
    tokenizer: str | None
    extra_body: dict[str, Json]

    @property
    def context(self) -> float:
        """The most tokens that the server takes, or infinity if it does not say."""
        return self.card.get("max_model_len") or self.card.get("base", {}).get("max_model_len") or math.inf


class Engine(ABC):
    """Speaks to one kind of server. Each method handles one prompt, and may be called from many threads."""

    # Part of every key in a score cache, so it must never change.
    stored_name: ClassVar[str]

    def __init__(self, pool: Pool, model: ServedModel) -> None:
        self.pool = pool
        self.model = model

    @abstractmethod
    def read(self, prompt: Prompt, scale: Scale) -> Reading: ...

    @abstractmethod
    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis: ...

    @property
    def concurrency(self) -> int:
        """How many requests to keep open on each engine, unless the user says."""
        return DEFAULT_CONCURRENCY

    @property
    def context(self) -> float:
        """The most tokens of a prompt and its reply together, or infinity if the server does not say."""
        return self.model.context

    @property
    def pins_the_date(self) -> bool:
        """Whether the chat template asks for today's date, and is given a fixed one."""
        return False

    def weights(self) -> dict[str, Json]:
        """Ask each replica what it can say of its weights now, beyond its list of models."""
        return {}

    def find_ranks(self) -> None:  # noqa: B027
        """Tell each replica in the pool how many data-parallel engines stand behind its address."""

    def check_scale(self, scale: Scale) -> None:  # noqa: B027
        """Raise `ValueError` if a score is not one token."""

    def check_frames(self) -> None:  # noqa: B027
        """Raise `ValueError` if frames would not reach the model as they do in process."""

    def count_tokens(self, prompt: Prompt) -> int:
        raise ValueError("max_prompt_tokens needs a tokenizer, which only vLLM, SGLang and llama.cpp servers offer")


class TokenizingEngine(Engine):
    """A server that shows its tokenizer and chat template, and takes raw text, so prompts are those of in process."""

    def __init__(self, pool: Pool, model: ServedModel) -> None:
        super().__init__(pool, model)
        self._score_ids: dict[Scale, list[list[int]]] = {}
        self._is_control_token: dict[str, bool] = {}

    @abstractmethod
    def tokenize(self, text: str) -> list[tuple[int, str]]:
        """Give each token's id and its name in the vocabulary, with no special tokens added."""

    @abstractmethod
    def render_marks(self) -> str:
        """Have the server render the marked turn that `TurnTemplate.from_rendered` takes."""

    @locked_property
    def template(self) -> TurnTemplate:
        return TurnTemplate.from_rendered(pin_dates(self._marked_turn) if self.pins_the_date else self._marked_turn)

    @property
    def pins_the_date(self) -> bool:
        return pin_dates(self._marked_turn) != self._marked_turn

    def check_scale(self, scale: Scale) -> None:
        self.score_ids(scale)

    def score_ids(self, scale: Scale) -> list[list[int]]:
        if scale not in self._score_ids:
            line_break = [token for token, _ in self.tokenize("\n")]
            self._score_ids[scale] = score_token_ids(scale, lambda spelling: self._ids_of(spelling, line_break))
        return self._score_ids[scale]

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self.tokenize("".join(piece for piece in self.pieces(prompt) if isinstance(piece, str))))

    def pieces(self, prompt: Prompt) -> list[str | Frame]:
        """Give all that the model reads."""
        question = merge_text(prompt.parts, self.escape)
        return [self.template.opening, *question, self.template.closing, self.escape(prompt.prefill)]

    def escape(self, text: str) -> str:
        """Break up whatever looks like a control token and is one to the server."""
        suspects = {found for found in _MAYBE_A_CONTROL_TOKEN.findall(text) if any(map(str.isalpha, found))}
        if len(self._is_control_token) > _MOST_REMEMBERED_TOKENS:
            self._is_control_token = {}
        known = self._is_control_token  # Another thread may replace it meanwhile.
        unknown = sorted(suspect for suspect in suspects if suspect not in known)
        if unknown:
            names = {name.strip() for _, name in self.tokenize("\n".join(unknown))}
            known.update({suspect: suspect in names for suspect in unknown})
        return token_breaker(suspect for suspect in suspects if known[suspect])(text)

    @locked_property
    def _marked_turn(self) -> str:
        return self.render_marks()

    def _ids_of(self, spelling: str, line_break: list[int]) -> list[int]:
        # After a line break, since SentencePiece would put a space in front of a spelling by itself.
        ids = [token for token, _ in self.tokenize(f"\n{spelling}")]
        return ids[-1:] if ids[:-1] == line_break else []


def parse_version(text: object) -> tuple[int, ...] | None:
    """Read a server's version. A build from source has none, as its number means nothing."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", str(text))
    if match is None or match[0] == "0.0.0":
        return None
    return tuple(int(number) for number in match.groups())


@lru_cache(maxsize=256)
def png(frame: Frame) -> bytes:
    """Encode a frame without loss, so that a server sees the pixels that the in-process backend sees."""
    file = io.BytesIO()
    Image.fromarray(frame.pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def png_base64(frame: Frame) -> str:
    return base64.b64encode(png(frame)).decode()


def data_url(frame: Frame) -> str:
    return f"data:image/png;base64,{png_base64(frame)}"


def chat_content(pieces: Sequence[str | Frame]) -> str | list[Json]:
    """Give text and frames as the content of an OpenAI-style message."""
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    blocks: list[Json] = []
    for piece in pieces:
        if isinstance(piece, Frame):
            blocks.append({"type": "image_url", "image_url": {"url": data_url(piece)}})
        elif piece:
            blocks.append({"type": "text", "text": piece})
    return blocks
