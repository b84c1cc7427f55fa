"""Rows of JSONL, JSON, CSV and Parquet files, as people really save them."""

import ast
import csv
import io
import json
import math
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .errors import needs_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_ROW_CHARACTERS = 10_000_000
MAX_JSON_BYTES = 1_000_000_000
MAX_DEPTH = 100
HEADER_WITHIN = 30

_TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"

Columns = Mapping[str, Sequence[str]]
Required = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Row:
    """`place` names the row in a message. `fault` says why it could not be read.

    `record` is the whole row under the file's own names, and `separator` is a CSV file's.
    """

    place: str
    values: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    separator: str | None = None
    record: dict[str, Any] = field(default_factory=dict)


class MissingColumnError(ValueError):
    """A file lacks a column that is needed."""


def read_rows(path: Path, columns: Columns, required: Required) -> Iterator[Row]:
    """Yield each row that is not blank, with its values under the keys of `columns`.

    `columns` lists the names that a file may use for each key, in any letter case; `a.b` is the field `b` of the
    column `a`. The file must have one key from each entry of `required`.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ValueError(f"{path} is a folder, not a file" if path.is_dir() else f"{path} does not exist")
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    seen: dict[str, None] = {}
    try:
        for row in _raw_rows(path, suffix, columns, required):
            seen.update(dict.fromkeys(row.values))
            if row.fault or not all(_is_blank(value) for value in row.values.values()):
                yield replace(row, values=pick_columns(row.values, columns), record=row.values)
        if seen and (lack := _lacking(seen, columns, required)):
            raise MissingColumnError(lack)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except MissingColumnError as error:
        raise MissingColumnError(f"{path}: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def pick_columns(record: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """Return the record's values under our names; a blank one is `None`."""
    spellings: dict[str, list[str]] = {}
    for name in record:
        spellings.setdefault(_plain_name(name), []).append(name)
    picked = {}
    for key, names in columns.items():
        found: dict[str, Any] = {}
        for name in map(_plain_name, names):
            outer, _, inner = name.partition(".")
            if name in spellings:
                found |= {spelling: record[spelling] for spelling in spellings[name]}
            elif inner and outer in spellings:
                found |= {f"{spelling}.{inner}": _field(record[spelling], inner) for spelling in spellings[outer]}
        filled = [name for name, value in found.items() if not _is_blank(value)]
        for name in filled[1:]:
            if found[name] != found[filled[0]]:
                raise ValueError(f"the columns {filled[0]!r} and {name!r} could both be {key}; rename or choose one")
        if found:
            picked[key] = found[filled[0]] if filled else None
    return picked


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, refusing what is nested so deeply that code which walks it would overflow the stack."""
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        holders = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not holders:
            return document
        level = [member for holder in holders for member in holder]
    raise ValueError(_TOO_DEEP)


def parse_cell(cell: Any) -> Any:
    """Return the list or object that a cell holds: as an array, as JSON, or as pandas prints it. Otherwise the cell.

    >>> parse_cell("[{'tags': array(['a', 'b'], dtype=object)} {'tags': None}]")
    [{'tags': ['a', 'b']}, {'tags': None}]
    """
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with suppress(ValueError):
        return parse_json(cell)
    not_python = ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError
    with suppress(*not_python), warnings.catch_warnings():
        warnings.simplefilter("error")  # Python only warns of a backslash that escapes nothing, as in LaTeX.
        tree = ast.parse(_with_commas(cell.strip()), mode="eval")
        return parse_json(json.dumps(ast.literal_eval(_NumpyUnwrapper().visit(tree))))
    return cell


def _with_commas(printed: str) -> str:
    """Put back the commas that NumPy leaves out between an array's strings, objects and truth values."""
    pieces, after_a_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(printed).readline):
        if not token.string.strip():
            continue
        is_whole_value = token.type == tokenize.STRING or token.string in ("True", "False", "None")
        if after_a_value and (is_whole_value or token.string in ("{", "array")):
            pieces.append(",")
        pieces.append(token.string)
        after_a_value = is_whole_value or token.string in ("}", ")")
    return " ".join(pieces)


class _NumpyUnwrapper(ast.NodeTransformer):
    """Turns `array([1, 2], dtype=object)` and `np.int64(1)` into what they hold. Nothing is ever called."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if len(node.args) == 1 and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func)):
            return self.visit(node.args[0])
        return node


def _field(cell: Any, name: str) -> Any:
    inner = parse_cell(cell)
    return pick_columns(inner, {name: (name,)}).get(name) if isinstance(inner, dict) else None


def _raw_rows(path: Path, suffix: str, columns: Columns, required: Required) -> Iterator[Row]:
    if suffix == ".parquet":
        with needs_extra("cli"):
            import pyarrow.parquet
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from _numbered(record for batch in batches for record in batch.to_pylist())
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix in (".csv", ".tsv"):
            yield from _csv_rows(file, columns, required)
        elif _has_an_object_a_line(file, suffix):
            yield from _json_lines(file)
        elif path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"a JSON file may have {MAX_JSON_BYTES:,} bytes at most; use JSONL")
        else:
            yield from _numbered(_records(parse_json(file.read()), columns, required))


def _lines(file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(f"line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters")
        yield line


def _has_an_object_a_line(file: TextIO, suffix: str) -> bool:
    """Return whether the file is JSONL. Tools write either layout under either ending."""
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))
    first, second, *_ = [*islice(filter(None, lines), 2), "", ""]
    file.seek(0)
    if suffix == ".json":
        return not first or (first.startswith("{") and first.endswith("}") and second.startswith("{"))
    return not first.startswith("[")


def _json_lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_lines(file), start=1):
        if line.strip():
            try:
                yield _row(f"line {number}", parse_json(line))
            except json.JSONDecodeError as error:
                yield Row(f"line {number}", fault=f"not JSON: {error.msg}")
            except ValueError as error:
                yield Row(f"line {number}", fault=str(error))


def _records(document: Any, columns: Columns, required: Required) -> list[Any]:
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1 and _lacking(document, columns, required) and all(isinstance(r, dict) for r in lists[0]):
            return lists[0]
        if pick_columns(document, columns):
            return [document]
    if not isinstance(document, list):
        raise ValueError("expected a list of objects, one a row")
    return document


def _numbered(records: Iterable[Any]) -> Iterator[Row]:
    return (_row(f"row {number}", record) for number, record in enumerate(records, start=1))


def _row(place: str, record: Any) -> Row:
    return Row(place, record) if isinstance(record, dict) else Row(place, fault="not an object")


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def _csv_rows(file: TextIO, columns: Columns, required: Required) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(file, columns, required)
    if header is None:
        return
    names = header.names
    if repeated := pick_columns(dict.fromkeys(name for name in names if names.count(name) > 1), columns):
        raise ValueError(f"the column {next(iter(repeated))} appears twice")
    body = islice(_lines(file), header.line, None)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.line
    try:
        for number, cells in enumerate(reader, start=header.line + 1):
            if any(cell.strip() for cell in cells[len(names) :]):
                yield Row(f"row {number}", fault=f"{len(cells)} cells under {len(names)} columns; quote the text")
            elif cells != names:
                yield Row(f"row {number}", dict(zip(names, cells, strict=False)), separator=header.separator)
    except csv.Error as error:
        raise ValueError(f"row {number + 1} has a broken quote or is too long ({error})") from None


def _find_header(file: TextIO, columns: Columns, required: Required) -> _Header | None:
    """Return the first line that has our columns under some separator, since a title may stand above it."""
    guesses = []
    for number, line in enumerate(islice(_lines(file), HEADER_WITHIN), start=1):
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            guesses.append(_Header(number, separator, names))
    if not guesses:
        return None
    headers = [guess for guess in guesses if not _lacking(guess.names, columns, required)]
    if headers:
        # A title such as "Responses" may name a column too, so a line of several names comes first.
        return next((header for header in headers if sum(map(bool, header.names)) > 1), headers[0])

    def likeness(guess: _Header) -> tuple[int, int, int]:
        return len(pick_columns(dict.fromkeys(guess.names), columns)), -guess.line, len(guess.names)

    raise MissingColumnError(_lacking(max(guesses, key=likeness).names, columns, required))


def _lacking(names: Iterable[str], columns: Columns, required: Required) -> str | None:
    found = pick_columns(dict.fromkeys(names), columns)
    for keys in required:
        if not found.keys() & keys:
            wanted = " or ".join([repr(name) for key in keys for name in columns[key]][:6])
            return f"no column {wanted}; found {', '.join(names)[:200] or 'none'}"
    return None


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())
