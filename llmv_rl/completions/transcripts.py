"""Conversations as other tools save them, turned into ordinary chat messages."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from ..tables import parse_cell

Message = dict[str, Any]

_RESPONSES_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_ROLES = {"human": "user", "gpt": "assistant", "agent": "assistant", "model": "assistant", "observation": "tool"}
_ASKERS = ("system", "developer", "user")


def as_chat(value: Any) -> Any:
    """Return the messages that a cell spells out, or that are in ShareGPT's layout. Text stays text."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        listed = parse_cell(value)
        starts_with_content = re.match(r'\[\s*\{\s*"content"', value)
        # A model's own answer may be JSON too, and stays text.
        if isinstance(listed, list) and (starts_with_content or all(map(is_message, listed))):
            value = listed
    if isinstance(value, list) and all(map(_is_sharegpt, value)):
        return [{"role": _role(turn["from"]), "content": turn["value"]} for turn in value]
    return value


def is_message(value: Any) -> bool:
    """Return whether `value` is a chat message, a turn of ShareGPT's, or an item of OpenAI's Responses API."""
    if not isinstance(value, Mapping):
        return False
    return "role" in value or "tool_calls" in value or value.get("type") in _RESPONSES_ITEMS or _is_sharegpt(value)


def split_task(transcripts: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Return the opening that the transcripts share, if any, and what each goes on with.

    One transcript is split at the assistant's first turn, and several at the turn where they part.
    """
    if all(isinstance(text, str) and re.match(r"\s*Human: ", text) for text in transcripts):
        transcripts = [_split_turns(text.strip(), r"(?:^|\n\n)(Human|Assistant): ?") for text in transcripts]
    if not all(map(_is_a_list_of_objects, transcripts)):
        return None, list(transcripts)
    transcripts = [list(map(_with_usual_role, transcript)) for transcript in transcripts]
    first = transcripts[0]
    if all(transcript == first for transcript in transcripts):
        length = len(list(takewhile(_asks, first)))
    else:
        length = 0
        for index, turns in enumerate(zip(*transcripts, strict=False)):
            if any(turn != turns[0] for turn in turns):
                break
            if _asks(turns[0]):
                length = index + 1
    return first[:length] or None, [transcript[length:] for transcript in transcripts]


def decoded_prompt(text: str) -> Any:
    """Return the messages of a prompt that verl decoded, which leaves each role's name on a line; or else the text."""
    turns = _split_turns(text, r"(?:^|\n)(system|user|assistant)(?:\n|\Z)")
    if len(turns) < 2 or turns[-1]["role"] != "assistant":
        return text
    # A template may open the reply with tags of its own, but with no words.
    has_words = re.sub(r"<[^<>]*>|\s", "", turns[-1]["content"])
    return text if has_words else turns[:-1]


def agent_run(trajectory: Any) -> tuple[str | None, list[Message]]:
    """Return the instruction and the work of a run that Harbor recorded, as the paper's authors keep theirs."""
    steps: Any = trajectory.get("steps") if isinstance(trajectory, dict) else None
    if not (_is_a_list_of_objects(steps) and all("source" in step for step in steps)):
        raise ValueError("a trajectory needs a list of 'steps', each with a 'source'")
    for step in steps:
        if _role(step["source"]) not in (*_ASKERS, "assistant", "tool"):
            raise ValueError(f"a step's source must be system, user or agent, not {step['source']!r:.40}")
    opening = list(takewhile(lambda step: _role(step["source"]) != "assistant", steps))
    said = [_text(step.get("message")) for step in opening if _role(step["source"]) == "user"]
    # Some published runs have a stub such as "$3a" where the instruction was.
    instruction = "\n\n".join(text for text in said if text and not re.fullmatch(r"\$\w{0,3}", text))
    work = [message for step in steps[len(opening) :] for message in _step_messages(step)]
    return instruction or None, work


def _step_messages(step: Mapping[str, Any]) -> list[Message]:
    calls, observation = step.get("tool_calls") or [], step.get("observation") or {}
    results: Any = (observation.get("results") or []) if isinstance(observation, dict) else None
    if not (_is_a_list_of_objects(calls) and _is_a_list_of_objects(results)):
        raise ValueError(f"step {step.get('step_id')} needs lists of objects in 'tool_calls' and 'observation.results'")
    said = {
        "content": step.get("message") or "",
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": [{"type": "function", "function": _function(call)} for call in calls],
    }
    messages = [{"role": _role(step["source"]), **said}] if any(said.values()) else []
    return messages + [{"role": "tool", "content": result.get("content") or ""} for result in results]


def _function(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments")
    # What was typed reads better, and costs fewer tokens, than its JSON.
    if isinstance(arguments, dict) and arguments.keys() - {"duration"} == {"keystrokes"}:
        arguments = arguments["keystrokes"]
    return {"name": call.get("function_name") or call.get("tool_name") or call.get("name"), "arguments": arguments}


def _is_sharegpt(turn: Any) -> bool:
    return isinstance(turn, Mapping) and "from" in turn and "value" in turn


def _is_a_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(member, dict) for member in value)


def _with_usual_role(message: Message) -> Message:
    return message | {"role": _role(message["role"])} if isinstance(message.get("role"), str) else message


def _role(name: Any) -> str:
    role = str(name).strip().lower()
    return _ROLES.get(role, role)


def _asks(turn: Mapping[str, Any]) -> bool:
    return turn.get("role") in _ASKERS


def _split_turns(text: str, speaker: str) -> list[Message]:
    before, *pieces = re.split(speaker, text)
    turns = [{"role": _role(name), "content": said} for name, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return [] if before.strip() else turns


def _text(message: Any) -> str:
    if isinstance(message, list):
        return "\n".join(str(part.get("text") or "") for part in message if isinstance(part, dict)).strip()
    return str(message or "").strip()
