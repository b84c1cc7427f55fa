"""The layouts of labelled files. Each row becomes entries of one candidate each, under our own column names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..completions.transcripts import agent_run, as_chat, decoded_prompt, is_message, split_task
from ..errors import check_choice
from ..tables import Columns, Required, Row, parse_cell, pick_columns

COLUMNS = {
    "task": ("task", "problem", "question", "prompt"),
    "candidate": ("candidate", "completion", "response", "messages"),
    "steps": ("steps",),
    "video": ("video",),
    "label": ("label", "correct", "is_correct", "success"),
    "reference": ("reference", "answer"),
    "first_error": ("first_error",),
    "group": ("group",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    # These change the scores, so they are read only where they are named.
    "criteria": (),
    "evidence": (),
}
CONTENTS = ("candidate", "steps", "video")
_PLURALS = ("candidates", "completions", "responses", "generations", "outputs")  # Members may hold task and label.
# Other tools' names, best first. They often stand beside ours, so they count only where a row has none of ours.
OTHER_NAMES = {
    "task": ("instruction", "input", "query"),
    "candidate": (*_PLURALS, "output", "conversations"),
    "label": ("labels", "acc", "accuracy", "correctness", "score", "scores", "reward", "rewards"),
    "reference": ("gts", "ground_truth", "reward_model.ground_truth"),
}
_TRANSCRIPTS = ("messages", "conversations", "trajectory")
_MARKS = ("task_name", "instance_id", "output_patch", "advantage")


@dataclass
class Entry:
    """Entries with one `identity` are one task whatever their texts. `remark` says what the user should know."""

    place: str
    values: dict[str, Any] = field(default_factory=dict)
    identity: str | None = None
    by_an_agent: bool = False
    remark: str | None = None


def columns_to_read(named: Mapping[str, str], labelled: bool) -> tuple[Columns, Required]:
    """For `read_rows`. Another tool's name is read under the key `other/NAME`."""
    for key in named:
        check_choice("a mapped column", key, COLUMNS)
    taken = {name.lower() for name in named.values()}
    replaced = {*named, *((*CONTENTS, "chosen", "rejected") if named.keys() & {*CONTENTS} else ())}
    replaced |= {*CONTENTS} if named.keys() & {"chosen", "rejected"} else set()
    others = [name for key, names in OTHER_NAMES.items() if key not in replaced for name in names]
    others += [*_MARKS, *(_TRANSCRIPTS if "candidate" not in replaced else ())]
    usual = {key: names for key, names in COLUMNS.items() if key not in replaced}
    usual |= {f"other/{name}": (name,) for name in others}
    columns = {key: [name for name in names if name not in taken] for key, names in usual.items()}
    columns |= {key: [name] for key, name in named.items()}

    def any_of(*keys: str, others: tuple[str, ...]) -> list[str]:
        return [key for key in (*keys, *(f"other/{name}" for name in others)) if key in columns]

    required = [any_of(*CONTENTS, "chosen", others=(*OTHER_NAMES["candidate"], "trajectory"))]
    if "candidate" not in named:  # It may be a transcript, which holds its task.
        required.insert(0, any_of("task", "chosen", others=(*OTHER_NAMES["task"], *_TRANSCRIPTS, *_PLURALS)))
    if labelled:
        required.append(any_of("label", "chosen", others=(*OTHER_NAMES["label"], "advantage", *_PLURALS)))
    return columns, [*([key] for key in named), *required]


def entries_of(row: Row, labelled: bool) -> list[Entry]:
    if row.fault:
        raise ValueError(row.fault)
    values = {key: value for key, value in row.values.items() if key in COLUMNS}
    other = {key.removeprefix("other/"): value for key, value in row.values.items() if key not in COLUMNS}
    is_ours = bool(values.keys() & {*CONTENTS})
    if values.get("task") is None:
        values["task"] = _other_task(other)
    if values.get("label") is None and values.get("chosen") is not None and values.get("rejected") is not None:
        return _preferred(row, values)
    if not is_ours:
        values |= {key: other[name] for key in ("candidate", "reference") if (name := _name(key, other, values))}
    if name := _name("label", other, values):
        values["label"] = other[name]
    if "advantage" in other and labelled and "label" not in row.values:
        values["label"] = values["label"] if name else _trl_reward(row.record)
        if values["label"] is None:
            return [Entry(row.place, remark="rows whose reward is None are left out")]
    if "trajectory" in other and not values.keys() & {*CONTENTS}:
        return [_agent_entry(row.place, values, other)]
    if values.keys() >= {"candidate"}:
        several = _several(row.place, values, plural=not is_ours and "output" not in other)
        if several and other.keys() >= {"completions", "labels"} and name == "labels":
            several[0].remark = "'completions' are read as rivals; for one solution's steps, give --steps-column"
        return several or [_transcript_entry(row.place, values, other)]
    if values.get("chosen") is not None or values.get("rejected") is not None:
        raise ValueError("a preference needs both chosen and rejected")
    return [Entry(row.place, _with_first_error(values))]


def _name(key: str, other: Mapping[str, Any], values: Mapping[str, Any]) -> str | None:
    """The other tool's column that stands for `key`, unless the row has ours."""
    return None if key in values else next((name for name in OTHER_NAMES[key] if name in other), None)


def _other_task(other: Mapping[str, Any]) -> Any:
    given = [other[name] for name in OTHER_NAMES["task"] if other.get(name) is not None]
    if len(given) > 1 and all(isinstance(part, str) for part in given):  # Alpaca's instruction and its input.
        return "\n\n".join(dict.fromkeys(given))
    task = as_chat(given[0]) if given else None
    return decoded_prompt(task) if isinstance(task, str) else task


def _preferred(row: Row, values: Mapping[str, Any]) -> list[Entry]:
    """A preference holds only within its row: what was chosen here may be rejected in the next."""
    place, sides = row.place, {}
    for side in ("chosen", "rejected"):
        cell = _listed(values[side]) if row.separator and re.match(r"""\[\s*['"[]""", values[side]) else values[side]
        sides[side] = _members(cell) or [as_chat(values[side])]
    labelled = [
        (f"{place}, {side}{f' {number}' * (len(members) > 1)}", side == "chosen", member)
        for side, members in sides.items()
        for number, member in enumerate(members, start=1)
    ]
    opening, replies = split_task([member for _, _, member in labelled])
    group = place if values.get("group") is None else values["group"]
    shared = {**values, "task": opening or values["task"], "group": group}
    return [
        Entry(where, shared | {"candidate": reply, "label": label})
        for (where, label, _), reply in zip(labelled, replies, strict=True)
    ]


def _several(place: str, values: Mapping[str, Any], plural: bool) -> list[Entry]:
    labels = _listed(values.get("label"))
    has_labels = isinstance(labels, list)
    cell = _listed(values["candidate"]) if plural or has_labels else values["candidate"]
    members = _members(cell) or (cell if has_labels and isinstance(cell, list) else [])
    if not members:
        return []
    own = [_own_columns(member) for member in members]
    if has_labels and len(labels) != len(members):
        raise ValueError(f"{len(members)} candidates have {len(labels)} labels")
    for each, label in zip(own, labels if has_labels else (), strict=False):
        each["label"] = label
    if isinstance(evidence := _listed(values.get("evidence")), list) and len(evidence) == len(members):
        own = [each | {"evidence": text} for each, text in zip(own, evidence, strict=True)]
    if not has_labels and labels is not None and len(own) > 1 and not all("label" in each for each in own):
        raise ValueError(f"{len(members)} candidates have one label; give a list of labels, or --steps-column")
    opening, replies = None, [each["candidate"] for each in own]
    if values["task"] is None:
        opening, replies = split_task(replies)
    return [
        Entry(f"{place}, candidate {number}", {**values, "task": opening or values["task"], **each, "candidate": reply})
        for number, (each, reply) in enumerate(zip(own, replies, strict=True), start=1)
    ]


def _listed(cell: Any) -> Any:
    """The list that a cell spells out, as in a CSV file; otherwise the cell."""
    listed = parse_cell(cell)
    return listed if isinstance(listed, list) and listed else cell


def _members(cell: Any) -> list[Any]:
    """The candidates in a list of several. A list of messages is one candidate, and gives none."""
    if not isinstance(cell, list):
        return []
    if any(is_message(each) or (isinstance(each, dict) and not _has_own_text(each)) for each in cell):
        return []
    return [as_chat(each) for each in cell]


def _has_own_text(member: Mapping[str, Any]) -> bool:
    return bool(
        _own_columns(member).keys() - {"candidate"} or member.keys() & {"text", "output", *COLUMNS["candidate"]}
    )


def _own_columns(member: Any) -> dict[str, Any]:
    """A member may be an object with its own text and label."""
    if not isinstance(member, dict) or is_message(member):
        return {"candidate": member}
    names = {"candidate": (*COLUMNS["candidate"], "text", "output", "content")}
    names["label"] = (*COLUMNS["label"], *OTHER_NAMES["label"])
    found = {key: pick_columns(member, {name: (name,) for name in each}) for key, each in names.items()}
    return {"candidate": member} | {key: next(iter(each.values())) for key, each in found.items() if each}


def _transcript_entry(place: str, values: dict[str, Any], other: Mapping[str, Any]) -> Entry:
    if values["task"] is not None:
        return Entry(place, values)
    task, [work] = split_task([as_chat(values["candidate"])])
    is_a_patch = "output_patch" in other and isinstance(work, list)  # The authors' runs on SWE-bench.
    if is_a_patch:
        work = [*work, {"role": "tool", "name": "final_patch", "content": other["output_patch"] or "(none)"}]
    identity = other.get("instance_id") if is_a_patch else None
    return Entry(place, values | {"task": task, "candidate": work}, identity and str(identity), is_a_patch)


def _agent_entry(place: str, values: dict[str, Any], other: Mapping[str, Any]) -> Entry:
    if not (trajectory := parse_cell(other["trajectory"])):
        return Entry(place, remark="runs with no trajectory are left out")
    if isinstance(trajectory, list):
        instruction, [work] = split_task([as_chat(trajectory)])
    else:
        instruction, work = agent_run(trajectory)
    name = other.get("task_name") or other.get("instance_id")
    return Entry(place, values | {"task": values["task"] or instruction, "candidate": work}, name and str(name), True)


def _trl_reward(record: Mapping[str, Any]) -> Any:
    """TRL logs a column for each reward function, under the function's name."""
    rest = [name for name in record if name not in ("step", "prompt", "completion", "advantage") and name.strip()]
    likely = [name for name in rest if re.search("accura|correct", name, re.IGNORECASE)] or rest
    if len(likely) != 1:
        raise ValueError(
            f"say which of {', '.join(likely) or 'the columns'} tells right from wrong with --label-column"
        )
    return pick_columns(record, {"label": likely})["label"]


def _with_first_error(values: dict[str, Any]) -> dict[str, Any]:
    """Steps may have a label each, as in TRL's data for process rewards."""
    labels = _listed(values.get("label"))
    if not isinstance(labels, list) or values.get("steps") is None:
        return values
    if not all(label in (True, False) for label in labels) or len(labels) != len(_listed(values["steps"])):
        raise ValueError("steps need one label, or true or false for each")
    return values | {"label": all(labels), "first_error": None if all(labels) else labels.index(False)}
