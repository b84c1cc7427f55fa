"""A row's own criteria and evidence, as datasets and spreadsheets hold them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from .criteria import BUILT_IN, EMPTY_RUBRIC, MAX_RUBRIC_SIZE, Criteria, load_criteria
from .tables import unpacked
from .text import escape
from .trajectory import is_missing

# The names under which a column most likely holds a rubric.
USUAL_COLUMNS = ("criteria", "rubric", "rubrics")

_built_in = cache(load_criteria)


def rubric_of(cell: Any) -> Criteria:
    """`EMPTY_RUBRIC` for an empty cell. A row is data, so it never names a file, and its text stays text."""
    cell = unpacked(cell.tolist() if hasattr(cell, "tolist") else cell)
    if isinstance(cell, Criteria):
        return cell
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return EMPTY_RUBRIC
    if isinstance(cell, str) and (name := cell.strip().lower()) in BUILT_IN:
        return _built_in(name)
    if isinstance(cell, Mapping):
        cell = _unfolded({name: each for name, each in cell.items() if not is_missing(each)})
    if not isinstance(cell, Mapping | list | tuple):
        raise ValueError(
            f"a row's criteria must be a list, {{name: description}} or one of {', '.join(BUILT_IN)}, not {cell!r:.60}"
        )
    if not cell:
        return EMPTY_RUBRIC
    if len(cell) > MAX_RUBRIC_SIZE:
        raise ValueError(f"a rubric needs 1 to {MAX_RUBRIC_SIZE} criteria, not {len(cell):,}")
    return Criteria(tuple(replace(each, description=escape(each.description)) for each in load_criteria(cell).items))


def evidence_of(cell: Any) -> str:
    """An empty cell is evidence too, so that the judge can tell none from what an attempt forges."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return (
        "" if is_missing(cell) else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
    )


def _unfolded(cell: dict[Any, Any]) -> Any:
    """A table library gives every row all rows' names, and may turn a list of objects into an object of lists."""
    cell = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in cell.items()}
    if isinstance(cell.get("rubrics"), list):
        return cell["rubrics"]
    if isinstance(cell.get("criterion"), list):
        if any(not isinstance(each, list) or len(each) != len(cell["criterion"]) for each in cell.values()):
            raise ValueError("a rubric's lists must all have one member for each criterion")
        return [dict(zip(cell, members, strict=True)) for members in zip(*cell.values(), strict=True)]
    return [cell] if "criterion" in cell and len(cell) > 1 else cell
