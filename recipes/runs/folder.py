"""A run's folder: `config.json`, `metrics.jsonl`, `summary.json` and checkpoints."""

import dataclasses
import hashlib
import json
import logging
import math
import os
import platform
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmv_rl.files import JsonlLog, Row

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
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
            copy = shutil.copyfile(self.path, f"{self.path}.damaged-{_digest(self.path)[:8]}")
            logger.warning(
                "%s is damaged at line %d, which is left out; %s keeps it", self.path, self._damaged[0], copy
            )


class RunFolder:
    """Opens a new or an earlier run's folder, writing nothing until `start`. Only the main process writes.

    From `start` to `close` the folder is locked, so that two runs cannot mix in it.

    The same settings resume a run. Other settings are refused, except those named in `may_change`.
    Without an `output_dir` the folder is named after the settings, so the same command finds it again.
    `config.json` keeps the `preset` that lay under the flags, and says which settings do not tell a report's arms
    apart: those that may change, and the `incidental` ones.
    """

    def __init__(
        self,
        recipe: str,
        settings: Any,
        may_change: Collection[str] = (),
        preset: Mapping[str, Any] | None = None,
        incidental: Collection[str] = (),
    ) -> None:
        self.recipe = recipe
        self.settings: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(settings)))
        self._defaults = {field.name: field.default for field in dataclasses.fields(settings)}
        self._fixed, self._files, self.path = locate(recipe, type(settings), self.settings, may_change)
        self._notes = {"preset_values": preset, "incidental": sorted({"seed", "output_dir", *may_change, *incidental})}
        self._metrics = StepLog(self.path / "metrics.jsonl")
        self._lock = FileLock(self.path.absolute() / ".lock", blocking=False)
        self._found = self._state()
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
        versions = {name: each.version for name in sorted(LIBRARIES) for each in islice(distributions(name=name), 1)}
        config = {"format_version": FORMAT_VERSION, "recipe": self.recipe, "seed": self.settings["seed"]}
        config |= {"settings": self.settings, "versions": {"python": platform.python_version(), **versions}}
        defaults = {name: value for name, value in self._defaults.items() if value is not dataclasses.MISSING}
        config |= {"file_digests": self._files, "defaults": defaults, **self._notes}
        self._replace("config.json", json.dumps(config, indent=2) + "\n")
        self._found = self._state()
        self._metrics.rewind(step)
        (self.path / "summary.json").unlink(missing_ok=True)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if is_main_process():
            self._metrics.add(step, [_plain(values)])

    def metrics(self) -> list[dict[str, Any]]:
        return list(self._metrics)

    def finish(self, summary: Mapping[str, Any]) -> None:
        if is_main_process():
            text = json.dumps({"format_version": FORMAT_VERSION, **_plain(summary)}, indent=2)
            self._replace("summary.json", text + "\n")

    def summary(self) -> dict[str, Any] | None:
        """The summary of a finished run; an unfinished one has none."""
        return read_json(self.path / "summary.json")

    def _claim(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}; wait, or choose another --output-dir") from None
        if self._state() != self._found:
            self.close()
            raise ValueError(f"another run wrote to {self.path} while this one was starting; run the command again")

    def _state(self) -> int | None:
        """Every start writes config.json anew."""
        config = self.path / "config.json"
        return config.stat().st_mtime_ns if os.path.exists(config) else None

    def _check_earlier_run(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"cannot write to {self.path}: {nearest} is not a writable folder")
        config = read_json(self.path / "config.json")
        if config is None:
            if any(self.path.glob("checkpoint*")) or (self.path / "metrics.jsonl").exists():
                raise ValueError(f"{self.path} holds another program's run; choose another --output-dir")
            return
        check_config(config, self.path, self.recipe, "choose another --output-dir")
        # A setting that the stored run does not have was added later, with a default that changes nothing.
        stored = self._defaults | config["settings"]
        if changed := [f"{flag(k)} {stored[k]}" for k, value in self._fixed.items() if stored[k] != value]:
            raise ValueError(
                f"{self.path} holds a run with {', '.join(changed)}; give those to resume it, or another --output-dir"
            )
        if edited := [flag(k) for k, digest in config["file_digests"].items() if self._files.get(k, digest) != digest]:
            raise ValueError(
                f"the file of {edited[0]} has changed since {self.path} began; choose another --output-dir"
            )

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)


def locate(
    recipe: str, kind: Any, settings: Mapping[str, Any], may_change: Collection[str]
) -> tuple[dict[str, Any], dict[str, str], Path]:
    """The settings that cannot change, the digests of the files that they name, and the run's folder."""
    fixed = {k: v for k, v in settings.items() if k not in {"output_dir", *may_change}}
    paths = {k: _file_named(v) for k, v in fixed.items() if isinstance(v, str)}
    files = {name: _digest(path) for name, path in paths.items() if os.path.isfile(path)}
    # Defaults are left out, so that a setting added by a later release does not rename earlier runs.
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    chosen = {name: value for name, value in fixed.items() if value != defaults[name]}
    digest = hashlib.sha256(json.dumps([chosen, files], sort_keys=True).encode()).hexdigest()[:8]
    named = f"runs/{recipe}-{settings['preset']}-seed{settings['seed']}-{digest}"
    return fixed, files, Path(settings["output_dir"] or named).expanduser()


def _file_named(value: str) -> Path:
    """The path that a setting gives or, if it is like `module:name`, that module's file."""
    path, (module, colon, name) = Path(value).expanduser(), value.strip().rpartition(":")
    if os.path.isfile(path) or not (colon and name.isidentifier()):
        return path
    return Path(module).expanduser() if module.endswith(".py") else Path(f"{module.replace('.', '/')}.py")


def check_config(config: Mapping[str, Any], folder: Path, recipe: str, remedy: str) -> None:
    """Refuses the `config.json` of another recipe, with `remedy`, and that of a later release."""
    if config.get("recipe") != recipe:
        raise ValueError(f"{folder} is no run of {recipe}; {remedy}")
    check_version(config, folder)


def check_version(config: Mapping[str, Any], folder: Path) -> None:
    if not isinstance(config.get("format_version"), int):
        raise ValueError(f"{folder} is no run: its config.json has no format_version")
    if config["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a newer llmv-rl (format {config['format_version']})")


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(stored, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    return stored


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Python numbers in the place of NumPy's, and null for NaN, which JSON lacks."""
    numbers = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in numbers.items()}
