"""Chat messages, read back from text or tokens that a trainer has already put in the policy's chat template."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from .template import FOLLOW_UP, MARKER, PROBE_CALL, QUESTION, REPLY, ChatTemplate, any_of, shared_start

Messages = list[dict[str, Any]]

_SYSTEM, _RESULT, _NEXT_RESULT = "ProbeSystem", "ProbeResult", "ProbeNextResult"
_TOOL = PROBE_CALL["function"]["name"]
# Some templates state the day's date.
_DATE = re.compile(r"\d+ [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d+, \d{4}|\d{4}-\d\d-\d\d")
_ASKED, _REPLIED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": REPLY}
_NEVER = "(?!)"


class MessageReader:
    """Takes a policy's chat template off again. Get one with `MessageReader.of`."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._learn_turns()
        self._learn_tool_results()
        self._learn_preamble()

    @staticmethod
    def of(tokenizer: Any, template_kwargs: dict[str, Any] | None = None) -> "MessageReader":
        return reader_of(ChatTemplate.of(tokenizer, template_kwargs))

    def read_prompt(self, text: str) -> str | Messages:
        """The messages of a prompt, less the system prompt that the template adds by itself.

        Text that is not in this template, such as a base model's prompt, loses only its control tokens.
        """
        if not all(opening and opening in text for opening in (self._user_opening, self._policy_opening)):
            return self.template.clean(text)
        conversation, _, prefilled = text.rpartition(self._policy_opening)
        start = conversation.find(self._user_opening)
        messages = self._system_messages(conversation[: max(start, 0)])
        openings = re.compile(
            rf"(?P<tool>{self._tool_opening})|(?P<user>{re.escape(self._user_opening)})"
            rf"|(?P<assistant>{re.escape(self._policy_opening)})"
        )
        found = list(openings.finditer(conversation, max(start, 0)))
        ends = [opening.start() for opening in found[1:]] + [len(conversation)]
        for opening, end in zip(found, ends, strict=False):
            body = conversation[opening.end() : end]
            if opening["assistant"]:
                messages.append(self.read_generation(body.lstrip(" ")))
            else:
                messages.append({"role": "tool" if opening["tool"] else "user", "content": self._content(body)})
        if started := self.read_generation(prefilled)["content"]:
            messages.append({"role": "assistant", "content": started})
        return messages

    def read_generation(self, text: str, opened: bool = False, cut_off: bool = False) -> dict[str, Any]:
        """One generation, decoded with its control tokens, as ONE message of the policy's, whatever it spells."""
        thinking: list[str] = []
        reply: list[str] = []
        for start, end, is_thinking in self.template.passages(text, opened):
            (thinking if is_thinking else reply).append(self.template.clean(text[start:end]))
        message: dict[str, Any] = {"role": "assistant", "content": "\n\n".join(reply)}
        if thinking:
            message["reasoning_content"] = "\n\n".join(thinking)
        if cut_off:
            message["cut_off"] = True
        return message

    def read_observation(self, text: str) -> Messages:
        """What the environment put between two generations: a user's message, or the results of tools.

        Only the start of `text` decides the role, so a tool that echoes the policy's words cannot become a user.
        """
        if self._policy_opening and self._policy_opening in text:
            text = text.rpartition(self._policy_opening)[0]
        text = self._without_stops(text)
        if opening := re.match(self._tool_opening, text):
            results = re.split(self._tool_separator, text[opening.end() :])
            return [{"role": "tool", "content": self._content(result)} for result in results]
        is_user = bool(self._user_opening) and text.startswith(self._user_opening)
        has_markup = self.template.clean(text) != text
        content = self._content(text.removeprefix(self._user_opening))
        return [{"role": "user" if is_user or not has_markup else "tool", "content": content}] if content else []

    def read_episode(self, prompt: str, ids: Sequence[int], mask: Sequence[int], cut_off: bool = False) -> Messages:
        """The messages of a response, given `mask`, which is 1 on the policy's own tokens."""
        messages: Messages = []
        before = prompt
        for is_policys, run in groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1])):
            text = self.decode([token for token, _ in run])
            if is_policys:
                messages.append(self.read_generation(text, self.template.opens_thinking(before)))
            else:
                messages += self.read_observation(text)
            before = text
        if not messages:
            messages.append(self.read_generation(""))
        if cut_off and messages[-1]["role"] == "assistant":
            messages[-1]["cut_off"] = True
        return messages

    def find_mask(self, ids: Sequence[int]) -> list[int]:
        """Which tokens of an episode the policy wrote: those from each of its headers up to the next stop token.

        The policy cannot write past a stop token, and letters that only spell one are other tokens. But a tool's
        output may hold any token, so check the result against the trainer's own count of turns.
        """
        control = self.template.control_tokens
        prompt = self.template.generation_prompt
        header = prompt[prompt.rfind(self._policy_opening) :]
        header_ids = self.template.tokenizer.encode(header, add_special_tokens=False)
        mask: list[int] = []
        while len(mask) < len(ids):
            mask.append(1)
            if control.get(ids[len(mask) - 1], "") in self._stops:
                end = _end_of(header_ids, ids, start=len(mask))
                is_another_channel = end - len(mask) == len(header_ids)
                mask += [int(is_another_channel)] * (end - len(mask))
        return mask

    def opens_a_turn(self, text: str) -> bool:
        """Whether `text` spells the start of a user's or a tool's turn."""
        return re.search(rf"{self._tool_opening}|{re.escape(self._user_opening) or _NEVER}", text) is not None

    def decode(self, ids: Sequence[int]) -> str:
        return self.template.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _learn_turns(self) -> None:
        template = self.template
        conversation = template.render([_ASKED, _REPLIED, {"role": "user", "content": FOLLOW_UP}])
        self._user_opening = self._without_stops(_between(conversation, REPLY, FOLLOW_UP))
        user_closing = shared_start(template.render([_ASKED]).partition(QUESTION)[2], template.header)
        # In Mistral's templates, one marker ends the user's turn and opens the policy's.
        self._policy_opening = template.header.removeprefix(user_closing).strip() or self._without_stops(
            template.header
        )
        self._closings = {*MARKER.findall(template.header), *template.stops}
        self._stops = {*template.stops, getattr(template.tokenizer, "eos_token", None)}

    def _learn_tool_results(self) -> None:
        called = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        result = {"role": "tool", "name": _TOOL, "tool_call_id": PROBE_CALL["id"]}
        results = [result | {"content": _RESULT}, result | {"content": _NEXT_RESULT}]
        call = self.template.render([_ASKED, called]).partition(QUESTION)[2]
        episode = self.template.render([_ASKED, called, *results, _REPLIED]).partition(QUESTION)[2]
        self._tool_opening = self._tool_separator = _NEVER
        if _RESULT in episode and self._policy_opening:
            self._tool_opening = _pattern_of(self._tool_opening_of(call, episode.partition(_RESULT)[0]))
            self._tool_separator = _pattern_of(_between(episode, _RESULT, _NEXT_RESULT))
            closing = _between(episode, _NEXT_RESULT, REPLY).partition(self._policy_opening)[0]
            self._closings.update(MARKER.findall(closing))
            self._stops.update(MARKER.findall(call)[-1:])

    def _learn_preamble(self) -> None:
        """Learn what the template writes by itself before the first message of the user's."""
        preambles = [
            self.template.render([*system, _ASKED], enable_thinking=is_on).partition(QUESTION)[0]
            for system in ([], [{"role": "system", "content": _SYSTEM}])
            for is_on in (True, False)
        ]
        self._preamble_markers = any_of(MARKER.findall("".join(preambles)))
        lines = [_DATE.sub("", line.strip()) for preamble in preambles for line in self._lines(preamble)]
        self._template_lines = set(lines)
        around_system = next((line for line in lines if _SYSTEM in line), "")
        self._before_system, _, self._after_system = around_system.partition(_SYSTEM)

    def _tool_opening_of(self, call: str, before_result: str) -> str:
        """What follows the policy's call, up to the tool's own words."""
        if before_result.startswith(call):
            return self._without_stops(before_result[len(call) :])
        # The template writes a call differently once it has been answered, but ends it with the same marker.
        shared = [marker for marker in MARKER.findall(call) if marker in before_result]
        return self._without_stops(before_result.rpartition(shared[-1])[2]) if shared else ""

    def _system_messages(self, preamble: str) -> Messages:
        lines = self._lines(preamble)
        own = [line for line in lines if not line.strip() or _DATE.sub("", line.strip()) not in self._template_lines]
        content = self.template.clean("\n".join(own)).strip()
        content = content.removeprefix(self._before_system).removesuffix(self._after_system)
        return [{"role": "system", "content": content}] if content else []

    def _lines(self, preamble: str) -> list[str]:
        return self._preamble_markers.sub("\n", preamble).split("\n")

    def _without_stops(self, text: str) -> str:
        """`text` less the markers that end the turn before it. A marker that is all there is also opens the next."""
        text = text.strip()
        while stop := next((stop for stop in self.template.stops if text.startswith(stop) and text != stop), None):
            text = text.removeprefix(stop).lstrip()
        return text

    def _content(self, body: str) -> str:
        body = body.strip()
        while closing := next((closing for closing in self._closings if body.endswith(closing)), None):
            body = body.removesuffix(closing).rstrip()
        return self.template.clean(body).strip()


@lru_cache(maxsize=8)
def reader_of(template: ChatTemplate) -> MessageReader:
    return MessageReader(template)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _pattern_of(markup: str) -> str:
    """A pattern for markup that may hold the name of any tool, or the id of any call."""
    pattern = re.escape(markup.strip())
    for planted in (PROBE_CALL["id"], _TOOL):
        pattern = pattern.replace(planted, r"[\w.-]{0,100}")
    return pattern or _NEVER


def _end_of(part: Sequence[int], ids: Sequence[int], start: int) -> int:
    """The index after the next occurrence of `part`, or else the end."""
    for index in range(start, len(ids)):
        if part and ids[index] == part[0] and list(ids[index : index + len(part)]) == list(part):
            return index + len(part)
    return len(ids)
