"""Run a W&B sweep file's grid here, with no account. The same command goes on where it stopped."""

import argparse
import shlex
import signal
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from llmv_rl.analysis.table import printable

from .sweep_grid import GridRun, read_grid
from .sweep_run import claimed, is_finished, launch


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
    runs = read_grid(args.file, args.set, output)
    waiting = [each for each in runs if not is_finished(each)]
    if args.dry_run:
        for each in waiting:
            print(shlex.join(each.command))
        return 0
    _say(
        f"{len(runs) - len(waiting)} of {len(runs)} runs in {output} are finished. Each one's output is its sweep.log."
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = _run_all(waiting)
    except KeyboardInterrupt:
        _say("Stopped. The same command goes on from here.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    if failed:
        _say(f"{len(failed)} of {len(runs)} runs failed; the same command tries them again: {' '.join(failed)}")
    _say(f"To compare the runs: llmv report {shlex.quote(str(output))}/*")
    return 1 if failed else 0


def _run_all(runs: Sequence[GridRun]) -> list[str]:
    """Gives the names of the runs that failed. One that another process has is waited for at the end."""
    queue, failed = deque((each, False) for each in runs), []
    while queue:
        each, wait = queue.popleft()
        name = each.folder.name
        with claimed(each, wait) as log:
            if log is None:
                _say(f"{name}: another process is running it; it will be waited for")
                queue.append((each, True))
            elif not is_finished(each):
                _say(f"{name}: {'resuming' if (each.folder / 'config.json').exists() else 'starting'}")
                if failure := launch(each, log):
                    failed.append(name)
                _say(f"{name}: {f'failed, {failure}' if failure else 'finished'}")
    return failed


def _say(message: str) -> None:
    print(printable(message), flush=True)
