"""What `RewardClient` and the service both know: the limits, and how groups and their scores are written as JSON."""

import base64
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ..criteria import Criteria
from ..rewards import Group, GroupScores
from ..trajectory import Block, Call, Frame, SplitText, Thinking, Trajectory, Turn, as_frame, as_step
from ..usage import Usage
from ..verifier import Explanation

FORMAT_VERSION = 2
TOKEN_VARIABLE = "LLMV_SERVICE_TOKEN"

# What one request may hold, besides its size in bytes. A text counts each time that it is used, and a picture once.
MAX_COMPLETIONS = 4096
MAX_CHARACTERS = 256_000_000
MAX_PIXELS = 256_000_000


class GroupWriter:
    """Writes the groups of one request. Each text, picture and rubric is sent once, and then named by its index."""

    def __init__(self) -> None:
        self.characters = 0
        self.pixels = 0
        self._texts: dict[str, int] = {}
        self._rubrics: dict[Criteria, int] = {}
        self._pictures: dict[str, tuple[int, Frame]] = {}

    def write(self, groups: Sequence[Group]) -> dict[str, Any]:
        written = [[self._trajectory(trajectory) for trajectory in group] for group in groups]
        return {
            "groups": written,
            "texts": list(self._texts),
            "rubrics": [asdict(rubric) for rubric in self._rubrics],
            "pictures": [_compress(frame) for _, frame in self._pictures.values()],
        }

    def _trajectory(self, trajectory: Trajectory) -> dict[str, Any]:
        task, rubric = trajectory.task, trajectory.criteria
        written = {
            "task": self._text(task) if isinstance(task, str) else [self._turn(turn) for turn in task],
            "steps": [self._step(step) for step in trajectory.steps],
            "images": [self._picture(as_frame(image)) for image in trajectory.images],
            "reference": None if trajectory.reference is None else self._text(trajectory.reference),
            "evidence": None if trajectory.evidence is None else self._text(trajectory.evidence),
            "criteria": None if rubric is None else self._rubrics.setdefault(rubric, len(self._rubrics)),
            "success": None if trajectory.success is None else bool(trajectory.success),
            "terminated": None if trajectory.terminated is None else bool(trajectory.terminated),
        }
        if isinstance(trajectory, SplitText):
            written["prefixes"] = [[self._turn(turn) for turn in prefix] for prefix in trajectory.prefixes]
        return written

    def _step(self, given: Any) -> Any:
        step = as_step(given)
        if isinstance(step, str):
            return self._text(step)
        return self._turn(step) if isinstance(step, Turn) else [self._picture(frame) for frame in step]

    def _turn(self, turn: Turn) -> dict[str, Any]:
        content = [self._block(block) for block in turn.content]
        return {"role": turn.role, "content": content, "name": turn.name, "cut_off": turn.cut_off}

    def _block(self, block: Block) -> Any:
        if isinstance(block, Thinking):
            return {"thinking": self._text(block.text)}
        if isinstance(block, Call):
            return {"call": block.name, "text": self._text(block.text)}
        return self._text(block) if isinstance(block, str) else self._picture(block)

    def _text(self, text: str) -> int:
        self.characters += len(text)
        return self._texts.setdefault(text, len(self._texts))

    def _picture(self, frame: Frame) -> dict[str, Any]:
        if frame.digest not in self._pictures:
            self._pictures[frame.digest] = len(self._pictures), frame
            self.pixels += frame.pixels.size // 3
        return {"picture": self._pictures[frame.digest][0], "camera": frame.camera}


def _compress(frame: Frame) -> dict[str, Any]:
    height, width, _ = frame.pixels.shape
    return {"height": height, "width": width, "rgb": base64.b64encode(zlib.compress(frame.pixels.data, 1)).decode()}


def write_scores(scores: GroupScores) -> dict[str, Any]:
    """A score that was not read is null, since JSON has no NaN."""
    return {
        "scores": [None if np.isnan(score) else score for score in scores.scores.tolist()],
        "step_scores": [steps.tolist() for steps in scores.step_scores],
        "progress": [None if curve is None else curve.tolist() for curve in scores.progress],
        "explanations": [explanation and asdict(explanation) for explanation in scores.explanations],
        "level": scores.level,
        "slot_bias": scores.slot_bias,
        "usage": asdict(scores.usage),
        "weight": scores.weight,
    }


def read_scores(written: Mapping[str, Any]) -> GroupScores:
    return GroupScores(
        scores=np.array(written["scores"], dtype=float),
        step_scores=[np.array(steps, dtype=float) for steps in written["step_scores"]],
        progress=[None if curve is None else np.array(curve, dtype=float) for curve in written["progress"]],
        explanations=[explanation and Explanation(**explanation) for explanation in written["explanations"]],
        level=written["level"],
        slot_bias=written["slot_bias"],
        usage=Usage(**written["usage"]),
        weight=written["weight"],
    )


def read_token() -> str:
    """The service's token, or an empty string. An HTTP library would quote one that it cannot send in its error."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{TOKEN_VARIABLE} may hold only printable ASCII")
    return token
