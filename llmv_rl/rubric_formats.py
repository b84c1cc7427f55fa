"""The layouts in which rubrics are published. Each field of an entry is read, known to be a label, or refused."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .weights import looks_weighted, names_a_fault, parse_weight, split_weight

MAX_GRADES = 9

_TEXT_FIELDS = ("criterion", "criteria", "requirement", "question", "description", "text")
_TITLE_FIELDS = ("title", "name")
_WEIGHT_FIELDS = ("points", "weight")
_LIST_FIELDS = ("rubrics", "rubric", "criteria")
# These identify an entry or sort it into a kind, and do not change what it asks.
_ID_FIELD = re.compile(r"(\w+_)?(id|idx|index|name|title)|number")
_CATEGORY_FIELD = re.compile(r"tags?|axis|(\w+_)?category|weight_class")
_GRADE_FIELD = re.compile(r"score_?(\d+)(_description)?")
_GRADE_LINE = re.compile(r"^Score (\d+): *", re.MULTILINE)
_GRADED_QUESTION = "How good is the attempt?"


class Entry(NamedTuple):
    """One member of a rubric. `weight` is `None` where it states none, and `grades` come worst first."""

    text: str
    weight: float | None
    grades: tuple[str, ...] = ()


def list_entries(rubric: Mapping[Any, Any]) -> list[Any] | None:
    """Return the members of a rubric that came as one object, or `None` if the object is `{name: description}`."""
    fields = _filled_fields(rubric)
    for name in _LIST_FIELDS:
        if isinstance(fields.get(name), list) and all(map(_ID_FIELD.fullmatch, fields.keys() - {name})):
            return list(fields[name])
    if any(isinstance(fields.get(name), list) for name in (*_TEXT_FIELDS, *_TITLE_FIELDS)):
        return _transposed(fields)
    if any(map(_GRADE_FIELD.fullmatch, fields)):
        return [rubric]
    if all(isinstance(value, str) and value.rstrip().endswith("?") for value in fields.values()):
        return None
    if 1 < len(fields) <= 10 and all(name.isdecimal() for name in fields):
        raise ValueError(
            f"the keys {', '.join(fields)[:40]} could be grades or criteria; call grades 'score1_description' and "
            "so on, or give criteria as a list"
        )
    has_text = any(name in fields for name in (*_TEXT_FIELDS, *_TITLE_FIELDS))
    has_other_fields = len(fields) > 1 and ("criterion" in fields or all(map(_is_known, fields)))
    return [rubric] if has_text and (has_other_fields or fields.keys() & _WEIGHT_FIELDS) else None


def read_entry(member: Any) -> Entry:
    """Read a text, or an object in the layout of HealthBench, Rubrics as Rewards, PRBench or Prometheus."""
    fields = _filled_fields(member) if isinstance(member, Mapping) else {"criterion": member}
    if isinstance(fields.get("annotations"), Mapping):
        fields = _with_prbench_weight(fields)
    if graded := split_grades(fields.get("criterion")):
        fields |= graded

    grades = _grades(fields)
    text = _text(fields) or (_GRADED_QUESTION if grades else None)
    if text is None:
        raise ValueError(f"must be a text or have one as 'criterion', not {member!r:.60}")
    if unknown := [name for name in fields if not _is_known(name)]:
        raise ValueError(
            f"has the field {unknown[0]!r:.40}, which is not read and may change its meaning; give its text as "
            "'criterion' and its weight as 'points', and remove the rest"
        )

    text, weight = split_weight(text)
    weights = {parse_weight(fields[name], text) for name in _WEIGHT_FIELDS if name in fields}
    if weight is not None:
        weights.add(weight)
    if len(weights) > 1:
        raise ValueError(f"needs one weight, as 'points', but has {' and '.join(map(str, sorted(weights)))}")
    if not weights:
        _check_unweighted(text, fields)
    return Entry(text, weights.pop() if weights else None, grades)


def split_grades(text: Any) -> dict[str, str] | None:
    """Return the fields of Prometheus' rubric as text, `[question]` and then `Score 1: ...`, or else `None`."""
    if not isinstance(text, str):
        return None
    question, *pieces = _GRADE_LINE.split(text)
    numbers, descriptions = pieces[::2], pieces[1::2]
    if len(numbers) < 2 or len(set(numbers)) < len(numbers):
        return None
    fields = {f"score{number}": description for number, description in zip(numbers, descriptions, strict=True)}
    return fields | {"criterion": question.strip().removeprefix("[").removesuffix("]")}


def _filled_fields(entry: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields under plain names, without the nulls that a table library pads an object with."""
    fields: dict[str, Any] = {}
    for key, value in entry.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or value == []:
            continue
        name = re.sub(r"[\s-]+", "_", str(key).strip().lower()).removeprefix("orig_")
        if fields.setdefault(name, value) is not value and _is_known(name):
            raise ValueError(f"has the field {name!r:.40} twice")
    return fields


def _is_known(name: str) -> bool:
    if name in (*_TEXT_FIELDS, *_WEIGHT_FIELDS):
        return True
    return any(pattern.fullmatch(name) for pattern in (_ID_FIELD, _CATEGORY_FIELD, _GRADE_FIELD))


def _transposed(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Hugging Face's datasets may turn a list of objects into an object of lists."""
    lengths = {len(column) if isinstance(column, list) else None for column in fields.values()}
    if len(lengths) > 1:
        raise ValueError(f"a rubric's lists ({', '.join(fields)[:80]}) must all have one member for each criterion")
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _with_prbench_weight(fields: Mapping[str, Any]) -> dict[str, Any]:
    """PRBench has a weight for each class, some of them stale, and `weight_class` says which one holds."""
    annotations = _filled_fields(fields["annotations"])
    weight_class = str(annotations.get("weight_class", "")).strip().lower().replace(" ", "_")
    if f"{weight_class}_weight" not in annotations:
        raise ValueError(f"has the weight_class {weight_class!r:.40}, but no such weight among its annotations")
    weight = parse_weight(annotations[f"{weight_class}_weight"], str(fields.get("title")))
    if "detrimental" in weight_class and weight > 0:
        raise ValueError(f"is {weight_class}, but its weight of {weight:g} would pay for it")
    if "points" in fields and fields["points"] != weight:
        raise ValueError("needs one weight, but has 'points' beside another in its annotations")
    # PRBench's own grader shows its judge the title alone.
    others = {
        name: value
        for name, value in annotations.items()
        if not name.endswith("_weight") and name != "criteria_description"
    }
    own = {name: value for name, value in fields.items() if name != "annotations"}
    return others | own | {"points": weight}


def _grades(fields: Mapping[str, Any]) -> tuple[str, ...]:
    found = sorted((int(grade[1]), name) for name in fields if (grade := _GRADE_FIELD.fullmatch(name)))
    numbers = [number for number, _ in found]
    if not found:
        return ()
    if not 2 <= len(numbers) <= MAX_GRADES or numbers != list(range(1, len(numbers) + 1)):
        raise ValueError(f"needs 2 to {MAX_GRADES} grades that count up from 1, but has {str(numbers)[:40]}")
    for _, name in found:
        if not isinstance(fields[name], str) or not fields[name].strip():
            raise ValueError(f"needs a text as {name!r}, not {fields[name]!r:.40}")
    return tuple(fields[name].strip() for _, name in found)


def _text(fields: Mapping[str, Any]) -> str | None:
    """All of an entry's texts. A title beside a text is only its label, as in Rubrics as Rewards."""
    for names in (_TEXT_FIELDS, _TITLE_FIELDS):
        texts = [fields[name] for name in names if name in fields]
        if not all(isinstance(text, str) for text in texts):
            return None
        if filled := [text.strip() for text in texts if text.strip()]:
            return ": ".join(dict.fromkeys(filled))
    return None


def _check_unweighted(text: str, fields: Mapping[str, Any]) -> None:
    """Refuse an entry that would be worth 1 although its text or a label says otherwise."""
    advice = 'give its weight as in {"criterion": "...", "points": -5}'
    titles = [str(fields[name]) for name in _TITLE_FIELDS if name in fields]
    for title in (text, *titles):
        if looks_weighted(title, is_title=True):
            raise ValueError(f"seems to state a weight or a penalty in {title!r:.80}; {advice}")
    for name, value in fields.items():
        if _CATEGORY_FIELD.fullmatch(name) and names_a_fault(str(value)):
            raise ValueError(f"has no weight, but its {name!r} is {value!r:.40}; {advice}")
