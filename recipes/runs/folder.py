"""A run's folder: `config.json`, `metrics.jsonl`, `summary.json` and checkpoints."""

import json
import logging
import math
import os
import platform
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmv_rl.files import JsonlLog, Row, file_digest, read_json, write_json
from llmv_rl.flags import flag

from .migrate import FORMAT_VERSION, migrate

logger = logging.getLogger(__name__)

SUMMARY_VERSION = 1
LIBRARIES = {
    *("llmv-rl", "numpy", "torch", "transformers", "accelerate", "trl", "peft", "datasets", "math-verify", "vllm"),
    *("stable-baselines3", "gymnasium", "hf-libero", "mujoco", "lerobot"),
}


class StepLog(JsonlLog):
    """Each row belongs to a step, so the file can be wound back to a checkpoint."""

    def __iter__(self) -> Iterator[Row]:
        """A damaged line is left out, since one lost row is no reason to lose a run."""
        self._damaged: list[int] = []
        for number, row in self.numbered():
            if row and type(row.get("step")) in (int, float):
                yield row
            else:
                self._damaged.append(number)

    def add(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        self.append({"step": step, **row} for row in rows)

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`; at 0, all of them."""
        self.rewrite(self._up_to(step))

    def _up_to(self, step: int) -> Iterator[Row]:
        yield from (row for row in self if step > 0 and row["step"] <= step)
        if self._damaged:
            copy = shutil.copyfile(self.path, f"{self.path}.damaged-{file_digest(self.path)[:8]}")
            logger.warning(
                "%s is damaged at line %d, which is left out; %s keeps it", self.path, self._damaged[0], copy
            )


class RunFolder:
    """Opens a new or an earlier run's folder, writing nothing until `start`. Only the main process writes.

    From `start` to `close` the folder is locked, so that two runs cannot mix in it.

    Args:
        settings: flat, by flag name. An earlier run's must be the same, except for those in `may_change`.
        incidental: more settings that do not tell a report's arms apart. Those that may change never do.
        defaults: what lay under the flags, so that the same command finds the run after a preset has changed.
    """

    def __init__(
        self,
        path: Path,
        recipe: str,
        settings: Mapping[str, Any],
        may_change: Collection[str] = (),
        incidental: Collection[str] = (),
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = path
        self.recipe = recipe
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))
        self._fixed = fixed_settings(self.settings, may_change)
        self._file_digests = file_digests(self._fixed)
        self._incidental = sorted({"seed", "output_dir", *may_change, *incidental})
        self._defaults = dict(defaults or {})
        self._metrics = StepLog(self.path / "metrics.jsonl")
        self._lock = FileLock(self.path.absolute() / ".lock", blocking=False)
        self._last_start = self._read_last_start()
        self._check_earlier_run()
        if is_main_process() and os.path.exists(self._lock.lock_file):
            self._claim()  # Only to find out before any model loads.
            self.close()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let another process have the folder. The end of this one, by a kill too, does the same."""
        self._lock.release(force=True)

    def start(self, step: int = 0) -> None:
        """Begin at `step`, dropping what was logged after the checkpoint that is being resumed."""
        if not is_main_process():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_locked:
            self._claim()
        config = {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe,
            "seed": self.settings["seed"],
            "settings": self.settings,
            "versions": _versions(),
            "file_digests": self._file_digests,
            "defaults": self._defaults,
            "incidental": self._incidental,
        }
        write_json(self.path / "config.json", config)
        self._last_start = self._read_last_start()
        self._metrics.rewind(step)
        (self.path / "summary.json").unlink(missing_ok=True)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if is_main_process():
            self._metrics.add(step, [_plain(values)])

    def metrics(self) -> list[dict[str, Any]]:
        return list(self._metrics)

    def finish(self, summary: Mapping[str, Any]) -> None:
        if is_main_process():
            write_json(self.path / "summary.json", {"format_version": SUMMARY_VERSION, **_plain(summary)})

    def summary(self) -> dict[str, Any] | None:
        """The summary of a finished run; an unfinished one has none."""
        return read_json(self.path / "summary.json")

    def _claim(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}; wait, or choose another --output-dir") from None
        if self._read_last_start() != self._last_start:
            self.close()
            raise ValueError(f"another run wrote to {self.path} while this one was starting; run the command again")

    def _read_last_start(self) -> int | None:
        """When the run was last started: every start writes config.json anew."""
        config = self.path / "config.json"
        return config.stat().st_mtime_ns if os.path.exists(config) else None

    def _check_earlier_run(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"cannot write to {self.path}: {nearest} is not a writable folder")
        config = read_config(self.path)
        if config is None:
            if any(self.path.glob("checkpoint*")) or (self.path / "metrics.jsonl").exists():
                raise ValueError(f"{self.path} holds another program's run; choose another --output-dir")
            return
        if config.get("recipe") != self.recipe:
            raise ValueError(f"{self.path} is no run of {self.recipe}; choose another --output-dir")
        if changed := differences(config["settings"], self._fixed):
            raise ValueError(
                f"{self.path} holds a run with {as_flags(changed)}; give those to resume it, or another --output-dir"
            )
        if edited := differences(config["file_digests"], self._file_digests):
            raise ValueError(
                f"the file of {flag(min(edited))} has changed since {self.path} began; choose another --output-dir"
            )


def read_config(folder: Path) -> dict[str, Any] | None:
    """Return a run's `config.json` in today's format, or `None` if the folder has none."""
    config = read_json(folder / "config.json")
    try:
        return None if config is None else migrate(config)
    except ValueError as error:
        raise ValueError(f"{folder} cannot be opened: {error}") from None


def fixed_settings(settings: Mapping[str, Any], may_change: Collection[str]) -> dict[str, Any]:
    """The settings that make a run what it is."""
    return {name: value for name, value in settings.items() if name != "output_dir" and name not in may_change}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `stored` for which `wanted` has another value."""
    return {name: value for name, value in stored.items() if wanted.get(name, value) != value}


def as_flags(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{flag(name)} {value!r}" for name, value in settings.items())


def file_digests(settings: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each file that a setting names."""
    paths = {name: _file_named(value) for name, value in settings.items() if isinstance(value, str)}
    return {name: file_digest(path) for name, path in paths.items() if os.path.isfile(path)}


def _file_named(value: str) -> Path:
    """The path that a setting gives or, if it is like `module:name`, that module's file."""
    path = Path(value).expanduser()
    module, colon, name = value.strip().rpartition(":")
    if os.path.isfile(path) or not (colon and name.isidentifier()):
        return path
    return Path(module).expanduser() if module.endswith(".py") else Path(f"{module.replace('.', '/')}.py")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in sorted(LIBRARIES):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python numbers in the place of NumPy's, and null for NaN, which JSON lacks."""
    numbers = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in numbers.items()}
