"""A JSONL file whose rows each belong to a step, and which can be wound back to a checkpoint."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


class StepLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.path.exists():
            with self.path.open(encoding="utf-8") as file:
                # A line without its newline was torn by a kill.
                yield from (json.loads(line) for line in file if line.endswith("\n") and line.strip())

    def append(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **row}) + "\n" for row in rows)

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`; at 0, all of them."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in self if step > 0 and row["step"] <= step)
        draft.replace(self.path)
