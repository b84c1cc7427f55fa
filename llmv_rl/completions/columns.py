"""A trainer's batch, and one value a completion from a column of it or from a function."""

import asyncio
import inspect
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from typing import Any

from ..trajectory import is_missing

Batch = Mapping[str, Any]
# The name of a column, or a function that is called like a reward function.
ColumnOrFunction = str | Callable[..., Any]

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_LOOPS = threading.local()


def column(batch: Batch, source: ColumnOrFunction) -> Sequence[Any]:
    """Give one value for each completion."""
    if isinstance(batch["prompts"], str) or isinstance(batch["completions"], str):
        raise ValueError("prompts and completions must be lists, with one entry a completion")
    if isinstance(source, str) and source not in batch:
        raise ValueError(f"the batch has no column {source!r}; it has {', '.join(batch)}")
    values = batch[source] if isinstance(source, str) else awaited(source(**batch))
    count = len(batch["completions"])
    if isinstance(values, str | Mapping | Set) or not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(
            f"{name_of(source)} must give a list with one value for each of the {count} completions, not {values!r:.60}"
        )
    return list(values)


def numbers(batch: Batch, source: ColumnOrFunction) -> list[float]:
    """Give one finite number for each completion, or NaN for an empty cell."""
    values = []
    for row, cell in enumerate(column(batch, source)):
        try:
            values.append(_number(cell))
        except (TypeError, ValueError):
            raise ValueError(
                f"{name_of(source)} must give a finite number, True, False or None, but row {row} has {cell!r:.60}"
            ) from None
    return values


def name_of(source: ColumnOrFunction) -> str:
    if isinstance(source, str):
        return f"the column {source!r}"
    return f"the function {getattr(source, '__name__', type(source).__name__)}"


def _number(cell: Any) -> float:
    if getattr(cell, "ndim", 0) > 0:
        cell = cell.tolist()
    if isinstance(cell, list) and len(cell) == 1:
        [cell] = cell
    if isinstance(cell, str):
        cell = _TRUTH_VALUES.get(cell.strip().lower(), cell.strip() or None)
    number = math.nan if is_missing(cell) else float(cell)
    if math.isinf(number):
        raise ValueError("not finite")
    return number


def awaited(result: Any) -> Any:
    """Wait for an async function's result. Any other is given back as it is."""
    if not inspect.iscoroutine(result):
        return result
    depth = getattr(_LOOPS, "depth", 0)  # A function that asks for another's result must not wait for its own loop.
    value, error = asyncio.run_coroutine_threadsafe(_outcome(result), _loop(os.getpid(), depth + 1)).result()
    if error is not None:
        raise error
    return value


async def _outcome(work: Any) -> tuple[Any, BaseException | None]:
    try:
        return await work, None
    except BaseException as error:  # SystemExit would end the loop, and leave the caller waiting.
        return None, error


@cache
def _loop(process: int, depth: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's clients are bound to the loop that they first ran in."""
    loop = asyncio.new_event_loop()
    loop.call_soon(setattr, _LOOPS, "depth", depth)
    threading.Thread(target=loop.run_forever, name="llmv-signals", daemon=True).start()
    return loop
