"""Where a run's metrics go: its folder and, if asked for, Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .run_folder import RunFolder
from .settings import is_main_process

Log = Callable[[int, Mapping[str, Any]], None]


@contextmanager
def open_log(run: RunFolder, use_wandb: bool) -> Iterator[Log]:
    """W&B takes its project, entity and mode from its own environment variables."""
    if not (use_wandb and is_main_process()):
        yield run.log
        return
    import wandb

    id_file = run.path / "wandb-id.txt"
    earlier = id_file.read_text() if id_file.exists() else None
    with wandb.init(id=earlier, resume="allow", name=run.path.name, dir=run.path, config=run.settings) as remote:
        id_file.write_text(remote.id)
        # W&B's own counter cannot go back to a checkpoint, so the run's steps get an axis of their own.
        remote.define_metric("*", step_metric="step")

        def log(step: int, values: Mapping[str, Any]) -> None:
            run.log(step, values)
            remote.log({"step": step, **values})

        yield log
