"""Rows of JSONL, JSON, CSV and Parquet files, as people really save them."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from .errors import needs_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_ROW_CHARACTERS = 10_000_000
MAX_JSON_BYTES = 1_000_000_000
HEADER_WITHIN = 30

Columns = Mapping[str, Sequence[str]]
Required = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Row:
    """`place` names the row in a message. `fault` says why it could not be read.

    `semicolons` marks a CSV file of the kind that spreadsheets write where the decimal mark is a comma.
    """

    place: str
    values: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    semicolons: bool = False


def read_rows(path: Path, columns: Columns, required: Required) -> Iterator[Row]:
    """Give each row that is not blank, with its values under the keys of `columns`.

    `columns` lists the names that a file may use for each key, in any letter case. The file must have one key
    from each entry of `required`.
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
                yield replace(row, values=pick_columns(row.values, columns))
        if seen and (lack := _lacking(seen, columns, required)):
            raise ValueError(lack)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def pick_columns(record: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """The record's values under our names; a blank one is `None`."""
    spellings: dict[str, list[str]] = {}
    for name in record:
        spellings.setdefault(_plain_name(name), []).append(name)
    picked = {}
    for key, names in columns.items():
        found = [spelling for name in map(_plain_name, names) for spelling in spellings.get(name, ())]
        filled = [name for name in found if not _is_blank(record[name])]
        if other := next((name for name in filled if record[name] != record[filled[0]]), None):
            raise ValueError(f"the columns {filled[0]!r} and {other!r} could both be {key}; rename or choose one")
        if found:
            picked[key] = record[filled[0]] if filled else None
    return picked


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
            yield from _numbered(_records(json.load(file), columns))


def _lines(file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(f"line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters")
        yield line


def _has_an_object_a_line(file: TextIO, suffix: str) -> bool:
    """Tools write either layout under either ending."""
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
                yield _row(f"line {number}", json.loads(line))
            except ValueError as error:
                yield Row(f"line {number}", fault=f"not JSON: {getattr(error, 'msg', error)}")


def _records(document: Any, columns: Columns) -> list[Any]:
    if isinstance(document, dict):
        if pick_columns(document, columns):
            return [document]
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else None
    if not isinstance(document, list):
        raise ValueError("expected a list of objects, one a row")
    return document


def _numbered(records: Iterable[Any]) -> Iterator[Row]:
    return (_row(f"row {number}", record) for number, record in enumerate(records, start=1))


def _row(place: str, record: Any) -> Row:
    return Row(place, record) if isinstance(record, dict) else Row(place, fault="not an object")


def _csv_rows(file: TextIO, columns: Columns, required: Required) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # The header is the first line that has our columns under some separator; a title may stand above it.
    guesses = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(islice(_lines(file), HEADER_WITHIN))
        for separator in ",;\t|"
    ]
    if not guesses:
        return
    headers = [guess for guess in guesses if not _lacking(guess[2], columns, required)]
    if not headers:
        likeliest = max(guesses, key=lambda g: (len(pick_columns(dict.fromkeys(g[2]), columns)), -g[0], len(g[2])))
        raise ValueError(_lacking(likeliest[2], columns, required))
    index, separator, header = headers[0]
    if repeated := pick_columns(dict.fromkeys(name for name in header if header.count(name) > 1), columns):
        raise ValueError(f"the column {next(iter(repeated))} appears twice")
    reader = csv.reader(islice(_lines(file), index + 1, None), delimiter=separator, skipinitialspace=True, strict=True)
    number = index + 1
    try:
        for number, cells in enumerate(reader, start=index + 2):
            if any(cell.strip() for cell in cells[len(header) :]):
                yield Row(f"row {number}", fault=f"{len(cells)} cells under {len(header)} columns; quote the text")
            elif cells != header:
                yield Row(f"row {number}", dict(zip(header, cells, strict=False)), semicolons=separator == ";")
    except csv.Error as error:
        raise ValueError(f"row {number + 1} has a broken quote or is too long ({error})") from None


def _lacking(names: Iterable[str], columns: Columns, required: Required) -> str | None:
    found = pick_columns(dict.fromkeys(names), columns)
    for keys in required:
        if not found.keys() & keys:
            wanted = " or ".join(repr(name) for key in keys for name in columns[key])
            return f"no column {wanted}; found {', '.join(names)[:200] or 'none'}"
    return None


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())
