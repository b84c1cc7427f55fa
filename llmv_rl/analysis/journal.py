"""What an unfinished audit has measured, so that the same audit goes on from there."""

from dataclasses import asdict
from pathlib import Path

from ..files import JsonlLog
from ..usage import Usage
from .measuring import Measurement

FORMAT_VERSION = 1


class Journal:
    """One JSON line a task, under a key that covers its content and the verifier's settings."""

    def __init__(self, path: Path | None) -> None:
        self._log = path and JsonlLog(path, opening='{"format_version"')
        self._known: dict[str, Measurement] = {}
        try:
            for _, entry in self._log.numbered() if self._log else ():
                if entry is None or entry["format_version"] != FORMAT_VERSION:
                    raise ValueError
                fields = entry["measurement"]
                fields["curves"] = {int(index): curve for index, curve in fields["curves"].items()}
                self._known[entry["key"]] = Measurement(**fields | {"usage": Usage(**fields["usage"])})
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not an audit journal of format {FORMAT_VERSION}; move it away") from None

    def get(self, key: str) -> Measurement | None:
        return self._known.get(key)

    def add(self, key: str, measurement: Measurement) -> None:
        if self._log:
            self._log.append([{"format_version": FORMAT_VERSION, "key": key, "measurement": asdict(measurement)}])
