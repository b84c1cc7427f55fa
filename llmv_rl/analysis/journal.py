"""What an unfinished audit has measured, and the keys under which audits and rankings store their results."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..criteria import Criteria
from ..files import JsonlLog
from ..trajectory import Attempt, Call, Frame, Thinking, Turn
from ..verifier import TournamentRules, Verifier

FORMAT_VERSION = 2


class Journal:
    """JSON values by key, kept in a JSONL file. With no path, nothing is kept.

    `first_format` has the lines of format 1 by their keys, which only `migrate.py` can spell.
    """

    def __init__(self, path: Path | None) -> None:
        self._log = None if path is None else JsonlLog(path, opening='{"format_version"')
        self._entries: dict[str, Any] = {}
        self.first_format: dict[str, Any] = {}
        if self._log is None:
            return
        for _, line in self._log.numbered():
            if line and line.get("format_version") == FORMAT_VERSION and isinstance(line.get("entries"), dict):
                self._entries |= line["entries"]
            elif line and line.get("format_version") == 1 and line.keys() >= {"key", "measurement"}:
                self.first_format[line["key"]] = line["measurement"]
            else:
                raise ValueError(f"{path} is not an audit journal of format 1 or {FORMAT_VERSION}; move it away")

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def add(self, entries: Mapping[str, Any]) -> None:
        if self._log and entries:
            self._log.append([{"format_version": FORMAT_VERSION, "entries": entries}])
            self._entries |= entries

    def clear(self) -> None:
        self._entries.clear()
        self.first_format.clear()
        if self._log:
            self._log.rewrite([])


def make_key(**fields: Any) -> str:
    """Return a digest of named values: JSON, or attempts, criteria and a tournament's rules."""
    spelt = json.dumps(fields, sort_keys=True, default=_stored_fields)
    return hashlib.sha256(spelt.encode()).hexdigest()[:32]


def scoring_settings(verifier: Verifier) -> dict[str, Any]:
    """Return all that decides a verifier's scores, but for its criteria: its weights, and how it is asked."""
    names = "repeats", "reasoning_tokens", "analysis", "seed", "max_frames", "min_mass"
    return {
        "weights": verifier.identity(),
        "style": verifier.style,
        "view": verifier.view,
        "scale": [verifier.scale.tokens, verifier.scale.values],
        **{name: verifier.settings[name] for name in names},
    }


def _stored_fields(value: Any) -> Any:
    """What a key covers of each type. It is written out, so that renaming a class or a field changes no key."""
    match value:
        case Attempt():
            shown = {"task": value.task, "steps": value.steps, "images": value.images, "evidence": value.evidence}
            return shown | {"reference": value.reference, "criteria": value.criteria}
        case Turn():
            return {"role": value.role, "content": value.content, "name": value.name, "cut_off": value.cut_off}
        case Thinking():
            return {"thinking": value.text}
        case Call():
            return {"call": value.name, "arguments": value.text}
        case Frame():
            return {"frame": value.digest, "camera": value.camera}
        case Criteria():
            items = [[item.id, item.description, item.weight, item.grades] for item in value.items]
            return {"criteria": items, "note": value.note}
        case TournamentRules():
            schedule = {"schedule": value.schedule, "pivots": value.pivots, "budget": value.budget}
            return schedule | {"aggregation": value.aggregation, "seed": value.seed}
    raise TypeError(f"a key cannot cover a {type(value).__name__}")
