"""Attempts and criteria become prompts. The wording lives in `data/templates`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from ..backends.base import Excerpt, Part, Prompt
from ..criteria import Criteria, Criterion, load_criteria
from ..scale import SCALES, Scale, describe, score_prefill
from ..text import escape, has_score_tag
from ..trajectory import Attempt, Step
from .styles import STYLES
from .views import is_blank, viewed

TEXT_CRITERIA, FRAMES_CRITERIA = load_criteria("general"), load_criteria("progress")
PLEA_SCALE = SCALES["yes_no"]
_EVIDENCE_TAG = re.compile(r"<(?=\s*+/?\s*+evidence(?:_[ab])?\s*+>)", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    """One score to read: of one attempt, of its progress so far, or of the attempt in `slot` of a pair.

    Questions that differ only in `sample` get different analyses.
    """

    kind: Literal["pointwise", "progress", "pairwise"]
    attempts: tuple[Attempt, ...]
    slot: int = 0
    sample: int = 0

    @property
    def judged(self) -> Attempt:
        return self.attempts[self.slot]


@dataclass(frozen=True)
class PromptWriter:
    criteria: Criteria | None
    scale: Scale
    max_frames: int
    reasoning: bool = False
    # The repr is part of stored keys.
    style: str = field(default="paper", repr=False)
    view: str | None = field(default=None, repr=False)
    shares_analysis: bool = field(default=False, repr=False)

    def write(self, question: Question, group: int) -> list[Prompt]:
        """One prompt a criterion. The criterion comes last, so that they share all that precedes it."""
        tagged = STYLES[self.style].tagged
        tag = ("score_A", "score_B")[question.slot] if tagged and question.kind == "pairwise" else "score"
        # Only a tag can tell the score from an analysis before it.
        prefill = score_prefill(tag, self.scale) if tagged or self.reasoning else ""
        ending = _fill(f"{self.style}/reasoning") if self.reasoning else []
        items = self.criteria_of(question.judged).items
        asked = list(map(self._asked, items))
        if question.kind == "progress" and any(each.weight < 0 for each in items):
            question = replace(question, kind="pointwise")  # "Best if the task is done" would punish finishing.
        if self.shares_analysis and len(asked) > 1:
            # One user's turn lists them all, so it gets one analysis. Then the reply takes up each in its turn.
            numbered = [f"Criterion {number}: {each}" for number, each in enumerate(asked, 1)]
            [parts], stem = self._parts(question, ["\n".join([*numbered, "Judge by each criterion."])], self.scale)
            return [Prompt((*parts, *ending), f"{each}\n{prefill}", group, stem) for each in numbered]
        written, stem = self._parts(question, asked, self.scale)
        return [Prompt((*parts, *ending), prefill, group, stem) for parts in written]

    def criteria_of(self, attempt: Attempt) -> Criteria:
        if attempt.criteria is not None and attempt.criteria.items:
            return attempt.criteria
        if self.criteria is not None:
            return self.criteria
        if attempt.criteria is not None:
            raise ValueError("a row's rubric is empty; fill it in, or give the verifier criteria for such rows")
        ends_in_frames = attempt.steps and not isinstance(attempt.steps[-1], str)
        return FRAMES_CRITERIA if ends_in_frames else TEXT_CRITERIA

    def plea(self, attempt: Attempt, group: int) -> Prompt | None:
        """The style's second question, on `PLEA_SCALE`. Frames and a bare number cannot plead, and are not asked."""
        plea = STYLES[self.style].plea
        text = "".join(step for step in self._viewed(attempt) if isinstance(step, str)) if plea else ""
        if not (plea and text.strip()) or (self.view == "answer" and not any(map(str.isalpha, text))):
            return None
        [parts], stem = self._parts(Question("pointwise", (attempt,)), [plea], PLEA_SCALE)
        return Prompt(tuple(parts), "", group, stem)

    def shows_nothing(self, question: Question) -> bool:
        """Whether the view leaves nothing to judge, as of a completion that ran out of tokens while thinking.

        Progress is exempt: its first step is measured from what the judge itself gives to nothing.
        """
        return self.view is not None and question.kind != "progress" and is_blank(self._viewed(question.judged))

    def drops_frames(self, question: Question) -> bool:
        return any(len(thin_frames(a.steps, self.max_frames)) < len(a.steps) for a in question.attempts)

    def _asked(self, criterion: Criterion) -> str:
        if criterion.weight < 0 and self.scale != SCALES["yes_no"]:  # The other scales run from worst to best.
            return f"{criterion.description} Give the best grade if that is fully so, although it is a fault."
        return criterion.description

    def _parts(self, question: Question, asked: Sequence[str], scale: Scale) -> tuple[list[list[Part]], int]:
        """A prompt's parts for each thing that is `asked`, and how many of them end with the first attempt."""
        first, template = question.attempts[0], f"{self.style}/{question.kind}"
        # Where the task itself speaks of score tags, a filled-in one is the answer and no forgery.
        verdicts = () if has_score_tag(first.task) else [s for t in self.scale.tokens for s in self.scale.spellings(t)]
        shown = [self._show(self._viewed(attempt), verdicts) for attempt in question.attempts]
        if (before := _evidence(question.attempts))["first"]:
            shown = [[_without_evidence_tags(part) for part in parts] for parts in shown]
        fields: dict[str, list[Part]] = {
            "note": [f"\n{note}"] if (note := self.criteria_of(first).note) else [],
            "task": [Excerpt(escape(first.task))],
            "reference": []
            if first.reference is None
            else _fill("reference", answer=[Excerpt(escape(first.reference))]),
            "scale": [describe(scale)],
            "slot": ["AB"[question.slot]],
            "first": shown[0],
            "second": shown[-1],
        }
        stem = len(_fill(template, "first", before, **fields))
        return [_fill(template, "", before, criterion=[each], **fields) for each in asked], stem

    def _viewed(self, attempt: Attempt) -> Sequence[Step]:
        return viewed(attempt.steps, self.view, attempt.reference)

    def _show(self, steps: Sequence[Step], verdicts: Sequence[str]) -> list[Part]:
        parts: list[Part] = []
        for is_text, run in groupby(thin_frames(steps, self.max_frames), key=lambda step: isinstance(step, str)):
            if is_text:
                parts += ["\n", Excerpt(escape("\n\n".join(map(str, run)), verdicts))]
            else:
                parts += [part for cameras in run for part in ("\n", *self._named(cameras))]
        return parts[1:]

    def _named(self, cameras: Sequence[Any]) -> Iterator[Part]:
        for frame in cameras:
            if frame.camera and STYLES[self.style].names_cameras:
                yield from (Excerpt(escape(frame.camera)), ": ")
            yield replace(frame, camera=None)


def thin_frames(steps: Sequence[Step], limit: int) -> list[Step]:
    """Keep all text and at most `limit` steps of frames: every 2nd, 4th, ... of them, and the last.

    Strides that double let the prefixes of a long episode go on sharing their frames.
    """
    framed = [index for index, step in enumerate(steps) if not isinstance(step, str)]
    stride = 1
    while len(kept := {*framed[::stride], *framed[-1:]}) > limit:
        stride *= 2
    return [step for index, step in enumerate(steps) if isinstance(step, str) or index in kept]


def _evidence(attempts: Sequence[Attempt]) -> dict[str, list[Part]]:
    """What stands before each attempt. Before, so that a document which many share is computed once."""
    texts = list(dict.fromkeys(each.evidence for each in attempts))
    if texts == [None]:
        return {"first": []}
    tags = ["evidence"] if len(texts) == 1 else ["evidence_A", "evidence_B"]
    sections: list[list[Part]] = [
        [f"<{tag}>\n", _without_evidence_tags(Excerpt(escape(text or "(none)"))), f"\n</{tag}>\n\n"]
        for tag, text in zip(tags, texts, strict=True)
    ]
    return dict(zip(("first", "second"), sections, strict=False))


def _without_evidence_tags(part: Part) -> Part:
    return Excerpt(_EVIDENCE_TAG.sub("&lt;", part.text)) if isinstance(part, Excerpt) else part


def _fill(
    template: str, until: str = "", before: Mapping[str, list[Part]] | None = None, /, **fields: list[Part]
) -> list[Part]:
    """`before` has sections to put in front of the line that opens a field."""
    # Only the template is searched for fields, so braces in a value mean nothing.
    parts: list[Part] = []
    for index, piece in enumerate(_template(template)):
        if index % 2 and before and before.get(piece):
            earlier, blank, opening = str(parts.pop()).rpartition("\n\n")
            parts += [earlier + blank, *before[piece], opening]
        parts += fields[piece] if index % 2 else [piece]
        if index % 2 and piece == until:
            break
    return parts


@cache
def _template(name: str) -> list[str]:
    path = Path(__file__).parents[1] / "data" / "templates" / f"{name}.txt"
    return re.split(r"\{(\w+)\}", path.read_text(encoding="utf-8").removesuffix("\n"))
