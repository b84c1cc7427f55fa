"""What the policy's tokenizer and chat template say about a completion: where its thinking is, and what is markup.

Each family of models spells these things in its own way. We learn the spelling by rendering short probe conversations
through the template, and reading what it puts around the words that we planted.
"""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from cachetools import LRUCache, cached

from ..text import Passage, find_passages

Message = Mapping[str, Any]

# The shape of a template's markup, such as `<|im_end|>` or `[THINK]`, whether or not it is a token.
MARKER = re.compile(r"<[^\s<>]{1,40}>|\[/?[A-Z_]{2,40}\]")

# The words that the probes plant.
QUESTION, THOUGHT, REPLY, FOLLOW_UP = "ProbeQuestion", "ProbeThought", "ProbeReply", "ProbeFollowUp"
_ASKED = {"role": "user", "content": QUESTION}
_REPLIED = {"role": "assistant", "content": REPLY}
PROBE_CALL: dict[str, Any] = {
    "type": "function",
    "id": "probecall",
    "function": {"name": "probe", "arguments": {"key": "value"}},
}

# Only for a template that shows nothing of its model's thinking. Added tokens are then all that there is to go on.
_THINKING_TOKEN = re.compile(r"\W+(?:\w+:)?(?:start_|begin_|(?P<ends>end_))?(?:of_)?th(?:ink|inking|ought)\W+", re.I)


@dataclass(frozen=True)
class Tags:
    """Thinking that stands between two markers, as in `[THINK]...[/THINK]`."""

    opening: str
    closing: str

    def passages(self, text: str, opened: bool) -> Iterable[Passage]:
        if self == THINK_TAGS:
            return find_passages(text, opened or None)
        opening = re.escape(self.opening)
        if (marker := MARKER.match(self.opening)) and marker[0] != self.opening:
            # A name follows the marker, as in `<|channel>thought`, and a generation may be cut off between the two.
            opening += rf"|{re.escape(marker[0])}"
        passages: list[Passage] = []
        start, is_thinking = 0, opened
        for tag in re.finditer(rf"(?P<opening>{opening})|{re.escape(self.closing)}", text):
            opens = tag["opening"] is not None
            closes_the_prompts_tag = not opens and not passages
            if not (opens or is_thinking or closes_the_prompts_tag):
                continue
            passages.append(Passage(start, tag.start(), is_thinking or closes_the_prompts_tag))
            start, is_thinking = tag.end(), opens
        return [*passages, Passage(start, len(text), is_thinking)]


THINK_TAGS = Tags("<think>", "</think>")


@dataclass(frozen=True)
class Channels:
    """Thinking that is a message of its own, whose header names its channel. The examples are gpt-oss's."""

    opening: str  # <|channel|>analysis<|message|>
    closing: str  # <|end|>
    role: str  # <|start|>assistant
    reply_opening: str  # <|channel|>final<|message|>

    def passages(self, text: str, opened: bool) -> Iterator[Passage]:
        start = 0
        for message in text.split(self.closing):
            end = start + len(message)
            if start == 0 and opened:
                yield Passage(start, end, True)
            elif found := self._read_header(message, is_first=start == 0):
                yield Passage(start + found[0], end, found[1])
            start = end + len(self.closing)

    def _read_header(self, message: str, is_first: bool) -> tuple[int, bool] | None:
        """Where a message's text begins, and whether it is thinking. `None` if it was cut off in its header."""
        if not is_first and self.role.startswith(message.strip()):
            return None
        rest = message.lstrip().removeprefix(self.role).lstrip()
        start = len(message) - len(rest)
        for opening, is_thinking in ((self.opening, True), (self.reply_opening, False)):
            if opening.startswith(rest):
                return None
            if rest.startswith(opening):
                return start + len(opening), is_thinking
        end_of_header = MARKER.findall(self.opening)[-1]
        if not self.reply_opening.endswith(end_of_header):
            return start, False
        header, found, _ = rest.partition(end_of_header)
        if not found:
            has_header = not is_first or rest.startswith(tuple(MARKER.findall(self.opening)))
            return None if has_header else (start, False)
        # A header may say more than its channel, such as the tool that the message is for.
        for opening, is_thinking in ((self.opening, True), (self.reply_opening, False)):
            if re.search(rf"{re.escape(opening.removesuffix(end_of_header))}(?!\w)", header):
                return start + len(header) + len(end_of_header), is_thinking
        return start, False  # A call keeps its header, which names the tool.


class ChatTemplate:
    """A policy's chat template and control tokens. Get one with `ChatTemplate.of`."""

    def __init__(self, processor: Any, template_kwargs: Mapping[str, Any]) -> None:
        self._processor = processor  # Held, so that no other object takes the id under which this is cached.
        is_tokenizer = hasattr(processor, "all_special_ids")
        self.tokenizer = processor if is_tokenizer else getattr(processor, "tokenizer", processor)
        self._renderer = processor if getattr(processor, "chat_template", None) else self.tokenizer
        self._kwargs = dict(template_kwargs)
        self._source = str(self._kwargs.get("chat_template") or getattr(self._renderer, "chat_template", None) or "")
        self._added_tokens, self.control_tokens = _read_vocabulary(self.tokenizer)
        self._control = any_of(self.control_tokens.values())

    @staticmethod
    def of(tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> "ChatTemplate":
        """The template of a tokenizer or processor, under a trainer's `chat_template_kwargs`. It is learnt once."""
        return _learnt(tokenizer, template_kwargs or {})

    def is_control(self, token_id: int) -> bool:
        return token_id in self.control_tokens

    def opens_thinking(self, prompt: str | Sequence[Message]) -> bool:
        """Whether a completion of `prompt` starts inside its thinking. A string is what the policy was really given."""
        if isinstance(prompt, str):
            text = prompt
        else:
            text = self.render(prompt, add_generation_prompt=True) or self.generation_prompt
        if text.rstrip().endswith(self.markup.opening):
            return True
        if not self.header or self.header not in text:
            return False
        prefilled = text.rpartition(self.header)[2].lstrip()
        return prefilled.startswith(self.markup.opening) and self.markup.closing not in prefilled

    def passages(self, text: str, opened: bool) -> list[Passage]:
        """The thinking and the reply of one generation, which was decoded with its control tokens."""
        # A model that has no markup of its own cannot close thinking that nothing has opened.
        found = find_passages(text, opened) if self._never_thinks else self.markup.passages(text, opened)
        trimmed = [self._trim(text, passage) for passage in found]
        return [passage for passage in trimmed if passage.start < passage.end]

    def clean(self, text: str) -> str:
        """`text` without its control tokens. Two words that only such a token parted stay apart."""
        kept: list[str] = []
        for piece in filter(None, self._control.split(text)):
            if kept and not kept[-1][-1].isspace() and not piece[0].isspace():
                kept.append("\n\n")
            kept.append(piece)
        return "".join(kept)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, **options: Any) -> str:
        """The conversation as the policy reads it. Empty if there is no template, or if it refuses these messages."""
        if self._wants_blocks:
            messages = [_with_blocks(message) for message in messages]
        return self._apply(messages, add_generation_prompt=add_generation_prompt, **options)

    @cached_property
    def generation_prompt(self) -> str:
        """All that the template writes after the user's words, before the policy starts."""
        return self._after_question([], add_generation_prompt=True)

    @cached_property
    def header(self) -> str:
        """What stands between the user's words and the policy's, less any markup of thinking."""
        waiting = self._after_question([], add_generation_prompt=True, enable_thinking=True)
        replied = self._after_question([_REPLIED], enable_thinking=True).partition(REPLY)[0]
        return re.sub(r"</?think>.*", "", shared_start(waiting, replied), flags=re.DOTALL)

    @cached_property
    def stops(self) -> list[str]:
        """The markers with which the policy ends its turn."""
        ending = self._after_question([_REPLIED]).partition(REPLY)[2].partition(self.header or QUESTION)[0]
        before_user = self._after_question([_REPLIED, {"role": "user", "content": FOLLOW_UP}]).partition(REPLY)[2]
        return MARKER.findall(ending) + MARKER.findall(before_user.partition(FOLLOW_UP)[0])[:1]

    @cached_property
    def markup(self) -> Tags | Channels:
        """How this family sets its thinking apart. A model with no markup of its own is taught `<think>` by prompts."""
        if THINK_TAGS.closing in self._source:
            return THINK_TAGS
        return (
            self._markup_of_rendered_thinking()
            or self._markup_of_skipped_thinking()
            or self._markup_of_removed_thinking()
            or self._markup_of_added_tokens()
            or THINK_TAGS
        )

    @cached_property
    def _never_thinks(self) -> bool:
        knows_the_tag = THINK_TAGS.closing in self._source or THINK_TAGS.closing in self._added_tokens
        return bool(self._source) and self.markup == THINK_TAGS and not knows_the_tag

    def _markup_of_rendered_thinking(self) -> Tags | Channels | None:
        """The usual case: the template renders a message's reasoning, though perhaps only beside a tool call."""
        blocks = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": REPLY}]
        fields = [{key: THOUGHT} for key in ("reasoning_content", "thinking", "reasoning")]
        replies = [_REPLIED | field for field in fields] + [{"role": "assistant", "content": blocks}]
        calls = [{"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]} | field for field in fields]
        for message in replies + calls:
            before, found, after = self._after_question([message], enable_thinking=True).partition(THOUGHT)
            opening = before.removeprefix(self.header).strip()
            closing = MARKER.match(after.lstrip())
            if not (found and closing and MARKER.search(opening)):
                continue
            between = after.lstrip()[closing.end() :].partition(REPLY)[0].strip()
            role = _overlap(self.header, between)
            if MARKER.search(role):
                return Channels(opening, closing[0], role, between.removeprefix(role).strip())
            return Tags(opening, closing[0])
        return None

    def _markup_of_skipped_thinking(self) -> Tags | None:
        """With thinking switched off, a template may write an empty thought for the model."""
        prompt = self._after_question([], add_generation_prompt=True, enable_thinking=False)
        empty_thought = prompt.removeprefix(self.header).strip()
        markers = MARKER.findall(empty_thought)
        if prompt.startswith(self.header) and len(markers) == 2 and empty_thought.endswith(markers[1]):
            return Tags(empty_thought.removesuffix(markers[1]).strip(), markers[1])
        return None

    def _markup_of_removed_thinking(self) -> Tags | None:
        """A template may know its thinking only in that it removes it from earlier replies."""

        def keeps_only_the_reply(content: str) -> bool:
            text = self._after_question([{"role": "assistant", "content": content}])
            return REPLY in text and THOUGHT not in text

        markers = sorted(set(MARKER.findall(self._source)))
        for opening in markers:
            if keeps_only_the_reply(REPLY + opening + THOUGHT):
                for closing in markers:
                    if keeps_only_the_reply(opening + THOUGHT + closing + REPLY):
                        return Tags(opening, closing)
        return None

    def _markup_of_added_tokens(self) -> Tags | None:
        found = [match for token in self._added_tokens if (match := _THINKING_TOKEN.fullmatch(token))]
        closings = [match[0] for match in found if match["ends"] or "/" in match[0]]
        openings = [match[0] for match in found if match[0] not in closings]
        if len(openings) == len(closings) == 1:
            return Tags(openings[0], closings[0])
        return None

    @cached_property
    def _wants_blocks(self) -> bool:
        """Whether the template reads a message's content only as a list of blocks, as some vision models' do."""
        return QUESTION not in self._apply([_ASKED])

    @cached_property
    def _trailing(self) -> re.Pattern[str]:
        return any_of([*self.control_tokens.values(), *self.stops])

    def _after_question(self, messages: Sequence[Message], **options: Any) -> str:
        return self.render([_ASKED, *messages], **options).partition(QUESTION)[2]

    def _apply(self, messages: Sequence[Message], **options: Any) -> str:
        if not self._source:
            return ""
        try:
            return self._renderer.apply_chat_template(list(messages), **self._kwargs | options | {"tokenize": False})
        except Exception:  # A template is a program, and can refuse a conversation with any error.
            return ""

    def _trim(self, text: str, passage: Passage) -> Passage:
        """Take blank space and control tokens off both ends. The first line keeps its indentation."""
        start, end = passage.start, passage.end
        for token in reversed(list(self._trailing.finditer(text, start, end))):
            if text[token.end() : end].strip():
                break
            end = token.start()
        for token in self._control.finditer(text, start, end):
            if text[start : token.start()].strip():
                break
            start = token.end()
        end = start + len(text[start:end].rstrip())
        if start > passage.start or self.markup != THINK_TAGS:
            blank = text[start : end - len(text[start:end].lstrip())]
            _, line_break, indentation = blank.rpartition("\n")
            start += len(blank) - (len(indentation) if line_break else 0)
        return Passage(start, end, passage.is_thinking)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the strings, and prefers the longest."""
    longest_first = sorted({string for string in strings if string.strip()}, key=lambda string: (-len(string), string))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def shared_start(first: str, second: str) -> str:
    """What both texts begin with, less any marker that they share only in part."""
    return re.sub(r"<[^\s>]*\Z", "", commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def _cache_key(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> tuple[int, str, str]:
    return id(tokenizer), str(getattr(tokenizer, "chat_template", None)), repr(template_kwargs)


@cached(LRUCache(maxsize=8), key=_cache_key, lock=threading.Lock())
def _learnt(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> ChatTemplate:
    return ChatTemplate(tokenizer, template_kwargs)


def _read_vocabulary(tokenizer: Any) -> tuple[list[str], dict[int, str]]:
    """All added tokens, and by id the control tokens, which decoding would skip."""
    try:
        added = tokenizer.added_tokens_decoder
    except (AttributeError, NotImplementedError):  # Mistral's own tokenizer lists only its special tokens.
        added = {}
    control = {token_id: token.content for token_id, token in added.items() if token.special}
    for token_id in set(getattr(tokenizer, "all_special_ids", ())) - set(control):
        control[token_id] = tokenizer.decode([token_id], skip_special_tokens=False)
    return sorted({*control.values(), *(token.content for token in added.values())}), control


def _with_blocks(message: Message) -> Message:
    if isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _overlap(first: str, second: str) -> str:
    """The longest end of `first` with which `second` begins."""
    return next(first[start:] for start in range(len(first) + 1) if second.startswith(first[start:]))
