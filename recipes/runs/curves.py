"""Reads run folders, and archives of them, as learning curves. What is unsound is left out, and named in a note."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmv_rl.files import Row, number, parse_row

from .migrate import migrate
from .statistics import Array

METRICS = ("eval/success", "eval/accuracy", "eval/referee_score", "eval/verifier_score")
# An episode's or an optimiser step's duration. Both include the wait for the verifier, and neither evaluation.
DURATIONS = ("train/seconds", "step_time")
LARGEST_ARCHIVED_MIB = 256

Folder = Path | zipfile.Path


@dataclass(frozen=True, eq=False)
class Run:
    """One run's learning curve.

    Attributes:
        folder: where it lies. In an archive, that is the archive's path and then the run's name.
        settings: as today's recipe names them. An input file stands as its name and digest.
        incidental: the settings that do not change what is learnt.
        samples: how many of `unit`, steps or completions, had been spent at each evaluation.
        values: what `metric` was at each evaluation.
        seconds: the training time at each evaluation, if all of it was logged.
    """

    folder: Path
    seed: int
    settings: dict[str, Any]
    incidental: Sequence[str]
    finished: bool
    metric: str
    unit: str
    samples: Array
    values: Array
    seconds: Array | None
    verifier_seconds: float

    def only(self, evaluations: Any) -> "Run":
        """Return the run with only the evaluations at these indices."""
        seconds = None if self.seconds is None else self.seconds[evaluations]
        return replace(self, samples=self.samples[evaluations], values=self.values[evaluations], seconds=seconds)


def read_runs(paths: Iterable[Path], metric: str | None, notes: list[str]) -> list[Run]:
    """Read the runs that can be compared with each other. `notes` gains a line for each thing that is left out."""
    runs = []
    distinct = {path.resolve(): path for path in paths}
    for folder in _run_folders(distinct.values(), notes):
        try:
            runs.append(_read_run(folder, metric, notes))
        except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
            notes.append(f"{_shown(folder)} is left out: {error}")
    if not runs:
        raise ValueError(f"no run can be used: {'; '.join(notes[:3])}{' and more' if len(notes) > 3 else ''}")

    [(usual, _)] = Counter((run.metric, run.unit) for run in runs).most_common(1)
    comparable = []
    for run in runs:
        if (run.metric, run.unit) == usual:
            comparable.append(run)
        else:
            notes.append(f"{run.folder} is left out: it has {run.metric} by {run.unit}, not {' by '.join(usual)}")
    return comparable


def _run_folders(paths: Iterable[Path], notes: list[str]) -> Iterator[Folder]:
    """Yield each path or, for a zip archive, each folder in it that has a config.json."""
    for path in paths:
        if not (path.suffix.lower() == ".zip" and path.is_file()):
            yield path
            continue
        try:
            archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError) as error:
            notes.append(f"{path} is left out: {error}")
            continue
        with archive:
            configs = sorted(name for name in archive.namelist() if name.rpartition("/")[2] == "config.json")
            if any(member.file_size > LARGEST_ARCHIVED_MIB * 2**20 for member in archive.infolist()):
                notes.append(f"{path} is left out: it holds a file of over {LARGEST_ARCHIVED_MIB} MiB; unpack it")
            elif not configs:
                notes.append(f"{path} is left out: it holds no config.json")
            else:
                yield from (zipfile.Path(archive, name.removesuffix("config.json")) for name in configs)


def _shown(folder: Folder) -> Path:
    return Path(str(folder))


def _read_run(folder: Folder, metric: str | None, notes: list[str]) -> Run:
    name = _shown(folder)
    config = _read_config(folder)
    rows = _read_metrics(folder, notes)

    wanted = [metric] if metric else METRICS
    metric = next((key for key in wanted if any(key in row for row in rows)), None)
    if metric is None:
        raise ValueError(f"it has logged no {' or '.join(wanted)}")
    axis, unit = ("completions", "completions") if any("completions" in row for row in rows) else ("step", "steps")

    evaluations = _evaluations(rows, metric, axis, name, notes)
    samples = np.array([rows[index][axis] for index in evaluations], dtype=float)
    values = np.array([rows[index][metric] for index in evaluations], dtype=float)
    if samples[0] < 0:
        raise ValueError(f"its {axis} is negative")

    finished = _is_finished(folder, rows[evaluations[-1]]["step"])
    if not finished:
        notes.append(f"{name} is unfinished: it counts up to {samples[-1]:,.0f} {unit}, and has no final value")
    clock = _training_clock(rows)
    if clock is None:
        notes.append(f"{name} has no wall-clock time: not every step's duration is logged, once and in order")
    elif any(row.get("verifier/cache_hits") for row in rows):
        notes.append(f"{name} took scores from a cache, so its time leaves out what they cost")
    waits = [row.get("verifier/seconds") for row in rows[: evaluations[-1] + 1]]

    return Run(
        folder=name,
        seed=config["seed"],
        settings=_settings(config),
        incidental=config["incidental"],
        finished=finished,
        metric=metric,
        unit=unit,
        samples=samples,
        values=values,
        seconds=None if clock is None else clock[evaluations],
        verifier_seconds=sum(number(seconds) or 0.0 for seconds in waits),
    )


def _read_config(folder: Folder) -> Row:
    path = folder / "config.json"
    if not path.is_file():
        if not folder.exists():
            raise ValueError("it does not exist")
        if next(_shown(folder).glob("*/config.json"), None):
            raise ValueError(f"it is no run, but may hold some: give {folder}/*")
        raise ValueError("it is no run, having no config.json")
    stored = parse_row(path.read_bytes())
    if stored is None:
        raise ValueError("its config.json is damaged, or holds no JSON object")
    config = migrate(stored)
    if not isinstance(config.get("seed"), int):
        raise ValueError("it is no run: its config.json has no valid seed")
    # Arms are named by their settings in the stored order, so the settings that the run lacked come last.
    return config | {"settings": stored["settings"] | config["settings"]}


def _settings(config: Row) -> dict[str, Any]:
    """Return a run's settings. An input file is known by its name and content, wherever it lay."""
    settings = {"recipe": config.get("recipe"), **config["settings"]}
    digests = config.get("file_digests")
    if isinstance(digests, dict):
        for name, digest in digests.items():
            settings[name] = f"{Path(str(settings.get(name))).name}@{str(digest)[:8]}"
    return settings


def _read_metrics(folder: Folder, notes: list[str]) -> list[Row]:
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return []
    rows, damaged = [], []
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            row = parse_row(line)
            if row and number(row.get("step")) is not None:
                rows.append(row)
            elif line.strip():
                damaged.append(line_number)
    if damaged:
        notes.append(f"{path}: line {_first_few(damaged)} is torn or damaged, and is left out")
    return rows


def _evaluations(rows: Sequence[Row], metric: str, axis: str, name: Path, notes: list[str]) -> list[int]:
    """Return the indices of the rows that are sound evaluations, in the order of `axis`."""
    index_at: dict[float, int] = {}
    unsound_steps = []
    for index, row in enumerate(rows):
        if metric not in row:
            continue
        if number(row[metric]) is None or number(row.get(axis)) is None:
            unsound_steps.append(row["step"])
        else:
            index_at[row[axis]] = index  # Where a step was evaluated again, the later result stands.
    if unsound_steps:
        notes.append(f"{name}: {metric} or {axis} is no number at step {_first_few(unsound_steps)}")
    if not index_at:
        raise ValueError(f"it has no usable {metric}")
    return [index_at[spent] for spent in sorted(index_at)]


def _is_finished(folder: Folder, last_evaluated: float) -> bool:
    """If the last evaluation was lost, an earlier one must not pass for the final value."""
    path = folder / "summary.json"
    summary = parse_row(path.read_bytes()) if path.is_file() else None
    if summary is None:
        return False
    steps = number(summary.get("steps", last_evaluated))
    return steps is not None and steps <= last_evaluated


def _training_clock(rows: Sequence[Row]) -> Array | None:
    """Add up the seconds of training up to each row. A sum over a log with gaps would be too small, so has none."""
    durations, timed = [], []
    for row in rows:
        duration = next((row[key] for key in DURATIONS if number(row.get(key)) is not None), None)
        durations.append(duration or 0.0)
        if duration is not None:
            timed.append(row.get("episode", row["step"]))
    episodes = [row["episode"] for row in rows if "episode" in row]
    last = episodes[-1] if episodes else rows[-1]["step"]
    if len(timed) != last or timed != list(range(1, len(timed) + 1)):
        return None
    return np.cumsum(durations)


def _first_few(numbers: Sequence[float]) -> str:
    shown = ", ".join(map(str, numbers[:5]))
    return f"{shown} and {len(numbers) - 5} more" if len(numbers) > 5 else shown
