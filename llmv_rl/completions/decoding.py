"""Reading a completion from the policy's own token ids: its turns, its thinking, and the tokens of each step."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from ..text import without_think_tags
from ..trajectory import POLICY, Thinking, Turn, text_of
from . import chat
from .messages import reader_of
from .steps import Layout, PlacedTurn, Span, Split
from .template import ChatTemplate

_BYTES_A_CHARACTER = 4
# Tokens can straddle one character after another. A step that finds no clean end so soon joins the next.
_LONGEST_STRADDLE = 16


class Decoded:
    """One completion's ids as text and turns. `own` is false for the tokens that the policy did not write."""

    def __init__(self, ids: Sequence[int], own: Sequence[bool], template: ChatTemplate, opened: bool) -> None:
        self._ids = ids
        self._own = own
        self._template = template
        self._text = decode(ids, template)
        self._agreements = {0: (0, True), len(ids): (len(self._text), True)}
        # A tool's control tokens may have no text, so only this can say where the policy's next turn starts.
        self._turn_starts: dict[int, int] = {}

        turns = []
        for (begin, end), is_own in _runs(own):
            start, stop = self._reach(begin), self._reach(end)
            if is_own:
                self._turn_starts[start] = begin
                starts_in_thinking = template.opens_thinking(self._text[:start]) if begin else opened
                turns.append(self._policy_turn(start, stop, starts_in_thinking))
            else:
                turns += [PlacedTurn(turn, start, [(start, stop)]) for turn in self._observed(start, stop)]
        self.layout = Layout(self._text, turns or [PlacedTurn(Turn(POLICY, ()), 0, [])], template.clean)

    @property
    def turns(self) -> list[Turn]:
        return [placed.turn for placed in self.layout.turns]

    def find_cuts(self, split: Split, max_steps: int) -> tuple[list[int], list[int]]:
        """Find where each step but the first begins, in tokens and in characters.

        A token that holds the end of one step and the start of the next belongs to the first, text and all, and the
        tokens of one character are never parted.
        """
        starts = self.layout.find_cuts(split, max_steps)
        found = {self._turn_starts.get(start) or self._boundary(start) for start in starts} - {len(self._ids)}
        cuts = []
        for begin, end in pairwise([*sorted(found), len(self._ids)]):
            text = self._template.clean(self._text[self._reach(begin) : self._reach(end)])
            if any(self._own[begin:end]) and text.strip():
                cuts.append(begin)
        return cuts, [self._reach(begin) for begin in cuts]

    def _observed(self, start: int, stop: int) -> list[Turn]:
        """The turns that the policy did not write, without the template's markup."""
        text = self._text[start:stop]
        if self._template.clean(text) == text:
            return [Turn("tool", (text.strip(),))]
        messages = reader_of(self._template).read_observation(text)
        return [Turn(message["role"], (message["content"],)) for message in messages]

    def _policy_turn(self, start: int, stop: int, opened: bool) -> PlacedTurn:
        text = self._text[start:stop]
        blocks, spans = [], []
        for passage in self._template.passages(text, opened):
            words = self._template.clean(text[passage.start : passage.end])
            blocks.append(Thinking(words) if passage.is_thinking else words)
            spans.append((start + passage.start, start + passage.end))
        return PlacedTurn(Turn(POLICY, tuple(blocks)), start, spans)

    def _reach(self, count: int) -> int:
        """How many characters of the text the first `count` tokens spell in full."""
        length, is_whole = self._agreement(count)
        if is_whole:
            return length
        # With byte fallback, half a character also garbles the whole characters in the bytes before it.
        return max(self._agreement(count - back)[0] for back in range(min(count + 1, _BYTES_A_CHARACTER)))

    def _boundary(self, characters: int) -> int:
        """The fewest tokens that spell so many characters and end between two; failing that, all."""
        total = len(self._ids)
        first = bisect_left(range(total), characters, key=self._reach)
        nearby = range(first, min(first + _LONGEST_STRADDLE, total))
        return next((count for count in nearby if self._agreement(count)[1]), total)

    def _agreement(self, count: int) -> tuple[int, bool]:
        """For how long the first `count` tokens read as the text does, and whether that is all of them.

        Whole prefixes are decoded, since a token alone may be half a character or lose its leading space.
        """
        if count not in self._agreements:
            prefix = decode(self._ids[:count], self._template)

            def departs(length: int) -> bool:
                return not self._text.startswith(prefix[:length])

            agreed = bisect_left(range(len(prefix) + 1), True, key=departs) - 1
            self._agreements[count] = agreed, agreed == len(prefix)
        return self._agreements[count]


def decode(ids: Sequence[int], template: ChatTemplate) -> str:
    """Decode with the control tokens, unless the tokenizer does not say which those are."""
    # Cleaning up spaces would let a later token change earlier text.
    skip = not template.control_tokens
    return template.tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def read_generated(completion: Any, ids: Sequence[int] | None, template: ChatTemplate, opened: bool) -> list[Turn]:
    """Read a completion that a trainer decoded from `ids`, with the marks of thinking that decoding may have dropped.

    Messages that the trainer parsed, or that something changed since, are taken as they are.
    """
    text = _lone_text(completion)
    if text is None:
        turns = chat.read_completion(completion)
        last_reply = None if ids is None else _reread_last_message(completion, ids, template)
        return [*turns[:-1], last_reply] if last_reply else turns
    if ids is None:
        return chat.read_completion(text, opened)
    if _letters(text) != _letters(template.tokenizer.decode(ids, skip_special_tokens=True)):
        return chat.read_completion(completion)
    turns = Decoded(ids, [True] * len(ids), template, opened).turns
    is_unchanged = turns[0].content == (text.strip("\n").rstrip(),)
    return [Turn(POLICY, (text,))] if is_unchanged else turns


def _reread_last_message(messages: Any, ids: Sequence[int], template: ChatTemplate) -> Turn | None:
    """Read an episode's last message from the ids that it ends with, since a parser takes cut-off thinking for text."""
    text = _lone_text(messages[-1:]) if isinstance(messages, list) else None
    letters = _letters(text or "")
    if not letters:
        return None

    def last_letters(count: int) -> str:
        return _letters(template.tokenizer.decode(ids[len(ids) - count :], skip_special_tokens=True))

    # The longest end of the ids that spells no more than the message, and so has its control tokens too.
    count = bisect_right(range(len(ids) + 1), len(letters), key=lambda count: len(last_letters(count))) - 1
    if last_letters(count) != letters:
        return None
    start = len(ids) - count
    opened = template.opens_thinking(decode(ids[:start], template))
    [turn] = Decoded(ids[start:], [True] * count, template, opened).turns
    return turn


def decodes_to(ids: Sequence[int], completion: Any, template: ChatTemplate) -> bool:
    """Whether `ids` spell `completion`, white space and markup aside."""
    decoded = [template.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False)]
    spellings = [_letters(without_think_tags(text)) for text in decoded]
    text = _lone_text(completion)
    if text is not None:
        return _letters(without_think_tags(text)) in spellings
    # Parsing a reply into fields drops its markup, so the policy's words need only occur in order.
    own = [turn for turn in chat.read_completion(completion) if turn.role == POLICY]
    words = [block for turn in own for block in turn.content if isinstance(block, str | Thinking)]
    remaining = iter(spellings[1])
    return all(letter in remaining for letter in _letters(text_of(words)))


def _lone_text(completion: Any) -> str | None:
    """The text of a completion that is nothing more than one."""
    if isinstance(completion, str):
        return completion
    if not (isinstance(completion, list) and len(completion) == 1 and isinstance(completion[0], dict)):
        return None
    message = {key: value for key, value in completion[0].items() if value or key == "content"}
    is_plain = message.keys() <= {"role", "content"} and message.get("role", POLICY) == POLICY
    return message["content"] if is_plain and isinstance(message.get("content"), str) else None


def _letters(text: str) -> str:
    return "".join(text.split())


def _runs(flags: Sequence[bool]) -> list[tuple[Span, bool]]:
    runs, begin = [], 0
    for flag, run in groupby(flags):
        end = begin + len(list(run))
        runs.append(((begin, end), bool(flag)))
        begin = end
    return runs
