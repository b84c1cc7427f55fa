"""What each route makes of a body. Whatever fails raises, so a failure is never a number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..completions.reward import VerifierReward
from ..rewards import Group, GroupScores
from ..rubrics import USUAL_COLUMNS
from ..trainers.openrlhf import openrlhf_batch, openrlhf_reply
from . import wire
from .batching import Batcher


@dataclass(frozen=True)
class Columns:
    """A column that is named here must be in every body. Otherwise one of its usual name is used if it is there."""

    reference: str | None = None
    criteria: str | None = None
    evidence: str | None = None


class Routes:
    def __init__(self, batcher: Batcher, columns: Columns) -> None:
        self._batcher, self._columns = batcher, columns

    def health(self) -> dict[str, Any]:
        settings = {name: getattr(self._batcher, name) for name in ("mode", "frames", "reads_thinking", "text_shaping")}
        return {"status": "ok", "format_version": wire.FORMAT_VERSION, **settings}

    def rewards(self, body: Mapping[str, Any]) -> dict[str, Any]:
        def found(named: str | None, *usual: str) -> str | None:
            return named or next((name for name in usual if body.get(name) is not None), None)

        used = {
            "reference_column": found(self._columns.reference, "reference"),
            "criteria_column": found(self._columns.criteria, *USUAL_COLUMNS),
            "evidence": found(self._columns.evidence, "evidence"),
            "tools": found(None, "tools"),
        }
        batch = _lists(body, "prompts", "completions", *filter(None, [found(None, "group_ids"), *used.values()]))
        settings: dict[str, Any] = {"gather": False, **used}
        return {"rewards": VerifierReward(_WholeGroups(self._batcher), **settings)(**batch)}

    def openrlhf(self, body: Mapping[str, Any]) -> dict[str, Any]:
        if self._batcher.mode == "tournament":
            raise ValueError("OpenRLHF sends one sample at a time, so start the service with --mode outcome")
        queries, prompts = _lists(body, "query", "prompts").values()
        batch = openrlhf_batch(queries, prompts, body.get("labels"))
        named = {self._columns.reference: batch["labels"]} if self._columns.reference else {}
        scores = self.rewards(batch | named)["rewards"]
        return openrlhf_reply(scores, scores, scores)

    def group(self, body: Mapping[str, Any]) -> dict[str, Any]:
        if body.get("service") != self.health():
            raise ValueError("the service's mode or version is not the one that this client met; make a new client")
        group = wire.group_from_json(body)
        for name in (name for name, column in vars(self._columns).items() if column):
            if all(getattr(each, name) is None for each in group):
                raise ValueError(f"the service has --{name}-column, but got no {name}; name it in the reward too")
        [result] = self._batcher.evaluate([group])
        return wire.result_to_json(result)


class _WholeGroups:
    """Refuses what would get a constant, since a warning would never reach the caller."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self.mode, self.metrics = batcher, batcher.mode, batcher.metrics
        self.frames, self.reads_thinking = batcher.frames, batcher.reads_thinking

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        if self.mode == "tournament" and any(len(group) == 1 for group in groups):
            raise ValueError("a tournament needs whole groups in one request, and a group here has one completion")
        return self._batcher.evaluate(groups)


def _lists(body: Mapping[str, Any], *names: str) -> dict[str, Any]:
    for name in names:
        if not isinstance(body.get(name), list):
            raise ValueError(f"the body needs {name!r}, a list with one entry for each completion")
    return {name: body[name] for name in names}
