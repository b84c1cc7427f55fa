"""Prompts and completions, as strings or chat messages, become turns; and turns become messages again to be saved."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from ..trajectory import (
    POLICY,
    Block,
    Call,
    Frame,
    Task,
    Thinking,
    Turn,
    as_frame,
    is_missing,
    read_blocks,
    without_nulls,
)

Message = Mapping[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
# Where a data set or a processor means an image to go. Within a sentence, `<image>` may be an SVG element.
_IMAGE_PLACEHOLDER = re.compile(
    r"\A\s*+<image>(?! (?:is|tag|element)\b)|<image[ _]?\d++>|<\|image(?:_pad|_\d++)?\|>|<start_of_image>"
)
_IMAGE_TAG_BY_ITSELF = re.compile(r"^[^\S\n]*+<image>|<image>[^\S\n]*+$", re.MULTILINE)
_SPEAKS_OF_MARKUP = re.compile(r"</image>|\b(?:svg|xml|html)\b", re.IGNORECASE)


class Problem(NamedTuple):
    """A prompt's task, and the images that it refers to."""

    task: Task
    images: tuple[Frame, ...]


def read_prompt(prompt: Any, images: Sequence[Any] = ()) -> Problem:
    """Read a prompt. A lone message of the user's is the task as it stands, and a conversation keeps its turns.

    As in TRL, `images` fill the prompt's empty image blocks, or stand for them if there are none.
    """
    if isinstance(prompt, str):
        turns: Sequence[Turn] = [Turn("user", (prompt,))]
        found = list(images)
    else:
        messages, found = _take_images(_as_messages(prompt), images)
        turns = [_read_message(message) for message in messages]
    frames = tuple(_load_image(image) for image in found)
    _check_placeholders(turns, len(frames))
    if len(turns) == 1 and turns[0].role == "user" and all(isinstance(block, str) for block in turns[0].content):
        return Problem(turns[0].reply, frames)
    return Problem(tuple(turns), frames)


def read_completion(completion: Any, opened: bool = False) -> list[Turn]:
    """Read a completion as one turn a message. `opened` says that a plain text starts inside its thinking."""
    if isinstance(completion, str):
        return [Turn(POLICY, read_blocks(completion, opened or None))]
    return [_read_message(message) for message in _as_messages(completion)] or [Turn(POLICY, ())]


def reply_text(turns: Sequence[Turn]) -> str:
    """What the policy said, without its thinking, its calls or anyone else's turns."""
    return "\n\n".join(turn.reply for turn in turns if turn.role == POLICY and turn.reply)


def as_messages(turns: Task | Sequence[Turn]) -> list[dict[str, Any]]:
    """Write turns as JSON that reads back as the same turns. An image leaves only an empty block."""
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    messages = []
    for turn in turns:
        is_one_text = len(turn.content) == 1 and isinstance(turn.content[0], str)
        content = turn.content[0] if is_one_text else [_block_as_json(block) for block in turn.content]
        message = {"role": turn.role, "content": content, "name": turn.name, "cut_off": turn.cut_off or None}
        messages.append(without_nulls(message))
    return messages


def _block_as_json(block: Block) -> dict[str, Any]:
    if isinstance(block, Thinking):
        return {"type": "thinking", "thinking": block.text}
    if isinstance(block, Call):
        return {"type": "tool_use", "name": block.name, "input": block.text}
    return {"type": "image"} if isinstance(block, Frame) else {"type": "text", "text": block}


def _as_messages(value: Any) -> list[Message]:
    messages = [value] if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise ValueError(f"a prompt or completion must be a string or a list of chat messages, not {value!r:.80}")
    tool_names = {item["call_id"]: item["name"] for item in messages if item.get("call_id") and item.get("name")}
    messages = [item if item.get("role") else _from_responses_item(item, tool_names) for item in messages]
    for message in messages:
        if not message.keys() & {"content", "tool_calls", "function_call", "refusal", *_REASONING_KEYS}:
            raise ValueError(f"a chat message needs 'content' or 'tool_calls', but has only {sorted(message)}")
    return _in_order_of_calls([part for message in messages for part in _with_results_apart(message)])


def _with_results_apart(message: Message) -> list[Message]:
    """Anthropic's API puts a tool's result in a block of someone else's message. It becomes a message of its own."""
    content = message.get("content", "")
    if not _is_list_of_blocks(content) or not any(map(_is_result, content)):
        return [message]
    parts: list[Message] = []
    for is_result, run in groupby(content, key=_is_result):
        if not is_result:
            parts.append({"role": message.get("role"), "content": list(run)})
            continue
        for block in run:
            role = "tool error" if block.get("is_error") else "tool"
            parts.append({"role": role, "content": block.get("content"), "tool_call_id": block.get("tool_use_id")})
    return parts


def _is_result(block: Message) -> bool:
    return str(block["type"]).endswith("tool_result")


def _in_order_of_calls(messages: Sequence[Message]) -> list[Message]:
    """Ids are not shown, so the results of parallel calls are put in the order of those calls."""
    places: dict[Any, int] = {}
    ordered: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: bool(message.get("tool_call_id"))):
        if are_results:
            ordered += sorted(run, key=lambda result: places.get(result["tool_call_id"], len(places)))
            continue
        for message in run:
            ordered.append(message)
            calls = [*_calls_of(message), *(message["content"] if _is_list_of_blocks(message.get("content")) else ())]
            if calls:
                places = {call.get("id"): place for place, call in enumerate(calls)}
    return ordered


def _calls_of(message: Message) -> list[Message]:
    return [call for call in [*(without_nulls(message.get("tool_calls")) or ()), message.get("function_call")] if call]


def _from_responses_item(item: Message, tool_names: Mapping[Any, str]) -> Message:
    """OpenAI's Responses API gives calls, their results and reasoning as items of their own, with no role."""
    kind = str(item.get("type"))
    if kind.endswith("_call_output"):
        return {"role": "tool", "name": tool_names.get(item.get("call_id")), "content": item.get("output")}
    if kind == "reasoning":
        return {"reasoning": item.get("content") or item.get("summary"), "content": None}
    if not kind.endswith("_call"):
        return item
    details = {key: value for key, value in item.items() if key not in ("type", "id", "call_id", "name", "status")}
    details = without_nulls(details)
    arguments = details["input"] if details.keys() == {"input"} else details.get("arguments", details)
    return {"tool_calls": [{"name": item.get("name") or kind.removesuffix("_call"), "arguments": arguments}]}


def _read_message(message: Message) -> Turn:
    role = str(message.get("role") or POLICY)
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    try:
        blocks: list[Block] = [Thinking(_untagged(text)) for text in _read_content(reasoning) if isinstance(text, str)]
        blocks += _read_content(message.get("content")) + _read_content(message.get("refusal"))
        for call in _calls_of(message):
            function = call.get("function") or call
            blocks.append(_read_call(function.get("name"), function.get("arguments")))
    except RecursionError:
        raise ValueError("a chat message is nested too deeply to be shown") from None

    # Where the thinking came apart from the reply, a tag that is left in the reply is only text.
    if role == POLICY and not any(isinstance(block, Thinking) for block in blocks):
        blocks = [part for block in blocks for part in (read_blocks(block) if isinstance(block, str) else [block])]
    cut_off = bool(message.get("cut_off")) or message.get("finish_reason") == "length"
    name = None if is_missing(message.get("name")) else str(message["name"]) or None
    return Turn(role, tuple(block for block in blocks if block not in ("", Thinking(""))), name, cut_off)


def _untagged(thought: str) -> str:
    return thought.strip().removeprefix("<think>").removesuffix("</think>").strip("\n")


def _read_content(content: Any) -> list[Block]:
    content = content.tolist() if hasattr(content, "tolist") else content
    if is_missing(content):
        return []
    if not _is_list_of_blocks(content):
        return [content if isinstance(content, str) else _to_json(content)]
    blocks: list[Block] = []
    for block in (part for given in content for part in _read_block(given)):
        if isinstance(block, str) and blocks and isinstance(blocks[-1], str):
            blocks[-1] += f"\n{block}"
        else:
            blocks.append(block)
    return blocks


def _read_block(block: Message) -> list[Block]:
    kind = str(block["type"])
    if _medium(block) == "image":
        return [_load_image(_image_of(block))]
    if _medium(block) in ("video", "audio"):
        # Judging the text alone would give a plausible reward for a task that the verifier never saw.
        raise ValueError(f"a message with {kind} content cannot be scored: only text and images are shown")
    if kind.endswith("tool_use"):
        return [_read_call(block.get("name"), block.get("input"))]
    if not (kind.endswith("text") or kind in _REASONING_KEYS):
        return [_to_json(without_nulls(block))]
    inner = next((block[key] for key in ("text", "thinking", "content") if block.get(key) is not None), None)
    content = _read_content(without_nulls(block) if inner is None else inner)
    if kind in _REASONING_KEYS:
        return [Thinking(_untagged(part)) if isinstance(part, str) else part for part in content]
    return content


def _read_call(name: Any, arguments: Any) -> Call:
    if arguments is None or isinstance(arguments, str):
        return Call(str(name), arguments or "")
    return Call(str(name), _to_json(without_nulls(arguments)))


def _take_images(messages: Sequence[Message], column: Sequence[Any]) -> tuple[list[Message], list[Any]]:
    """Put a numbered mention in the place of each image block, and collect the images."""
    images: list[Any] = []
    unplaced: Iterator[Any] = iter(column)

    def mention(block: Message) -> Message:
        if _medium(block) != "image":
            return block
        image = _image_of(block)
        images.append(next(unplaced, None) if image is None else image)
        return {"type": "text", "text": f"[image {len(images)}]"}

    mentioned = []
    for message in messages:
        if _is_list_of_blocks(message.get("content")):
            message = {**message, "content": [mention(block) for block in message["content"]]}
        mentioned.append(message)
    return mentioned, images or list(column)


def _check_placeholders(turns: Sequence[Turn], images: int) -> None:
    for text in [] if images else [turn.reply for turn in turns if turn.role == "user"]:
        placeholder = _IMAGE_PLACEHOLDER.search(text)
        if not placeholder and not _SPEAKS_OF_MARKUP.search(text):
            placeholder = _IMAGE_TAG_BY_ITSELF.search(text)
        if placeholder:
            raise ValueError(
                f"the prompt refers to an image with {placeholder[0].strip()}, but has none; give it in an image "
                "block, or in a column named 'image' or 'images'"
            )


def _load_image(image: Any) -> Frame:
    if image is None or isinstance(image, str | Mapping):
        raise ValueError(
            "an image in a chat message must be loaded, as a PIL image or an array in its block or in the "
            f"'image' or 'images' column, not {image!r:.80}"
        )
    return as_frame(image)


def _image_of(block: Message) -> Any:
    return next((block[key] for key in _IMAGE_KEYS if block.get(key) is not None), None)


def _medium(block: Message) -> str:
    return str(block["type"]).removeprefix("input_").removesuffix("_url")


def _is_list_of_blocks(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(block, Mapping) and "type" in block for block in content)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_cut_off(turns: Sequence[Turn]) -> list[Turn]:
    """The same turns, with the last marked as having reached the length limit."""
    return [*turns[:-1], replace(turns[-1], cut_off=True)]
