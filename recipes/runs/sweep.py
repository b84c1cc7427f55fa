"""Run a W&B sweep file's grid here, with no account. The same command goes on where it stopped."""

import argparse
import os
import shlex
import signal
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from llmv_rl.files import Row, parse_row, write_json
from llmv_rl.text import printable

from .sweep_file import GridRun, read_grid

FORMAT_VERSION = 1
LOG_TAIL_BYTES = 20_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a W&B sweep file with method: grid")
    parser.add_argument(
        "--output-dir", type=Path, help="gets a folder for each run; default: runs/ and the file's name"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="change or add a parameter; [A, B] is a list"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the commands of the unfinished runs, and stop")


def run(args: argparse.Namespace) -> int:
    output = (args.output_dir or Path("runs") / args.file.stem).expanduser()
    grid = read_grid(args.file, args.set, output)
    waiting = [grid_run for grid_run in grid if not _is_finished(grid_run)]
    if args.dry_run:
        for grid_run in waiting:
            print(shlex.join(grid_run.command))
        return 0

    finished = len(grid) - len(waiting)
    _say(f"{finished} of {len(grid)} runs in {output} are finished. Each one's output is its sweep.log.")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = _run_all(waiting)
    except KeyboardInterrupt:
        _say("Stopped. The same command goes on from here.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if failed:
        _say(f"{len(failed)} of {len(grid)} runs failed; the same command tries them again: {' '.join(failed)}")
    _say(f"To compare the runs: llmv report {shlex.quote(str(output))}/*")
    return 1 if failed else 0


def _run_all(grid: Sequence[GridRun]) -> list[str]:
    """Run each to its end, and return the names of those that failed. One that another process has comes last."""
    queue = deque((grid_run, False) for grid_run in grid)
    failed = []
    while queue:
        grid_run, wait = queue.popleft()
        name = grid_run.folder.name
        with _locked_log(grid_run.folder, wait) as log:
            if log is None:
                _say(f"{name}: another process is running it; it will be waited for")
                queue.append((grid_run, True))
            elif not _is_finished(grid_run):
                _say(f"{name}: {'resuming' if (grid_run.folder / 'config.json').exists() else 'starting'}")
                failure = _launch(grid_run, log)
                _say(f"{name}: failed, {failure}" if failure else f"{name}: finished")
                if failure:
                    failed.append(name)
    return failed


def _is_finished(grid_run: GridRun) -> bool:
    """Whether it finished with these very flags. With others, the recipe decides: it extends the run, or refuses."""
    path = grid_run.folder / "sweep.json"
    return _has_summary(grid_run) and path.is_file() and parse_row(path.read_bytes()) == _record(grid_run)


def _has_summary(grid_run: GridRun) -> bool:
    return (grid_run.folder / "summary.json").is_file()


def _record(grid_run: GridRun) -> Row:
    return {"format_version": FORMAT_VERSION, "flags": grid_run.flags}


@contextmanager
def _locked_log(folder: Path, wait: bool) -> Iterator[IO[bytes] | None]:
    """Open and lock a run's log, or yield `None` if another process holds it.

    The recipe inherits the lock with its output, so one that outlives a killed sweep is not started twice.
    """
    import fcntl  # Windows has none, and can still make a dry run.

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "sweep.log").open("ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        except BlockingIOError:
            is_ours = False
        yield log if is_ours else None


def _launch(grid_run: GridRun, log: IO[bytes]) -> str | None:
    """Run the recipe to its end, and return the reason if it failed."""
    record_path = grid_run.folder / "sweep.json"
    if not _has_summary(grid_run):
        write_json(record_path, _record(grid_run))  # Now, since the run may finish after this process is gone.
    log_start = log.seek(0, os.SEEK_END)
    process = psutil.Popen(grid_run.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        _stop(process)
        raise
    if status or not _has_summary(grid_run):
        symptom = f"exit status {status}" if status else "no summary.json"
        return f"{symptom}: {_last_error(Path(log.name), log_start)}"
    write_json(record_path, _record(grid_run))
    return None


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
    """Return the recipe's last `error:` line, which its launcher's traceback follows, or else the log's last line."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - LOG_TAIL_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith("error:")]
    return (errors or lines or ["no output"])[-1][:300]


def _say(message: str) -> None:
    print(printable(message), flush=True)
