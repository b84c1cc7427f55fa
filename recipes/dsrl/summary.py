"""A finished run's `summary.json`, from its metrics."""

from typing import Any

from ..runs.folder import RunFolder
from .settings import Settings


def summarise(run: RunFolder, settings: Settings) -> dict[str, Any]:
    rows = run.metrics()
    evaluations = [row for row in rows if "eval/success" in row]

    def total(name: str) -> float:
        return sum(row.get(name, 0) for row in rows)

    # A damaged line may have taken the first evaluation with it.
    untrained = next((row for row in evaluations if "eval/base_success" in row), {})
    return {
        "policy": settings.policy,
        "steps": evaluations[-1]["step"],
        "episodes": max(row.get("episode", 0) for row in rows),
        "base_success": untrained.get("eval/base_success"),
        "untrained_success": untrained.get("eval/success"),
        "final_success": evaluations[-1]["eval/success"],
        "scored_episodes": int(total("verifier/episodes")),
        "skipped_episodes": int(total("verifier/failures")),
        "train_seconds": total("train/seconds"),
        "verifier_seconds": total("verifier/seconds"),
    }
