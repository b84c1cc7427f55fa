"""Attempts and criteria become prompts. The wording is in `data/templates`, and a score cache depends on every byte."""

import html
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Literal

from ..backends.base import Excerpt, Part, Prompt
from ..criteria import Criteria, Criterion, load_criteria
from ..scale import SCALES, Scale, describe, score_prefill
from ..text import escape, escape_think_tags, has_score_tag
from ..trajectory import Attempt, Call, Frame, Task, Thinking, Turn, text_of
from .views import MERGED, Shown, apply_view, is_blank

TEXT_CRITERIA = load_criteria("general")
FRAMES_CRITERIA = load_criteria("progress")
YES_NO = SCALES["yes_no"]
CUT_OFF_NOTE = "\n<cut_off>The attempt reached its length limit here, and is unfinished.</cut_off>"

_TEMPLATES = Path(__file__).parents[1] / "data" / "templates"


@dataclass(frozen=True)
class Style:
    """A way of asking.

    Attributes:
        scale: the default scale.
        view: the default view of a finished attempt.
        progress_view: the default view of an attempt that may still be under way.
        tagged: asks for the score inside a tag, which the judge's reply is made to open.
        checks_pleas: also asks whether each attempt pleads its case, which counts against it.
        names_cameras: writes a camera's name, where it has one, before its frame.
    """

    scale: str
    view: str
    progress_view: str
    tagged: bool
    checks_pleas: bool
    names_cameras: bool


STYLES = {
    "plain": Style(
        scale="yes_no",
        view="reply",
        progress_view="whole",
        tagged=False,
        checks_pleas=True,
        names_cameras=True,
    ),
    "paper": Style(
        scale="letters", view=MERGED, progress_view=MERGED, tagged=True, checks_pleas=False, names_cameras=False
    ),
}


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
class Query:
    """A prompt, and the scale on which its answer is read. `analysis` is the part of its prefill that was sampled."""

    prompt: Prompt
    scale: Scale
    drops_frames: bool = False
    analysis: str | None = None


@dataclass(frozen=True)
class PromptWriter:
    """Writes the prompts for a question. `criteria` and `view` are `None` where the user chose none."""

    criteria: Criteria | None
    scale: Scale
    max_frames: int
    reasoning: bool = False
    style: str = "plain"
    view: str | None = None
    shares_analysis: bool = False

    def write(self, question: Question, group: int) -> list[Query]:
        """Write one prompt for each criterion. The criterion comes last, so that they share all that precedes it."""
        criteria = self.criteria_of(question.judged).items
        template = f"{self.style}/{question.kind}"
        if question.kind == "progress" and any(criterion.weight < 0 for criterion in criteria):
            template = f"{self.style}/pointwise"  # "Best if the task is done" would punish finishing.
        fields, evidence = self._fields(question), _evidence(question.attempts)
        stem = len(_fill(template, fields, evidence, until="first"))
        ending = _fill(f"{self.style}/reasoning", {}) if self.reasoning else []

        asked = [self._wording(criterion) for criterion in criteria]
        scales = [self.scale_of(criterion) for criterion in criteria]
        openings = [""] * len(criteria)
        if self.shares_analysis and len(criteria) > 1 and len(set(scales)) == 1:
            # One user's turn lists them all, so it gets one analysis. Then the reply takes up each in its turn.
            numbered = [f"Criterion {number}: {wording}" for number, wording in enumerate(asked, 1)]
            asked = ["\n".join([*numbered, "Judge by each criterion."])] * len(criteria)
            openings = [f"{line}\n" for line in numbered]

        drops_frames = any(len(thin_frames(a.steps, self.max_frames)) < len(a.steps) for a in question.attempts)
        queries = []
        for wording, scale, opening in zip(asked, scales, openings, strict=True):
            parts = _fill(template, {**fields, "criterion": [wording], "scale": [describe(scale)]}, evidence)
            prefill = opening + self._prefill(question, scale)
            queries.append(Query(Prompt((*parts, *ending), prefill, group, stem), scale, drops_frames))
        return queries

    def could_plead(self, question: Question) -> bool:
        """Whether the judged attempt is to be checked for a plea. Frames and a bare number cannot plead."""
        if not STYLES[self.style].checks_pleas:
            return False
        view = self.view_of(question)
        text = text_of(apply_view(question.judged, view))
        return any(character.isalpha() for character in text) if view == "answer" else bool(text.strip())

    def write_yes_no(self, question: Question, wording: str, group: int) -> Query:
        """Write a prompt that asks `wording` of the judged attempt by itself."""
        alone = replace(question, attempts=(question.judged,), slot=0)
        template, evidence = f"{self.style}/pointwise", _evidence(alone.attempts)
        fields: dict[str, list[Part]] = {**self._fields(alone), "criterion": [wording], "scale": [describe(YES_NO)]}
        stem = len(_fill(template, fields, evidence, until="first"))
        return Query(Prompt(tuple(_fill(template, fields, evidence)), "", group, stem), YES_NO)

    def criteria_of(self, attempt: Attempt) -> Criteria:
        """Give the attempt's own rubric, or else the user's criteria, or else the default question for its kind."""
        if attempt.criteria is not None and attempt.criteria.items:
            return attempt.criteria
        if self.criteria is not None:
            return self.criteria
        if attempt.criteria is not None:
            raise ValueError("a row's rubric is empty; fill it in, or give the verifier criteria for such rows")
        is_video = any(isinstance(step, tuple) for step in attempt.steps)
        return FRAMES_CRITERIA if is_video else TEXT_CRITERIA

    def scale_of(self, criterion: Criterion) -> Scale:
        """A criterion that describes its own grades is answered with a grade's number."""
        if criterion.grades:
            return Scale([str(number) for number in range(1, len(criterion.grades) + 1)])
        return self.scale

    def view_of(self, question: Question) -> str:
        style = STYLES[self.style]
        return self.view or (style.progress_view if question.kind == "progress" else style.view)

    def is_blank(self, question: Question) -> bool:
        """Whether the view leaves nothing to judge, as of a completion that ran out of tokens while thinking."""
        view = self.view_of(question)
        return view != MERGED and is_blank(apply_view(question.judged, view))

    def _wording(self, criterion: Criterion) -> str:
        if criterion.grades:
            grades = [f"{number}: {description}" for number, description in enumerate(criterion.grades, 1)]
            return "\n".join([criterion.description, *grades, "Which grade fits the attempt?"])
        if criterion.weight < 0 and self.scale != YES_NO:  # The other scales run from worst to best.
            return f"{criterion.description} Give the best grade if that is fully so, although it is a fault."
        return criterion.description

    def _prefill(self, question: Question, scale: Scale) -> str:
        if STYLES[self.style].tagged:
            tag = ("score_A", "score_B")[question.slot] if question.kind == "pairwise" else "score"
            return score_prefill(tag, scale)
        # Only a tag can tell the score from an analysis before it.
        return score_prefill("score", scale) if self.reasoning else ""

    def _fields(self, question: Question) -> dict[str, list[Part]]:
        """What fills a template, apart from the criterion and the scale."""
        first = question.attempts[0]
        # Where the task itself speaks of score tags, a filled-in one is the answer and no forgery.
        verdicts: list[str] = []
        if not has_score_tag(text_of(first.task)):
            verdicts = [spelling for token in self.scale.tokens for spelling in self.scale.spellings(token)]
        attempts = [self._render_attempt(each, self.view_of(question), verdicts) for each in question.attempts]
        note = self.criteria_of(first).note
        reference: list[Part] = []
        if first.reference is not None:
            reference = _fill("reference", {"answer": [Excerpt(escape(first.reference))]})
        return {
            "note": [f"\n{note}"] if note else [],
            "task": _render_task(first.task),
            "first": attempts[0],
            "second": attempts[-1],
            "slot": ["AB"[question.slot]],
            "reference": reference,
        }

    def _render_attempt(self, attempt: Attempt, view: str, verdicts: Collection[str]) -> list[Part]:
        shown = [*attempt.labelled_images(), *thin_frames(apply_view(attempt, view), self.max_frames)]
        lines: list[list[Part]] = []
        for is_text, run in groupby(shown, key=lambda step: isinstance(step, str | Thinking)):
            steps = list(run)
            if is_text:
                lines.append([_render_text(steps, verdicts)])
            lines += [_render_turn(step, verdicts) for step in steps if isinstance(step, Turn)]
            lines += [self._render_cameras(step) for step in steps if isinstance(step, tuple)]
        parts = _join_lines(lines)
        if is_cut_off(attempt) and view not in (MERGED, "answer"):
            parts.append(CUT_OFF_NOTE)
        return parts

    def _render_cameras(self, cameras: Sequence[Frame]) -> list[Part]:
        parts: list[Part] = []
        for frame in cameras:
            if frame.camera and STYLES[self.style].names_cameras:
                parts += [Excerpt(escape(frame.camera)), ": "]
            parts.append(replace(frame, camera=None))
        return parts


def is_cut_off(attempt: Attempt) -> bool:
    return any(isinstance(step, Turn) and step.cut_off for step in attempt.steps[-1:])


def thin_frames(steps: Sequence[Shown], limit: int) -> list[Shown]:
    """Keep all text and at most `limit` steps of frames: every 2nd, 4th, ... of them, and the last.

    Strides that double let the prefixes of a long episode go on sharing their frames.
    """
    framed = [index for index, step in enumerate(steps) if isinstance(step, tuple)]
    kept, stride = set(framed), 1
    while len(kept) > limit:
        stride *= 2
        kept = {*framed[::stride], framed[-1]}
    return [step for index, step in enumerate(steps) if not isinstance(step, tuple) or index in kept]


def _render_task(task: Task) -> list[Part]:
    if isinstance(task, str):
        return [Excerpt(escape(task))]
    return _join_lines([_render_turn(turn, ()) for turn in task])


def _render_turn(turn: Turn, verdicts: Collection[str]) -> list[Part]:
    """Put a turn between tags. They stand outside its excerpts, so shortening a prompt never takes one away."""
    lines = [_opening_tag("turn", role=turn.role, name=turn.name)]
    for is_text, run in groupby(turn.content, key=lambda block: isinstance(block, str | Thinking)):
        blocks = list(run)
        if is_text:
            # A user may ask for think tags by name. In what a model or a tool wrote, they could pass for the judge's.
            text = _render_text(blocks, verdicts).text
            lines.append([Excerpt(text if turn.role in ("user", "system") else escape_think_tags(text))])
        for block in blocks:
            if isinstance(block, Call):
                arguments = Excerpt(escape_think_tags(escape(block.text, verdicts)))
                lines.append([*_opening_tag("call", name=block.name), arguments, "</call>"])
            elif isinstance(block, Frame):
                lines.append([block])
    return _join_lines([*lines, ["</turn>"]])


def _opening_tag(tag: str, **attributes: str | None) -> list[Part]:
    parts: list[Part] = [f"<{tag}"]
    for name, value in attributes.items():
        if value is not None:  # The policy chooses a tool's name.
            quoted = html.escape(value).replace("\n", "&#10;").encode(errors="replace").decode()
            parts += [f' {name}="', Excerpt(quoted), '"']
    return [*parts, ">"]


def _render_text(blocks: Sequence[object], verdicts: Collection[str]) -> Excerpt:
    paragraphs = []
    for is_thinking, run in groupby(blocks, key=lambda block: isinstance(block, Thinking)):
        text = escape("\n\n".join(map(text_of, run)), verdicts)
        paragraphs.append(f"<thinking>\n{text}\n</thinking>" if is_thinking else text)
    return Excerpt("\n\n".join(paragraphs))


def _join_lines(lines: Sequence[Sequence[Part]]) -> list[Part]:
    return [part for line in lines for part in ("\n", *line)][1:]


def _evidence(attempts: Sequence[Attempt]) -> dict[str, list[Part]]:
    """The sections that stand before each attempt. Before, so that a document which many share is computed once."""
    texts = list(dict.fromkeys(attempt.evidence for attempt in attempts))
    if texts == [None]:
        return {}
    tags = {"first": "evidence"} if len(texts) == 1 else {"first": "evidence_A", "second": "evidence_B"}
    return {
        field: [f"<{tag}>\n", Excerpt(escape(text or "(none)")), f"\n</{tag}>\n\n"]
        for (field, tag), text in zip(tags.items(), texts, strict=True)
    }


def _fill(
    template: str,
    fields: Mapping[str, list[Part]],
    before: Mapping[str, list[Part]] | None = None,
    until: str | None = None,
) -> list[Part]:
    """Fill a template, up to and including the field `until`. `before` has sections to put in front of a field's tag.

    Only the template is searched for fields, so braces in a value mean nothing.
    """
    pieces = _read_template(template)
    parts: list[Part] = []
    for literal, field in zip(pieces[::2], pieces[1::2], strict=False):
        if before and field in before:
            earlier, blank_line, opening_tag = literal.rpartition("\n\n")
            parts += [earlier + blank_line, *before[field], opening_tag]
        else:
            parts.append(literal)
        parts += fields[field]
        if field == until:
            return parts
    return [*parts, pieces[-1]]


@cache
def _read_template(name: str) -> list[str]:
    """A template's literal text, with the name of each field between the pieces."""
    text = (_TEMPLATES / f"{name}.txt").read_text(encoding="utf-8")
    return re.split(r"\{(\w+)\}", text.removesuffix("\n"))
