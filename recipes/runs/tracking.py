"""A run's metrics go to its folder and, if asked for, to Weights & Biases. They also count towards its budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .folder import RunFolder, is_main_process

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


class TokenBudget:
    """Counts the verifier's logged input and output tokens, those before a resume too."""

    def __init__(self, limit: int | None, earlier: Iterable[Mapping[str, Any]]) -> None:
        self.limit = limit
        self.used = sum(map(_tokens, earlier))

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.used >= self.limit

    @property
    def notice(self) -> str:
        return f"The verifier has used {self.used:,} tokens, and --token-budget is {self.limit:,}; raise it to go on."

    def counting(self, log: Log) -> Log:
        def count_and_log(step: int, values: Mapping[str, Any]) -> None:
            self.used += _tokens(values)
            log(step, values)

        return count_and_log


def _tokens(row: Mapping[str, Any]) -> int:
    names = "verifier/prompt_tokens", "verifier/output_tokens", "verifier/referee_tokens", "eval/verifier_tokens"
    return round(sum(row.get(name) or 0 for name in names))
