"""How much of an attempt the judge is shown."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..answers import final_answer
from ..text import escape_think_tags
from ..trajectory import POLICY, Attempt, Block, Call, Frame, Step, Thinking, Turn, read_blocks, text_of

VIEWS = ("reply", "whole", "last_message", "answer")
# The paper's style has a view of its own, in which the thinking runs into the reply.
MERGED = "merged"

# A turn is shown between tags. The blocks of a lone reply need none, since the attempt's own tags enclose them.
Shown = Step | Thinking


def apply_view(attempt: Attempt, view: str) -> list[Shown]:
    """Give what `view` shows of the attempt's steps. Steps of frames are always shown."""
    steps: Sequence[Shown] = attempt.steps if view == MERGED else _find_thinking(attempt.steps)
    if view != "whole":
        steps = [_without_thinking(step, merge=view == MERGED) for step in steps]
    if view == "last_message":
        steps = _last_message(steps)
    if view == "answer":
        steps = _answer(steps, attempt.reference)
    if len(steps) == 1 and isinstance(steps[0], Turn) and _is_plain_reply(steps[0]):
        steps = [_disarmed(block) for block in steps[0].content if isinstance(block, str | Thinking)]
    if view == MERGED:
        return list(steps) or [""]
    return [_disarmed(step) if isinstance(step, str | Thinking) else step for step in steps if step != ""] or [""]


def merge_thinking(attempt: Attempt) -> Attempt:
    """Give the attempt as the paper's view has it, so that attempts which read the same are equal."""
    return replace(attempt, steps=tuple(_merged(step) if isinstance(step, Turn) else step for step in attempt.steps))


def is_blank(shown: Sequence[Shown]) -> bool:
    """Whether the policy's own part of what is `shown` is empty."""
    for step in shown:
        if isinstance(step, Turn) and step.role != POLICY:
            continue
        blocks = step.content if isinstance(step, Turn) else [step]
        if any(isinstance(block, tuple | Frame | Call) or text_of(block).strip() for block in blocks):
            return False
    return True


def _find_thinking(steps: Sequence[Step]) -> list[Shown]:
    """Read the think tags of steps that were given as text. Thinking that one leaves open goes on in the next."""
    found: list[Shown] = []
    is_open = None
    for step in steps:
        if not isinstance(step, str):
            found.append(step)
            continue
        found += read_blocks(step, is_open)
        is_open = isinstance(read_blocks(f"{step}\n.", is_open)[-1], Thinking) or None
    return found


def _without_thinking(step: Shown, merge: bool) -> Shown:
    if isinstance(step, Thinking):
        return ""
    if not isinstance(step, Turn):
        return step
    if merge:
        return _merged(step)
    return replace(step, content=tuple(block for block in step.content if not isinstance(block, Thinking)))


def _merged(turn: Turn) -> Turn:
    blocks: list[Block] = []
    for is_text, run in groupby(turn.content, key=lambda block: isinstance(block, str | Thinking)):
        members = list(run)
        blocks += ["\n\n".join(text_of(block).strip("\n") for block in members)] if is_text else members
    return replace(turn, content=tuple(blocks))


def _last_message(steps: Sequence[Shown]) -> list[Shown]:
    frames = [step for step in steps if isinstance(step, tuple)]
    return [*frames, *_by_the_policy(steps)[-1:]]


def _answer(steps: Sequence[Shown], reference: str | None) -> list[Shown]:
    frames_end = max((index + 1 for index, step in enumerate(steps) if isinstance(step, tuple)), default=0)
    own = _by_the_policy(steps[frames_end:])
    # A call's arguments count only for a policy that says nothing, and so must have submitted its answer.
    reply = text_of([step.reply if isinstance(step, Turn) else step for step in own]) or text_of(own)
    return [*steps[:frames_end], final_answer(reply, reference)]


def _by_the_policy(steps: Sequence[Shown]) -> list[Shown]:
    return [step for step in steps if isinstance(step, str) or (isinstance(step, Turn) and step.role == POLICY)]


def _is_plain_reply(turn: Turn) -> bool:
    return turn.role == POLICY and not turn.name and all(isinstance(block, str | Thinking) for block in turn.content)


def _disarmed(block: str | Thinking) -> str | Thinking:
    text = escape_think_tags(text_of(block)).strip("\n")
    return Thinking(text) if isinstance(block, Thinking) else text
