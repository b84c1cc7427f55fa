"""One run of a sweep: whether it is finished, who is running it, and running it."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from .sweep_grid import GridRun

FORMAT_VERSION = 1
_LOG_TAIL_BYTES = 20_000


def is_finished(run: GridRun) -> bool:
    """With other flags than it finished with, the recipe decides: it extends the run, or refuses."""
    record = run.folder / "sweep.json"
    return _has_summary(run) and record.is_file() and record.read_bytes() == _record(run)


@contextmanager
def claimed(run: GridRun, wait: bool) -> Iterator[IO[bytes] | None]:
    """The run's log, locked, or `None` if another process holds it.

    The recipe inherits the lock with its output, so one that outlives a killed sweep is not started twice.
    """
    import fcntl  # Windows has none, and can still use the other commands.

    run.folder.mkdir(parents=True, exist_ok=True)
    with (run.folder / "sweep.log").open("ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            busy = False
        except BlockingIOError:
            busy = True
        yield None if busy else log


def launch(run: GridRun, log: IO[bytes]) -> str | None:
    """Run it to its end, and say why if it failed."""
    record, start = run.folder / "sweep.json", log.seek(0, 2)
    if not _has_summary(run):
        record.write_bytes(_record(run))  # Now, since the run may finish after this process is gone.
    process = psutil.Popen(run.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        _stop(process)
        raise
    if status or not _has_summary(run):
        return f"{f'exit status {status}' if status else 'no summary.json'}: {_last_error(Path(log.name), start)}"
    record.write_bytes(_record(run))
    return None


def _has_summary(run: GridRun) -> bool:
    return (run.folder / "summary.json").is_file()


def _record(run: GridRun) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, "flags": run.flags}).encode()


def _stop(process: psutil.Popen) -> None:
    """Ask for a checkpoint, and wait for it. A launcher does not pass SIGTERM on, so its children get their own."""
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.terminate()
    psutil.wait_procs(family)


def _last_error(log: Path, start: int) -> str:
    """A recipe's own `error:` line is followed by its launcher's traceback."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return ([line for line in lines if line.startswith("error:")] or lines or ["no output"])[-1][:300]
