"""Reading and writing the files that outlive a process, so that a kill leaves them usable."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]


class JsonlLog:
    """A JSONL file that grows as work goes on.

    A kill can tear its last line. That line is dropped if it begins as our own lines do, with `opening`. Any other
    unreadable line counts as damaged and is kept, since it may be someone else's text.
    """

    def __init__(self, path: Path, opening: str = "{") -> None:
        self.path = path
        self.torn_line: int | None = None
        self._opening = opening.encode()
        self._unended = b""  # The last line that was read, if it has no newline.

    def numbered(self) -> Iterator[tuple[int, Row | None]]:
        """Yield each line's number and its row, which is `None` where the line is damaged. A torn line is left out."""
        self.torn_line = None
        self._unended = b""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                row = parse_row(line)
                if not line.endswith(b"\n"):
                    self._unended = line
                is_ours = self._opening.startswith(line[: len(self._opening)])
                if row is None and self._unended and is_ours:
                    self.torn_line = number
                elif line.strip():
                    yield number, row

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write `rows` after the last whole row that was read."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            if self._unended and self.torn_line:
                file.truncate(file.tell() - len(self._unended))
            elif self._unended:
                file.write(b"\n")
            self._unended = b""
            file.writelines(map(_line, rows))

    def rewrite(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Replace the file in one step. `rows` may be reading it."""
        with replacing(self.path) as file:
            file.writelines(map(_line, rows))
        self._unended = b""


def parse_row(line: bytes) -> Row | None:
    """Return the JSON object on a line, or `None` if it holds anything else."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def number(value: object) -> float | None:
    """Return a value from a file if it is a finite number, and otherwise `None`."""
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        return float(value)
    return None


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, default=str).encode() + b"\n"


def read_json(path: Path) -> Row | None:
    """Return the JSON object in a file, or `None` if there is no such file."""
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(stored, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    return stored


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace a JSON file in one step."""
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a draft that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        yield file
    draft.replace(path)


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
