"""What the judge is told of each row beside its prompt and completion: a rubric, evidence and the tools."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import VerifierWarning, needs_extra
from ..rubrics import USUAL_COLUMNS, evidence_of, rubric_of
from ..tables import parse_cell
from .columns import Batch, Signal, column


@dataclass(frozen=True)
class Briefing:
    criteria: Signal | None = None
    evidence: Signal | None = None
    tools: str | Sequence[Any] | None = None

    def read(self, batch: Batch) -> list[tuple[str, dict[str, Any]]]:
        """For each row, the text that follows its task, and the other arguments of its `Trajectory`."""
        count = len(batch["completions"])
        evidence = list(map(evidence_of, column(batch, self.evidence))) if self.evidence else [None] * count
        tools = (
            map(_listed, column(batch, self.tools)) if isinstance(self.tools, str) else [_listed(self.tools)] * count
        )
        rows = zip(tools, self._rubrics(batch), evidence, strict=True)
        return [(listed, {"criteria": rubric, "evidence": text}) for listed, rubric, text in rows]

    def _rubrics(self, batch: Batch) -> list[Any]:
        if not self.criteria:
            for name in batch.keys() & {*USUAL_COLUMNS}:
                _warn(f"the batch's column {name!r} is not used; to score by it, give criteria_column={name!r}")
            return [None] * len(batch["completions"])
        rubrics = []
        for row, cell in enumerate(column(batch, self.criteria)):
            try:
                rubrics.append(rubric_of(cell))
            except ValueError as error:
                raise ValueError(f"the criteria of row {row}: {error}") from None
        return rubrics


def _listed(tools: Any) -> str:
    tools = parse_cell(tools.tolist() if hasattr(tools, "tolist") else tools)
    if not isinstance(tools, list | tuple):
        tools = [tools] if evidence_of(tools).strip() else []
    lines = [evidence_of(_schema(each) if callable(each) else each) for each in tools]
    return "\n".join(["\n\nThese tools may be called:", *lines]) if lines else ""


def _schema(function: Any) -> Any:
    """The definition that a chat template shows the policy."""
    with needs_extra("local"):
        from transformers.utils import get_json_schema
    return get_json_schema(function)


def _warn(message: str) -> None:
    warnings.warn(message, VerifierWarning, stacklevel=2)
