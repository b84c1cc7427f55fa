"""A recipe's settings: a dataclass's defaults, then a preset, then the flags."""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import yaml
from transformers import HfArgumentParser

from llmv_rl import VerifierError

PRESETS = ("smoke", "cpu", "gpu", "paper")
CONFIGS = Path(__file__).parent.parent / "configs"

Settings = TypeVar("Settings")


def setting(default: Any, description: str, minimum: float | None = None) -> Any:
    """A dataclass field that becomes a flag."""
    return dataclasses.field(default=default, metadata={"help": description, "minimum": minimum})


def parse_settings(kind: type[Settings], recipe: str, argv: Sequence[str] | None = None) -> Settings:
    """`kind` is a dataclass of `setting`s with a `preset` field; presets are `configs/<recipe>/<preset>.yaml`."""
    # A recipe's own flags come before those that it inherits.
    fields = sorted(dataclasses.fields(kind), key=lambda field: field.name not in kind.__annotations__)  # type: ignore[arg-type]
    parser = _Parser(_flags_of(fields), prog=recipe, description=kind.__doc__, allow_abbrev=False)
    first_look = _Parser(prog=recipe, add_help=False, allow_abbrev=False)
    first_look.add_argument("--preset", choices=PRESETS)
    named = first_look.parse_known_args(argv)[0].preset
    preset = named or ("gpu" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(preset=preset, **yaml.safe_load((CONFIGS / recipe / f"{preset}.yaml").read_text()))
    values = vars(parser.parse_args(argv))
    for field in fields:
        value, minimum = values[field.name], field.metadata.get("minimum")
        if isinstance(value, float) and not math.isfinite(value):
            fail(f"{flag(field.name)} must be finite, not {value}")
        if minimum is not None and value is not None and value < minimum:
            fail(f"{flag(field.name)} must be at least {minimum}, not {value}")
    with one_line_errors():
        settings = kind(**values)
    if named is None:
        say(f"No --preset given: using '{preset}', as {'a' if preset == 'gpu' else 'no'} CUDA device was found.")
    return settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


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
    plain = [
        (
            field.name,
            field.type,
            dataclasses.field(default=field.default, metadata={"help": field.metadata.get("help")}),
        )
        for field in fields
    ]
    return dataclasses.make_dataclass("Flags", plain)
