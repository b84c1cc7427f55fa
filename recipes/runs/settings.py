"""From a recipe's command line to its settings and its run folder.

A new run's settings are the dataclass's defaults, then a preset, then the flags. An earlier run's are those in its own
`config.json`, then the flags.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml

from llmv_rl.flags import Parser, add_options, default_options, flag, from_options, option, to_options

from .console import one_line_errors, say
from .folder import RunFolder, as_flags, differences, file_digests, fixed_settings, read_config
from .machine import has_gpu

PRESETS = ("smoke", "cpu", "gpu", "paper")
CONFIGS = Path(__file__).parent.parent / "configs"
RUNS = Path("runs")
# These say where the verifier runs and what it may spend, and not what it answers.
VERIFIER_MAY_CHANGE = (
    *("verifier_url", "backend_options", "analyst_url", "analyst_options"),
    *("retries", "score_cache", "token_budget"),
)

Values = dict[str, Any]  # Flat, by flag name.


@dataclass(frozen=True)
class RecipeSettings:
    """What every recipe's settings have. Its presets are `configs/<RECIPE>/<preset>.yaml`."""

    RECIPE: ClassVar[str]
    # These do not change what has been learnt so far, so a run may resume with other values.
    MAY_CHANGE: ClassVar[Collection[str]] = ()
    # These may not change, but do not tell a report's arms apart either.
    INCIDENTAL: ClassVar[Collection[str]] = ()

    preset: str = option(
        "cpu", "defaults for the other flags; gpu if there is a GPU, else cpu", choices=PRESETS, section="common flags"
    )
    seed: int = option(0, "seeds the whole run", minimum=0, maximum=2**32 - 1)
    output_dir: str | None = option(None, "the run folder, by default under runs/; the same command resumes the run")

    @classmethod
    def preset_values(cls, preset: str, flags: Values) -> Values:
        return yaml.safe_load((CONFIGS / cls.RECIPE / f"{preset}.yaml").read_text())


Settings = TypeVar("Settings", bound=RecipeSettings)


def add_evaluate_flag(parser: Parser) -> None:
    parser.add_argument("--evaluate", metavar="RUN", type=Path, help="train nothing, and evaluate this run's result")


def read_flags(
    kind: type[RecipeSettings], argv: Sequence[str] | None, add_flags: Callable[[Parser], None] = add_evaluate_flag
) -> Values:
    """The flags that the command line gives. `add_flags` adds the program's own, which are no settings."""

    def build_parser(defaults: Values) -> Parser:
        usage = "%(prog)s [--preset PRESET] [FLAGS]"
        parser = Parser(prog=kind.RECIPE, usage=usage, description=kind.__doc__, add_help=False)
        parser.add_argument("-h", "--help", action="store_true", help="show the flags, with this preset's defaults")
        add_flags(parser)
        add_options(parser, kind, defaults=defaults)
        return parser

    with one_line_errors():
        flags = vars(build_parser({}).parse_args(argv))
        if flags.pop("help"):
            build_parser(_defaults(kind, flags)).print_help()
            raise SystemExit(0)
    return flags


def new_settings(kind: type[Settings], flags: Values) -> Settings:
    """The flags on top of today's preset."""
    with one_line_errors():
        settings = from_options(kind, _defaults(kind, flags) | flags)
    if "preset" not in flags:
        found = "a" if settings.preset == "gpu" else "no"
        say(f"No --preset given: using '{settings.preset}', as {found} CUDA device was found.")
    return settings


def parse_settings(kind: type[Settings], argv: Sequence[str] | None = None) -> Settings:
    """The settings of a new run with this command line."""
    return new_settings(kind, read_flags(kind, argv))


def open_run(kind: type[Settings], flags: Values) -> tuple[Settings, RunFolder]:
    """The run that these flags mean: one that began earlier, or else a new one. Nothing is written yet."""
    with one_line_errors():
        defaults = _defaults(kind, flags)
        today = defaults | {name: value for name, value in flags.items() if name in defaults}
        path = Path(flags["output_dir"]).expanduser() if flags.get("output_dir") else _find_run(kind, today, flags)
        config = read_config(path)
        if config is None or config.get("recipe") != kind.RECIPE:
            settings = new_settings(kind, flags)
        else:
            defaults = _defaults_of_run(kind, config)
            is_same_command = _began_with(kind, config, today, flags)
            stored = defaults if is_same_command else defaults | config["settings"]
            settings = from_options(kind, stored | flags)
        run = RunFolder(path, kind.RECIPE, to_options(settings), kind.MAY_CHANGE, kind.INCIDENTAL, defaults)
    if kept := differences(fixed_settings(run.settings, kind.MAY_CHANGE), today):
        say(
            f"{path} keeps the settings that it began with: {as_flags(kept)}. For a new run, give another --output-dir."
        )
    return settings, run


def settings_of_run(kind: type[Settings], run: Path, flags: Values, may_differ: Collection[str]) -> Settings:
    """For `--evaluate`: the run's own settings, and the few flags that may differ from them."""
    config = read_config(run)
    if config is None or config.get("recipe") != kind.RECIPE:
        raise ValueError(f"{run} is no run of {kind.RECIPE}; give --evaluate a run's folder")
    stored = config["settings"] | {"output_dir": None}
    for name in differences(stored, flags):
        if name not in may_differ:
            raise ValueError(f"--evaluate takes only {', '.join(map(flag, may_differ))}, and not {flag(name)}")
    return from_options(kind, stored | flags)


def evaluation_folder(run: Path, given: str | None, name: str) -> Path:
    folder = Path(given or run / "evaluations" / name).expanduser()
    if (folder / "config.json").exists():
        raise ValueError(f"{folder} holds a run, whose files this would replace; choose another --output-dir")
    return folder


def _defaults(kind: type[RecipeSettings], flags: Values) -> Values:
    """What lies under the flags today."""
    preset = flags.get("preset") or ("gpu" if has_gpu() else "cpu")
    return default_options(kind) | kind.preset_values(preset, flags) | {"preset": preset}


def _defaults_of_run(kind: type[RecipeSettings], config: Mapping[str, Any]) -> Values:
    """What lay under a run's flags when it began."""
    return _defaults(kind, config["settings"]) | config["defaults"] | {"preset": config["settings"]["preset"]}


def _find_run(kind: type[RecipeSettings], today: Values, flags: Values) -> Path:
    """The folder under `runs/` of the run that began with these flags, or else the name for a new one."""
    fixed = fixed_settings(today, kind.MAY_CHANGE)
    stem = f"{kind.RECIPE}-{today['preset']}-seed{today['seed']}-"
    found = []
    for folder in sorted(RUNS.glob(stem + "?" * 8)):
        config = None
        with suppress(ValueError, OSError):  # A damaged run must not stop the others.
            config = read_config(folder)
        if config is None:
            continue
        if differences(config["file_digests"], file_digests(fixed_settings(config["settings"], kind.MAY_CHANGE))):
            continue  # Editing an input file starts a new run.
        if not differences(config["settings"], fixed):
            return folder
        if _began_with(kind, config, today, flags):
            found.append(folder)
    # The digest only keeps names apart, and gives every process the same one. No run is looked up by it.
    digest = hashlib.sha256(json.dumps([fixed, file_digests(fixed)], sort_keys=True).encode()).hexdigest()
    return found[0] if found else RUNS / f"{stem}{digest[:8]}"


def _began_with(kind: type[RecipeSettings], config: Mapping[str, Any], today: Values, flags: Values) -> bool:
    """Whether these flags, on top of the defaults that the run had, give the run's settings."""
    then = _defaults_of_run(kind, config) | {"preset": today["preset"]} | flags
    return not differences(config["settings"], fixed_settings(then, kind.MAY_CHANGE))
