"""The settings for `--evaluate RUN`: the run's own, and the few flags that may differ."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from llmv_recipes.runs.folder import check_config, flag, read_json

from .settings import CommandLine, Settings


def settings_of_run(
    kind: type[Settings], run: Path, recipe: str, flags: Sequence[str], may_differ: Collection[str]
) -> Settings:
    config = read_json(run / "config.json") or {}
    check_config(config, run, recipe, "give --evaluate a run's folder")
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    stored = defaults | config["settings"] | {"output_dir": None}
    preset = stored.pop("preset")
    settings = CommandLine(kind, recipe, [f"--preset={preset}", *flags]).settings(stored)
    for name, value in (stored | {"preset": preset}).items():
        if name not in may_differ and getattr(settings, name) != value:
            raise ValueError(f"--evaluate takes only {', '.join(map(flag, may_differ))}, and not {flag(name)}")
    return settings


def evaluation_folder(run: Path, given: str | None, name: str) -> Path:
    folder = Path(given or run / "evaluations" / name).expanduser()
    if (folder / "config.json").exists():
        raise ValueError(f"{folder} holds a run, whose files this would replace; choose another --output-dir")
    return folder
