"""Where a run's numbers go: `metrics.jsonl`, W&B if asked for, and `summary.json`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..common.run_folder import RunFolder
from .settings import Settings

Log = Callable[[int, Mapping[str, Any]], None]


@contextmanager
def open_log(run: RunFolder, use_wandb: bool) -> Iterator[Log]:
    if not use_wandb:
        yield run.log
        return
    import wandb

    id_file = run.path / "wandb-id.txt"
    earlier = id_file.read_text() if id_file.exists() else None
    with wandb.init(id=earlier, resume="allow", name=run.path.name, dir=run.path, config=run.settings) as remote:
        id_file.write_text(remote.id)
        # W&B's own counter cannot go back to a checkpoint, so simulator steps get an axis of their own.
        remote.define_metric("*", step_metric="step")

        def log(step: int, values: Mapping[str, Any]) -> None:
            run.log(step, values)
            remote.log({"step": step, **values})

        yield log


def summarise(run: RunFolder, settings: Settings) -> dict[str, Any]:
    rows = run.metrics()
    evaluations = [row for row in rows if "eval/success" in row]

    def total(name: str) -> float:
        return sum(row.get(name, 0) for row in rows)

    return {
        "policy": settings.policy,
        "steps": evaluations[-1]["step"],
        "episodes": max(row.get("episode", 0) for row in rows),
        "base_success": evaluations[0]["eval/base_success"],
        "untrained_success": evaluations[0]["eval/success"],
        "final_success": evaluations[-1]["eval/success"],
        "scored_episodes": int(total("verifier/episodes")),
        "skipped_episodes": int(total("verifier/failures")),
        "train_seconds": total("train/seconds"),
        "verifier_seconds": total("verifier/seconds"),
    }
