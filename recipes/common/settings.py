"""A recipe's settings: a dataclass's defaults, then a preset, then the flags."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import yaml
from transformers import HfArgumentParser

from llmv_recipes.runs.folder import flag, is_main_process
from llmv_rl import VerifierError
from llmv_rl.verifier import FLAGS

from ..runs.machine import has_card

PRESETS = ("smoke", "cpu", "gpu", "paper")
CONFIGS = Path(__file__).parent.parent / "configs"

Settings = TypeVar("Settings")


def setting(default: Any, description: str, minimum: float | None = None) -> Any:
    """A dataclass field that becomes a flag."""
    return dataclasses.field(default=default, metadata={"help": description, "minimum": minimum})


def shared(name: str, default: Any = dataclasses.MISSING) -> Any:
    """A field for one of the verifier's own settings."""
    own = FLAGS[name]
    return setting(own.default if default is dataclasses.MISSING else default, own.help, own.minimum)


class CommandLine(Generic[Settings]):
    """`kind` is a dataclass of `setting`s with a `preset` field; presets are `configs/<recipe>/<preset>.yaml`."""

    def __init__(self, kind: type[Settings], recipe: str, argv: Sequence[str] | None) -> None:
        self._kind, self._recipe, self._argv = kind, recipe, argv
        # A recipe's own flags come before those that it inherits.
        self._fields = sorted(dataclasses.fields(kind), key=lambda field: field.name not in kind.__annotations__)  # type: ignore[arg-type]
        first_look = _Parser(prog=recipe, add_help=False, allow_abbrev=False)
        first_look.add_argument("--preset", choices=PRESETS)
        self._named = first_look.parse_known_args(argv)[0].preset
        self.preset = self._named or ("gpu" if has_card() else "cpu")
        self.preset_values = yaml.safe_load((CONFIGS / recipe / f"{self.preset}.yaml").read_text())

    def over(self, preset_values: dict[str, Any]) -> dict[str, Any]:
        """The flags, unchecked, on top of what the dataclass's `implied` makes of them, on top of the preset."""
        parser = _Parser(_flags_of(self._fields), prog=self._recipe, description=self._kind.__doc__, allow_abbrev=False)
        parser.set_defaults(preset=self.preset, **preset_values)  # For --help.
        unsaid = argparse.Namespace(**{field.name: ... for field in self._fields})
        given = {name: value for name, value in vars(parser.parse_args(self._argv, unsaid)).items() if value is not ...}
        parser.set_defaults(**getattr(self._kind, "implied", lambda _: {})(given))
        return vars(parser.parse_args(self._argv))

    def settings(self, preset_values: dict[str, Any]) -> Settings:
        values = self.over(preset_values)
        for field in self._fields:
            value, minimum = values[field.name], field.metadata.get("minimum")
            if isinstance(value, float) and not math.isfinite(value):
                fail(f"{flag(field.name)} must be finite, not {value}")
            if minimum is not None and value is not None and value < minimum:
                fail(f"{flag(field.name)} must be at least {minimum}, not {value}")
        with one_line_errors():
            settings = self._kind(**values)
        if self._named is None:
            found = "a" if self.preset == "gpu" else "no"
            say(f"No --preset given: using '{self.preset}', as {found} CUDA device was found.")
        return settings


def parse_settings(kind: type[Settings], recipe: str, argv: Sequence[str] | None = None) -> Settings:
    """The flags on top of today's preset. `open_run` also looks for a run that began under an earlier one."""
    command = CommandLine(kind, recipe, argv)
    return command.settings(command.preset_values)


def take_flag(name: str, argv: Sequence[str] | None) -> tuple[str | None, list[str]]:
    """The value of a flag that is no setting, and the rest of the command line."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value")
    found, rest = parser.parse_known_args(argv)
    return found.value, rest


def say(message: str) -> None:
    if is_main_process():
        print(message, flush=True)


def fail(message: str) -> NoReturn:
    print("error:", " ".join(message.split()), file=sys.stderr, flush=True)
    raise SystemExit(2)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Report bad input as one line and exit with status 2."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        fail(str(error))


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message} (see --help)")

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if names[0].startswith("--no_"):  # The negation of a flag that defaults to true.
            options["default"] = argparse.SUPPRESS
        return super().add_argument(*names, **options)


def _flags_of(fields: Sequence[dataclasses.Field[Any]]) -> type:
    """The same fields without `minimum`, since the parser hands all metadata to argparse."""
    plain = [dataclasses.field(default=each.default, metadata={"help": each.metadata.get("help")}) for each in fields]
    return dataclasses.make_dataclass("Flags", [(f.name, f.type, p) for f, p in zip(fields, plain, strict=True)])
