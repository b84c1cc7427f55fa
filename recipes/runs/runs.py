"""A run folder becomes a learning curve. What is unsound is left out and named."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmv_rl.files import JsonlLog, Row
from llmv_rl.tables import parse_json

from .folder import FORMAT_VERSION

METRICS = ("eval/success", "eval/accuracy", "eval/verifier_score")
# An episode's or an optimiser step's duration. Both include the wait for the verifier, and neither evaluation.
DURATIONS = ("train/seconds", "step_time")
# What the first release left out of config.json, for all recipes and for each.
_UNSAID = json.loads((Path(__file__).parent / "unsaid.json").read_bytes())

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Run:
    """`values` of `metric`, after so many `samples` of the kind `unit` and so many `seconds` of training."""

    folder: Path
    seed: int
    settings: dict[str, Any]
    finished: bool
    metric: str
    unit: str
    samples: Array
    values: Array
    seconds: Array | None
    verifier_seconds: float
    incidental: Sequence[str] = ()
    defaults: dict[str, Any] = field(default_factory=dict)


def read_runs(folders: Iterable[Path], metric: str | None, notes: list[str]) -> list[Run]:
    """The runs that can be compared with each other. `notes` gains a line for each thing that was left out."""
    runs = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        try:
            runs.append(_read_run(folder, metric, notes))
        except (ValueError, OSError) as error:
            notes.append(f"{folder} is left out: {error}")
    if not runs:
        raise ValueError(f"no run can be used: {'; '.join(notes[:3])}{' and more' if len(notes) > 3 else ''}")
    [(usual, _)] = Counter((run.metric, run.unit) for run in runs).most_common(1)
    for run in runs:
        if (run.metric, run.unit) != usual:
            notes.append(f"{run.folder} is left out: it has {run.metric} by {run.unit}, not {' by '.join(usual)}")
    runs = [run for run in runs if (run.metric, run.unit) == usual]
    # A run from before its recipe had a setting ran as with that setting's default, which a later run knows.
    defaults = {name: value for run in runs for name, value in run.defaults.items()}
    return [replace(r, settings=r.settings | {k: v for k, v in defaults.items() if k not in r.settings}) for r in runs]


def _read_run(folder: Path, metric: str | None, notes: list[str]) -> Run:
    seed, settings, incidental, defaults = _read_config(folder)
    rows = _read_rows(folder / "metrics.jsonl", notes)
    wanted = [metric] if metric else METRICS
    metric = next((name for name in wanted if any(name in row for row in rows)), None)
    if metric is None:
        raise ValueError(f"it has logged no {' or '.join(wanted)}")
    axis = "completions" if any("completions" in row for row in rows) else "step"
    evaluations = [index for index, row in enumerate(rows) if metric in row]
    sound = [index for index in evaluations if _is_number(rows[index][metric]) and _is_number(rows[index].get(axis))]
    if unsound := sorted({*evaluations} - {*sound}):
        notes.append(f"{folder}: {metric} or {axis} is no number at step {_some([rows[i]['step'] for i in unsound])}")
    if not sound:
        raise ValueError(f"it has no usable {metric}")
    # Where a step was evaluated again, the later result stands.
    points = [index for _, index in sorted({rows[index][axis]: index for index in sound}.items())]
    samples, values = np.array([(rows[index][axis], rows[index][metric]) for index in points], dtype=float).T
    if samples[0] < 0:
        raise ValueError(f"its {axis} is negative")
    unit = "steps" if axis == "step" else axis
    if not (finished := _is_finished(folder, rows[points[-1]]["step"])):
        notes.append(f"{folder} is unfinished: it counts up to {samples[-1]:,.0f} {unit}, and has no final value")
    if (clock := _clock(rows)) is None:
        notes.append(f"{folder} has no wall-clock time: not every step's duration is logged, once and in order")
    elif any(row.get("verifier/cache_hits") for row in rows):
        notes.append(f"{folder} took scores from a cache, so its time leaves out what they cost")
    waited = sum(row["verifier/seconds"] for row in rows[: points[-1] + 1] if _is_number(row.get("verifier/seconds")))
    seconds = None if clock is None else clock[points]
    return Run(folder, seed, settings, finished, metric, unit, samples, values, seconds, waited, incidental, defaults)


def _read_config(folder: Path) -> tuple[int, dict[str, Any], list[str], dict[str, Any]]:
    path = folder / "config.json"
    if not path.is_file():
        if next(folder.glob("*/config.json"), None):
            raise ValueError(f"it is no run, but may hold some: give {folder}/*")
        raise ValueError("it is no run, having no config.json" if folder.exists() else "it does not exist")
    try:
        config = parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"its config.json is damaged ({error})") from None
    match config:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(f"it was written by a newer llmv-rl (format {version})")
        case {"format_version": int(), "seed": int(seed), "settings": dict(settings)}:
            digests = config["file_digests"] if isinstance(config.get("file_digests"), dict) else {}
            # An input file is known by its name and content, wherever it lay.
            files = {name: f"{Path(str(settings.get(name))).name}@{digests[name]!s:.8}" for name in digests}
            incidental = config.get("incidental") or _UNSAID["incidental"]
            defaults = config.get("defaults") or _UNSAID["defaults"].get(str(config.get("recipe")), {})
            return seed, {"recipe": config.get("recipe"), **settings, **files}, list(incidental), dict(defaults)
    raise ValueError("it is no run: its config.json has no valid format_version, seed or settings")


def _read_rows(path: Path, notes: list[str]) -> list[Row]:
    log = JsonlLog(path)
    lines = {number: row if row and _is_number(row.get("step")) else None for number, row in log.numbered()}
    if damaged := [number for number, row in lines.items() if row is None] + [log.torn_line] * bool(log.torn_line):
        notes.append(f"{path}: line {_some(damaged)} is torn or damaged, and is left out")
    return [row for row in lines.values() if row]


def _is_finished(folder: Path, last_evaluated: float) -> bool:
    """If the last evaluation was lost, an earlier one must not pass for the final value."""
    try:
        return parse_json((folder / "summary.json").read_bytes()).get("steps", last_evaluated) <= last_evaluated
    except (OSError, ValueError, AttributeError, TypeError):
        return False


def _clock(rows: Sequence[Row]) -> Array | None:
    """The seconds of training up to each row. A sum over a log with gaps would be too small, so there is none."""
    durations = [next((row[name] for name in DURATIONS if _is_number(row.get(name))), None) for row in rows]
    counted = [row.get("episode", row["step"]) for row, each in zip(rows, durations, strict=True) if each is not None]
    expected = [row["episode"] for row in rows if "episode" in row] or [rows[-1]["step"]]
    if counted != list(range(1, len(counted) + 1)) or expected[-1] != len(counted):
        return None
    return np.cumsum([duration or 0.0 for duration in durations])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300  # Nor is NaN.


def _some(numbers: Sequence[Any]) -> str:
    return ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")
