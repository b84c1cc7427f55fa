"""A row's own criteria and evidence, as datasets and spreadsheets hold them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from .criteria import BUILT_IN, EMPTY_RUBRIC, Criteria, Criterion, load_criteria
from .rubric_formats import split_grades
from .tables import parse_cell
from .text import escape
from .trajectory import is_missing

# The names under which a column most likely holds a rubric.
USUAL_COLUMNS = ("criteria", "rubric", "rubrics")

_built_in = cache(load_criteria)


def rubric_of(cell: Any) -> Criteria:
    """Read the rubric in a row's cell; an empty cell gives `EMPTY_RUBRIC`.

    A row is data, so it never names a file, and its text stays text.
    """
    cell = parse_cell(cell)
    if isinstance(cell, Criteria):
        return cell
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return EMPTY_RUBRIC
    if isinstance(cell, str) and (name := cell.strip().lower()) in BUILT_IN:
        return _built_in(name)
    if split_grades(cell):
        cell = [cell]
    if isinstance(cell, Mapping):
        # A table library gives every row the names of all rows.
        values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in cell.items()}
        cell = {name: value for name, value in values.items() if not is_missing(value) and value != []}
    if not isinstance(cell, Mapping | list | tuple):
        raise ValueError(
            f"a row's criteria must be a list, {{name: description}} or one of {', '.join(BUILT_IN)}, not {cell!r:.60}"
        )
    if not cell:
        return EMPTY_RUBRIC
    return Criteria(tuple(map(_escaped, load_criteria(cell).items)))


def evidence_of(cell: Any) -> str:
    """Return a cell as text. An empty cell is evidence too, so that the judge can tell none from a forgery."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if is_missing(cell):
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _escaped(criterion: Criterion) -> Criterion:
    return replace(criterion, description=escape(criterion.description), grades=tuple(map(escape, criterion.grades)))
