"""The layouts of labelled files. Each row becomes entries of one candidate each, under our own column names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..completions.transcripts import agent_run, as_chat, decoded_prompt, is_message, split_task
from ..errors import check_choice
from ..rubrics import USUAL_COLUMNS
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
    "criteria": USUAL_COLUMNS,
    "evidence": (),  # As in training, it is read only where it is named.
}
CONTENTS = ("candidate", "steps", "video")

_SIDES = ("chosen", "rejected")
_LISTS = ("candidates", "completions", "responses", "generations", "outputs")  # Members may hold task and label.
# Other tools' names, best first. They often stand beside ours, so they count only where a row has none of ours.
_OTHER_NAMES = {
    "task": ("instruction", "input", "query"),
    "candidate": (*_LISTS, "output", "conversations"),
    "label": ("labels", "acc", "accuracy", "correctness", "score", "scores", "reward", "rewards"),
    "reference": ("gts", "ground_truth", "reward_model.ground_truth"),
}
_TRANSCRIPTS = ("messages", "conversations", "trajectory")
# Two replies side by side, as in LLMBar, whose label names the better one.
_PAIRS = {
    f"{noun}{gap}{first}": f"{noun}{gap}{second}"
    for noun in ("output", "response")
    for gap, first, second in (("_", "1", "2"), ("", "1", "2"), ("_", "a", "b"))
}
_WINNERS = {"1": 0, "2": 1, "a": 0, "b": 1, "model_a": 0, "model_b": 1, "a>b": 0, "b>a": 1}
# These tell one tool's layout from another's.
_MARKS = ("task_name", "instance_id", "output_patch", "advantage", "winner")


@dataclass
class Entry:
    """One candidate's values. An entry with none only carries its `remark`, which the user should hear.

    Entries with one `identity` are one task whatever their texts. A rollout was saved in training, where a checker
    may have given no label.
    """

    place: str
    values: dict[str, Any] = field(default_factory=dict)
    identity: str | None = None
    by_an_agent: bool = False
    is_a_rollout: bool = False
    remark: str | None = None


def columns_to_read(named: Mapping[str, str]) -> tuple[Columns, Required]:
    """Return the arguments of `read_rows`, given the columns that the user `named`.

    Another tool's column is read under the key `other/NAME`.
    """
    for key in named:
        check_choice("a mapped column", key, COLUMNS)
    replaced = set(named)
    if named.keys() & {*CONTENTS, *_SIDES}:
        replaced |= {*CONTENTS}
    if named.keys() & {*CONTENTS}:
        replaced |= {*_SIDES}

    others = [name for key, names in _OTHER_NAMES.items() if key not in replaced for name in names]
    others += _MARKS
    if "candidate" not in replaced:
        others += [*_TRANSCRIPTS, *_PAIRS, *_PAIRS.values()]
    usual = {key: names for key, names in COLUMNS.items() if key not in replaced}
    usual |= {f"other/{name}": (name,) for name in others}
    taken = {name.lower() for name in named.values()}
    columns = {key: [name for name in names if name not in taken] for key, names in usual.items()}
    named = {key: name for key, name in named.items() if name}
    columns |= {key: [name] for key, name in named.items()}

    def any_of(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
        return [key for key in (*ours, *(f"other/{name}" for name in theirs)) if key in columns]

    required = [[key] for key in named]
    if "candidate" not in named:  # That may be a transcript, which holds its task.
        required.append(any_of(["task", "chosen"], [*_OTHER_NAMES["task"], *_TRANSCRIPTS, *_LISTS]))
    required.append(any_of([*CONTENTS, "chosen"], [*_OTHER_NAMES["candidate"], "trajectory", *_PAIRS]))
    return columns, required


def read_entries(row: Row, labelled: bool) -> list[Entry]:
    """Return the candidates of one row, in whichever layout it has."""
    if row.fault:
        raise ValueError(row.fault)
    values = {key: value for key, value in row.values.items() if key in COLUMNS}
    other = {key.removeprefix("other/"): value for key, value in row.values.items() if key not in COLUMNS}
    has_our_content = bool(values.keys() & {*CONTENTS})
    if values.get("task") is None:
        values["task"] = _other_task(other)

    if values.get("label") is None and all(values.get(side) is not None for side in _SIDES):
        return _preference_entries(row, values)
    if not has_our_content and (first := next((name for name in _PAIRS if name in other), None)):
        return _pair_entries(row.place, values, other, first, labelled)

    borrowed = {}
    for key in ("label",) if has_our_content else ("label", "candidate", "reference"):
        if key not in values and (name := next((name for name in _OTHER_NAMES[key] if name in other), None)):
            values[key], borrowed[key] = other[name], name
    if "advantage" in other and "candidate" in values:
        return [_rollout_entry(row, values, labelled)]

    if "trajectory" in other and not values.keys() & {*CONTENTS}:
        return [_agent_entry(row.place, values, other)]
    if "candidate" in values:
        entries = _list_entries(row.place, values, is_a_list_column=not has_our_content and "output" not in other)
        if entries and "completions" in other and borrowed.get("label") == "labels":
            entries[0].remark = "'completions' are read as rivals; for one solution's steps, give --steps-column"
        return entries or [_transcript_entry(row.place, values, other)]
    if any(values.get(side) is not None for side in _SIDES):
        raise ValueError("a preference needs both chosen and rejected")
    return [Entry(row.place, _with_first_error(values))]


def _other_task(other: Mapping[str, Any]) -> Any:
    given = [other[name] for name in _OTHER_NAMES["task"] if other.get(name) is not None]
    if len(given) > 1 and all(isinstance(part, str) for part in given):  # Alpaca's instruction and its input.
        return "\n\n".join(dict.fromkeys(given))
    task = as_chat(given[0]) if given else None
    return decoded_prompt(task) if isinstance(task, str) else task


def _preference_entries(row: Row, values: Mapping[str, Any]) -> list[Entry]:
    places, labels, replies = [], [], []
    for side in _SIDES:
        cell = values[side]
        if row.separator and re.match(r"""\[\s*['"[]""", cell):  # In a CSV file, a list of replies is spelt out.
            cell = _as_list(cell)
        members = _members(cell) or [as_chat(values[side])]
        for number, member in enumerate(members, start=1):
            places.append(f"{row.place}, {side} {number}" if len(members) > 1 else f"{row.place}, {side}")
            labels.append(side == "chosen")
            replies.append(member)
    return _rival_entries(row.place, values, places, labels, replies)


def _pair_entries(
    place: str, values: Mapping[str, Any], other: Mapping[str, Any], first: str, labelled: bool
) -> list[Entry]:
    names = first, _PAIRS[first]
    if names[1] not in other:
        raise ValueError(f"it has {names[0]!r} but no {names[1]!r}")
    labels: list[bool | None] = [None, None]
    verdict = values.get("label", other.get("winner"))
    if labelled and verdict is not None:
        word = str(verdict).strip().lower().removesuffix(".0")
        if word.startswith("tie"):
            return [Entry(place, remark="ties are left out")]
        if word not in _WINNERS:  # A 0 could be the first of the two, or a tie.
            raise ValueError(f"the label {verdict!r:.40} must name the better of {names[0]} and {names[1]}: 1 or 2")
        labels = [_WINNERS[word] == 0, _WINNERS[word] == 1]
    places = [f"{place}, {name}" for name in names]
    return _rival_entries(place, values, places, labels, [as_chat(other[name]) for name in names])


def _rival_entries(
    place: str, values: Mapping[str, Any], places: Sequence[str], labels: Sequence[bool | None], replies: Sequence[Any]
) -> list[Entry]:
    """A preference holds only within its row: what was chosen here may be rejected in the next."""
    opening, replies = split_task(replies)
    group = place if values.get("group") is None else values["group"]
    shared = {**values, "task": opening or values["task"], "group": group}
    return [
        Entry(own_place, shared | {"candidate": reply, "label": label})
        for own_place, label, reply in zip(places, labels, replies, strict=True)
    ]


def _list_entries(place: str, values: Mapping[str, Any], is_a_list_column: bool) -> list[Entry]:
    """Return an entry for each of a row's several candidates, or none if it has just one."""
    labels = _as_list(values.get("label"))
    has_a_label_each = isinstance(labels, list)
    cell = _as_list(values["candidate"]) if is_a_list_column or has_a_label_each else values["candidate"]
    members = _members(cell)
    if not members and has_a_label_each and isinstance(cell, list):
        members = cell
    if not members:
        return []

    own_values = [_member_values(member) for member in members]
    if has_a_label_each:
        if len(labels) != len(members):
            raise ValueError(f"{len(members)} candidates have {len(labels)} labels")
        own_values = [own | {"label": label} for own, label in zip(own_values, labels, strict=True)]
    elif labels is not None and len(members) > 1 and not all("label" in own for own in own_values):
        raise ValueError(f"{len(members)} candidates have one label; give a list of labels, or --steps-column")
    evidence = _as_list(values.get("evidence"))
    if isinstance(evidence, list) and len(evidence) == len(members):
        own_values = [own | {"evidence": text} for own, text in zip(own_values, evidence, strict=True)]

    task, replies = values["task"], [own["candidate"] for own in own_values]
    if task is None:
        task, replies = split_task(replies)
    return [
        Entry(f"{place}, candidate {number}", {**values, **own, "task": task, "candidate": reply})
        for number, (own, reply) in enumerate(zip(own_values, replies, strict=True), start=1)
    ]


def _as_list(cell: Any) -> Any:
    """Return the list that a cell spells out, as in a CSV file; otherwise the cell."""
    parsed = parse_cell(cell)
    return parsed if isinstance(parsed, list) and parsed else cell


def _members(cell: Any) -> list[Any]:
    """Return the candidates in a list of several. A list of messages is one candidate, and gives none."""
    if not isinstance(cell, list):
        return []
    if any(is_message(member) or (isinstance(member, dict) and not _is_a_candidate(member)) for member in cell):
        return []
    return [as_chat(member) for member in cell]


def _is_a_candidate(member: Mapping[str, Any]) -> bool:
    return "label" in _member_values(member) or bool(member.keys() & {"text", "output", *COLUMNS["candidate"]})


def _member_values(member: Any) -> dict[str, Any]:
    """A member may be an object with its own text and label."""
    values = {"candidate": member}
    if not isinstance(member, dict) or is_message(member):
        return values
    usual_names = {
        "candidate": (*COLUMNS["candidate"], "text", "output", "content"),
        "label": (*COLUMNS["label"], *_OTHER_NAMES["label"]),
    }
    for key, names in usual_names.items():
        if found := pick_columns(member, {name: (name,) for name in names}):
            values[key] = next(iter(found.values()))
    return values


def _transcript_entry(place: str, values: dict[str, Any], other: Mapping[str, Any]) -> Entry:
    if values["task"] is not None:
        return Entry(place, values)
    task, [work] = split_task([as_chat(values["candidate"])])
    if not ("output_patch" in other and isinstance(work, list)):
        return Entry(place, values | {"task": task, "candidate": work})
    # The paper's authors keep their runs on SWE-bench like this.
    patch = {"role": "tool", "name": "final_patch", "content": other["output_patch"] or "(none)"}
    identity = str(other["instance_id"]) if other.get("instance_id") else None
    return Entry(place, values | {"task": task, "candidate": [*work, patch]}, identity, by_an_agent=True)


def _agent_entry(place: str, values: dict[str, Any], other: Mapping[str, Any]) -> Entry:
    trajectory = parse_cell(other["trajectory"])
    if not trajectory:
        return Entry(place, remark="runs with no trajectory are left out")
    if isinstance(trajectory, list):
        instruction, [work] = split_task([as_chat(trajectory)])
    else:
        instruction, work = agent_run(trajectory)
    name = other.get("task_name") or other.get("instance_id")
    values = values | {"task": values["task"] or instruction, "candidate": work}
    return Entry(place, values, str(name) if name else None, by_an_agent=True)


def _rollout_entry(row: Row, values: dict[str, Any], labelled: bool) -> Entry:
    """A row that `save_rollouts` wrote, or one of TRL's logged completions."""
    record = row.record
    if labelled and "label" not in values:
        values["label"] = _trl_label(record)
    if "format_version" in record:
        if "group" in values:  # Groups are numbered within their step.
            values["group"] = record.get("split"), record.get("step"), values["group"]
        if record.get("evidence") is not None:
            values.setdefault("evidence", record["evidence"])
    return Entry(row.place, values, is_a_rollout=True)


def _trl_label(record: Mapping[str, Any]) -> Any:
    """TRL logs a column for each reward function, under the function's name. A judge's own reward is no label."""
    not_rewards = "step", "prompt", "completion", "advantage", "verifier"
    rewards = [name for name in record if name not in not_rewards and name.strip()]
    likely = [name for name in rewards if re.search("accura|correct", name, re.IGNORECASE)] or rewards
    if len(likely) > 1:
        raise ValueError(f"say which of {', '.join(likely)} tells right from wrong with --label-column")
    return pick_columns(record, {"label": likely}).get("label")


def _with_first_error(values: dict[str, Any]) -> dict[str, Any]:
    """Steps may have a label each, as in TRL's data for process rewards."""
    labels = _as_list(values.get("label"))
    if not isinstance(labels, list) or values.get("steps") is None:
        return values
    if not all(label in (True, False) for label in labels) or len(labels) != len(_as_list(values["steps"])):
        raise ValueError("steps need one label, or true or false for each")
    return values | {"label": all(labels), "first_error": None if all(labels) else labels.index(False)}
