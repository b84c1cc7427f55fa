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
    """Text stays text. Messages may be spelt out in a cell, or be in ShareGPT's layout."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        listed = parse_cell(value)  # A model's own answer may be JSON too, and stays text.
        if isinstance(listed, list) and (all(map(is_message, listed)) or re.match(r'\[\s*\{\s*"content"', value)):
            value = listed
    if isinstance(value, list) and all(isinstance(each, dict) and each.keys() >= {"from", "value"} for each in value):
        return [{"role": _role(each["from"]), "content": each["value"]} for each in value]
    return value


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_an_item = value.get("type") in _RESPONSES_ITEMS
    return is_an_item or bool(value.keys() & {"role", "tool_calls"}) or value.keys() >= {"from", "value"}


def split_task(transcripts: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The opening that the transcripts share, if any, and what each goes on with.

    One transcript is split at the assistant's first turn, and several at the turn where they part.
    """
    if all(isinstance(each, str) and re.match(r"\s*Human: ", each) for each in transcripts):
        transcripts = [_turns(each.strip(), r"(?:^|\n\n)(Human|Assistant): ?") for each in transcripts]
    if not all(isinstance(each, list) and all(isinstance(turn, dict) for turn in each) for each in transcripts):
        return None, list(transcripts)
    transcripts = [list(map(_message, each)) for each in transcripts]
    first = transcripts[0]
    if all(each == first for each in transcripts):
        length = len(list(takewhile(_asks, first)))
    else:
        alike = (all(turn == turns[0] for turn in turns) for turns in zip(*transcripts, strict=False))
        shared = first[: len(list(takewhile(bool, alike)))]
        length = max((index + 1 for index, turn in enumerate(shared) if _asks(turn)), default=0)
    return first[:length] or None, [each[length:] for each in transcripts]


def decoded_prompt(text: str) -> Any:
    """verl decodes a prompt without its special tokens, which leaves each role's name on a line."""
    turns = _turns(text, r"(?:^|\n)(system|user|assistant)(?:\n|\Z)")
    if len(turns) < 2 or turns[-1]["role"] != "assistant" or re.sub(r"</?think>|\s", "", turns[-1]["content"]):
        return text
    return turns[:-1]


def agent_run(trajectory: Any) -> tuple[str | None, list[Message]]:
    """The instruction and the work of a run that Harbor recorded, which is how the paper's authors keep theirs."""
    steps = trajectory.get("steps") if isinstance(trajectory, dict) else None
    if not (isinstance(steps, list) and all(isinstance(step, dict) and "source" in step for step in steps)):
        raise ValueError("a trajectory needs a list of 'steps', each with a 'source'")
    if odd := [step["source"] for step in steps if _role(step["source"]) not in (*_ASKERS, "assistant", "tool")]:
        raise ValueError(f"a step's source must be system, user or agent, not {odd[0]!r:.40}")
    opening = list(takewhile(lambda step: _role(step["source"]) != "assistant", steps))
    said = [_text(step.get("message")) for step in opening if _role(step["source"]) == "user"]
    # Some published runs have a stub such as "$3a" where the instruction was.
    instruction = "\n\n".join(text for text in said if text and not re.fullmatch(r"\$\w{0,3}", text))
    return instruction or None, [message for step in steps[len(opening) :] for message in _step_messages(step)]


def _step_messages(step: Mapping[str, Any]) -> list[Message]:
    calls, observation = step.get("tool_calls") or [], step.get("observation") or {}
    results = observation.get("results") or [] if isinstance(observation, dict) else None
    if not all(isinstance(part, list) and all(isinstance(each, dict) for each in part) for part in (calls, results)):
        raise ValueError(f"step {step.get('step_id')} needs lists of objects in 'tool_calls' and 'observation.results'")
    turn = {
        "role": _role(step["source"]),
        "content": step.get("message") or "",
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": [{"type": "function", "function": _function(call)} for call in calls],
    }
    spoke = any(value for key, value in turn.items() if key != "role")
    return [turn] * spoke + [{"role": "tool", "content": result.get("content") or ""} for result in results or ()]


def _function(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments")
    # What was typed reads better, and costs fewer tokens, than its JSON.
    if isinstance(arguments, dict) and arguments.keys() - {"duration"} == {"keystrokes"}:
        arguments = arguments["keystrokes"]
    return {"name": call.get("function_name") or call.get("tool_name") or call.get("name"), "arguments": arguments}


def _message(message: Message) -> Message:
    return message | {"role": _role(message["role"])} if isinstance(message.get("role"), str) else message


def _role(name: Any) -> str:
    role = str(name).strip().lower()
    return _ROLES.get(role, role)


def _asks(turn: Mapping[str, Any]) -> bool:
    return turn.get("role") in _ASKERS


def _turns(text: str, speaker: str) -> list[Message]:
    before, *pieces = re.split(speaker, text)
    turns = [{"role": _role(name), "content": said} for name, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return [] if before.strip() else turns


def _text(message: Any) -> str:
    if isinstance(message, list):
        return "\n".join(str(part.get("text") or "") for part in message if isinstance(part, dict)).strip()
    return str(message or "").strip()
