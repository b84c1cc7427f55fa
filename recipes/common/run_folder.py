"""The run that a command line means: one that began earlier, under its preset as it was then, or a new one."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from llmv_recipes.runs.folder import RunFolder, locate, read_json

from .settings import CONFIGS, CommandLine, Settings, one_line_errors, say

__all__ = ["RunFolder", "open_run"]


def open_run(
    kind: type[Settings],
    recipe: str,
    argv: Sequence[str] | None,
    may_change: Collection[str],
    incidental: Collection[str] = (),
) -> tuple[Settings, RunFolder]:
    """Nothing is written yet."""
    command = CommandLine(kind, recipe, argv)

    def has_run(preset: dict[str, Any]) -> bool:
        return (locate(recipe, kind, command.over(preset), may_change)[2] / "config.json").exists()

    with one_line_errors():
        preset = next(filter(has_run, _presets_begun_with(recipe, command)), command.preset_values)
        settings = command.settings(preset)
        run = RunFolder(recipe, settings, may_change, preset, incidental)
    if preset != command.preset_values:
        say(f"{run.path} keeps the preset that it began with. For today's, give another --output-dir.")
    return settings, run


def _presets_begun_with(recipe: str, command: CommandLine[Any]) -> Iterator[dict[str, Any]]:
    values = command.over(command.preset_values)
    folders = sorted(Path("runs").glob(f"{recipe}-{command.preset}-seed{values['seed']}-*"))
    for folder in [Path(values["output_dir"]).expanduser()] if values["output_dir"] else folders:
        with suppress(ValueError, OSError, KeyError):  # If it is this run's folder, `RunFolder` names the fault.
            config = read_json(folder / "config.json") or {}
            if (config["recipe"], config["settings"]["preset"]) == (recipe, command.preset):
                kept = config.get("preset_values")
                yield _first_presets(recipe)[command.preset] if kept is None else kept


def _first_presets(recipe: str) -> dict[str, Any]:
    """The first release did not keep a run's preset with it."""
    return yaml.safe_load((CONFIGS / "released" / f"{recipe}.yaml").read_text())
