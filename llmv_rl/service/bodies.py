"""The bodies that the service takes. A key that is not named here is refused, since it may be a misspelt one."""

import zlib
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, NonNegativeInt

from ..criteria import MAX_RUBRIC_SIZE, Criteria, Criterion
from ..trajectory import MAX_FRAME_SIDE, Block, Call, Frame, SplitText, Step, Thinking, Trajectory, Turn, as_frame
from .wire import MAX_CHARACTERS, MAX_COMPLETIONS, MAX_PIXELS

# One entry for each completion.
Column = Annotated[list[Any], Field(max_length=MAX_COMPLETIONS)]
Texts = Annotated[list[str], Field(max_length=MAX_COMPLETIONS)]
Index = NonNegativeInt


class TooLarge(ValueError):
    """A request is past one of the service's limits."""


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RewardsBody(_Body):
    """Of `/v1/rewards`. The service adds the columns that its flags name."""

    prompts: Column
    completions: Column
    group_ids: Column | None = None
    reference: Column | None = None
    criteria: Column | None = None
    rubric: Column | None = None
    rubrics: Column | None = None
    evidence: Column | None = None
    tools: Column | None = None


class OpenRlhfBody(_Body):
    query: Texts
    prompts: Texts
    labels: Column | None = None


class _Pixels(_Body):
    height: Annotated[int, Field(gt=0, le=MAX_FRAME_SIDE)]
    width: Annotated[int, Field(gt=0, le=MAX_FRAME_SIDE)]
    rgb: Base64Bytes

    def decompress(self) -> Frame:
        try:
            pixels = zlib.decompressobj().decompress(self.rgb, max_length=self.height * self.width * 3)
        except zlib.error as error:
            raise ValueError(f"a picture is damaged: {error}") from None
        return as_frame(np.frombuffer(pixels, np.uint8).reshape(self.height, self.width, 3))


class _Picture(_Body):
    picture: Index
    camera: str | None


class _Thinking(_Body):
    thinking: Index


class _Call(_Body):
    call: str
    text: Index


class _Turn(_Body):
    role: str
    content: list[Index | _Thinking | _Call | _Picture]
    name: str | None
    cut_off: bool


class _Rubric(_Body):
    items: Annotated[list[Criterion], Field(max_length=MAX_RUBRIC_SIZE)]
    note: str


class _Trajectory(_Body):
    task: Index | list[_Turn]
    steps: list[Index | _Turn | list[_Picture]]
    images: list[_Picture]
    reference: Index | None
    evidence: Index | None
    criteria: Index | None
    success: bool | None
    terminated: bool | None
    prefixes: list[list[_Turn]] | None = None


class GroupsBody(_Body):
    """Of `/v1/group`, as `wire.GroupWriter` writes it. `judge` is the fingerprint that the client first met."""

    judge: str
    groups: Annotated[
        list[Annotated[list[_Trajectory], Field(max_length=MAX_COMPLETIONS)]], Field(max_length=MAX_COMPLETIONS)
    ]
    texts: list[str]
    rubrics: Annotated[list[_Rubric], Field(max_length=MAX_COMPLETIONS)]
    pictures: list[_Pixels]


class GroupReader:
    """Turns a `GroupsBody` back into trajectories."""

    def __init__(self, body: GroupsBody) -> None:
        if sum(map(len, body.groups)) > MAX_COMPLETIONS:
            raise TooLarge(f"a request may have {MAX_COMPLETIONS:,} completions at most")
        if sum(picture.height * picture.width for picture in body.pictures) > MAX_PIXELS:
            raise TooLarge(f"a request's pictures may have {MAX_PIXELS:,} pixels at most")
        self._body = body
        self._frames = [picture.decompress() for picture in body.pictures]
        self._rubrics = [Criteria(tuple(rubric.items), rubric.note) for rubric in body.rubrics]
        self._characters = 0

    def read(self) -> list[list[Trajectory]]:
        return [[self._trajectory(trajectory) for trajectory in group] for group in self._body.groups]

    def _trajectory(self, given: _Trajectory) -> Trajectory:
        task = self._text(given.task) if isinstance(given.task, int) else self._turns(given.task)
        steps = [self._step(step) for step in given.steps]
        details: dict[str, Any] = {
            "reference": None if given.reference is None else self._text(given.reference),
            "evidence": None if given.evidence is None else self._text(given.evidence),
            "criteria": None if given.criteria is None else self._rubrics[given.criteria],
            "images": [self._frame(picture) for picture in given.images],
            "success": given.success,
            "terminated": given.terminated,
        }
        if given.prefixes is None:
            return Trajectory(task, steps, **details)
        if len(given.prefixes) != len(steps):
            raise ValueError("a text needs one prefix for each of its steps")
        return SplitText(task, steps, prefixes=[self._turns(prefix) for prefix in given.prefixes], **details)

    def _step(self, given: int | _Turn | list[_Picture]) -> Step:
        if isinstance(given, int):
            return self._text(given)
        return self._turn(given) if isinstance(given, _Turn) else tuple(map(self._frame, given))

    def _turns(self, given: list[_Turn]) -> tuple[Turn, ...]:
        return tuple(map(self._turn, given))

    def _turn(self, given: _Turn) -> Turn:
        return Turn(given.role, tuple(map(self._block, given.content)), given.name, given.cut_off)

    def _block(self, given: int | _Thinking | _Call | _Picture) -> Block:
        if isinstance(given, _Thinking):
            return Thinking(self._text(given.thinking))
        if isinstance(given, _Call):
            return Call(given.call, self._text(given.text))
        return self._text(given) if isinstance(given, int) else self._frame(given)

    def _frame(self, given: _Picture) -> Frame:
        return replace(self._frames[given.picture], camera=given.camera)

    def _text(self, index: int) -> str:
        text = self._body.texts[index]
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise TooLarge(f"a request's completions may show the judge {MAX_CHARACTERS:,} characters at most")
        return text
