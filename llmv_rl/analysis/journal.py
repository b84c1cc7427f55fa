"""What an unfinished audit has measured, so that the same audit goes on from there."""

import json
from dataclasses import asdict
from pathlib import Path

from ..usage import Usage
from .measuring import Measurement

FORMAT_VERSION = 1


class Journal:
    """One JSON line a task, under a key that covers its content and the verifier's settings."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._known: dict[str, Measurement] = {}
        if path is None or not path.exists():
            return
        whole, _, torn = path.read_text(encoding="utf-8").rpartition("\n")
        try:
            for entry in map(json.loads, whole.splitlines()):
                if entry["format_version"] != FORMAT_VERSION:
                    raise ValueError
                fields = entry["measurement"]
                fields["curves"] = {int(index): curve for index, curve in fields["curves"].items()}
                self._known[entry["key"]] = Measurement(**fields | {"usage": Usage(**fields["usage"])})
            if torn and not '{"format_version"'.startswith(torn[:17]):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not an audit journal of format {FORMAT_VERSION}; move it away") from None
        if torn:
            with path.open("r+b") as file:
                file.truncate(path.stat().st_size - len(torn))

    def get(self, key: str) -> Measurement | None:
        return self._known.get(key)

    def add(self, key: str, measurement: Measurement) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            entry = {"format_version": FORMAT_VERSION, "key": key, "measurement": asdict(measurement)}
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
