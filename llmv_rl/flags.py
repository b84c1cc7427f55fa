"""Command-line flags from the fields of a dataclass, for `llmv` and the recipes alike.

A field made by `option` is one flag. A field that holds another dataclass brings that one's flags, with no prefix.
Settings therefore have two forms: the dataclass, and a flat dict by flag name, as presets and run folders keep them.
"""

import argparse
import dataclasses
import inspect
import math
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

Settings = TypeVar("Settings")

REQUIRED: Any = dataclasses.MISSING
_TRUE = ("true", "t", "yes", "y", "1")
_FALSE = ("false", "f", "no", "n", "0")
_UNSET = ("", "none", "null")


class Parser(argparse.ArgumentParser):
    """Raises `ValueError` for a wrong command line, and reads `--a_b`, as W&B writes it, as `--a-b`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **arguments})

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([_with_dashes(word) for word in words], namespace)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


@dataclasses.dataclass(frozen=True)
class _Option:
    help: str
    minimum: float | None
    maximum: float | None
    choices: Collection[str] | None
    name: str | None
    aliases: Sequence[str]
    section: str | None


def option(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[str] | None = None,
    name: str | None = None,
    aliases: Sequence[str] = (),
    section: str | None = None,
) -> Any:
    """A dataclass field that is a flag.

    Args:
        choices: for a `str`; a `Literal` brings its own.
        name: the flag's name, where it is not the field's.
        aliases: other names of the flag. A nested dataclass goes without them, as they may be its parent's.
        section: a heading in `--help`, over this flag and those that follow it.
    """
    details = _Option(help, minimum, maximum, choices, name, aliases, section)
    return dataclasses.field(default=default, metadata={"option": details})


def nested(default: Any, omit: Collection[str] = ()) -> Any:
    """A dataclass field that holds more settings. A flag that its parent has too sets both."""
    return dataclasses.field(default=default, metadata={"omit": omit})


def default_of(function: Callable[..., Any], argument: str) -> Any:
    """The library's own default for an argument, so that no flag has to repeat it."""
    return inspect.signature(function).parameters[argument].default


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(
    parser: argparse.ArgumentParser,
    kind: type,
    *,
    defaults: Mapping[str, Any] | None = None,
    several: Collection[str] = (),
    omit: Collection[str] = (),
) -> None:
    """Add the flags of the dataclass `kind`. Only those that a command line gives appear in its namespace.

    Args:
        defaults: what `--help` shows in place of the dataclass's own defaults.
        several: flags that take one or more values, and give a list.
        omit: flags to leave out.
    """
    group: Any = parser
    for name, details, annotation, default in _flags(kind):
        if details.section:
            group = parser.add_argument_group(details.section)
        if name in omit:
            continue
        value_type, literal_choices, is_optional = _read_annotation(annotation)
        choices = literal_choices or details.choices
        arguments: dict[str, Any] = {"metavar": _metavar(value_type, choices)}
        if value_type is bool:
            arguments |= {"nargs": "?", "const": True}
        elif name in several:
            arguments |= {"nargs": "+", "action": "extend"}
        shown = (defaults or {}).get(name, default)
        help = details.help if shown in (REQUIRED, None, "") else f"{details.help} (default: {shown})"
        group.add_argument(
            *map(flag, [name, *details.aliases]),
            dest=name,
            type=_reader(value_type, choices, is_optional),
            required=default is REQUIRED,
            default=argparse.SUPPRESS,
            help=help.replace("%", "%%"),
            **arguments,
        )


def from_options(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """The dataclass with these flat values, checked. Names that are not its flags are ignored."""
    for name, details, _, _ in _flags(kind):
        if values.get(name) is not None:
            _check_range(name, values[name], details)
    return kind(**_field_values(kind, values))


def to_options(settings: Any) -> dict[str, Any]:
    """The flat values of a dataclass, from which `from_options` makes it again."""
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if "option" in field.metadata:
            values[_name(field)] = value
        else:
            inner = {name: each for name, each in to_options(value).items() if name not in field.metadata["omit"]}
            values = values | inner | values
    return values


def default_options(kind: type) -> dict[str, Any]:
    """The flat defaults of a dataclass."""
    return {name: default for name, _, _, default in _flags(kind)}


def _flags(kind: type) -> Iterator[tuple[str, _Option, Any, Any]]:
    """Each flag's name, details, type annotation and default."""
    annotations = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind)
    own_names = {_name(field) for field in fields if "option" in field.metadata}
    for field in fields:
        if "option" in field.metadata:
            yield _name(field), field.metadata["option"], annotations[field.name], field.default
            continue
        defaults = to_options(field.default)
        for name, details, annotation, _ in _flags(type(field.default)):
            if name not in own_names and name not in field.metadata["omit"]:
                yield name, dataclasses.replace(details, aliases=()), annotation, defaults[name]


def _name(field: dataclasses.Field[Any]) -> str:
    return field.metadata["option"].name or field.name


def _field_values(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for field in dataclasses.fields(kind):
        if "option" not in field.metadata:
            default: Any = field.default
            arguments[field.name] = dataclasses.replace(default, **_field_values(type(default), values))
        elif _name(field) in values:
            arguments[field.name] = values[_name(field)]
    return arguments


def _check_range(name: str, value: Any, details: _Option) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{flag(name)} must be finite, not {value}")
    if details.minimum is not None and value < details.minimum:
        raise ValueError(f"{flag(name)} must be at least {details.minimum}, not {value}")
    if details.maximum is not None and value > details.maximum:
        raise ValueError(f"{flag(name)} must be at most {details.maximum}, not {value}")


def _read_annotation(annotation: Any) -> tuple[type, Sequence[str], bool]:
    """The type of a flag's value, its choices if it is a `Literal`, and whether it may be `None`."""
    is_optional = type(None) in typing.get_args(annotation)
    if is_optional:
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Literal:
        return str, typing.get_args(annotation), is_optional
    return annotation, (), is_optional


def _metavar(value_type: type, choices: Collection[str] | None) -> str:
    if choices:
        return "{" + ",".join(choices) + "}"
    return {bool: "true|false", int: "N", float: "X"}.get(value_type, "TEXT")


def _reader(value_type: type, choices: Collection[str] | None, is_optional: bool) -> Callable[[str], Any]:
    is_free_text = value_type is str and not choices

    def read(text: str) -> Any:
        word = text.strip().lower()
        if is_optional and (word == "" if is_free_text else word in _UNSET):
            return None
        if choices and text not in choices:
            raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from {', '.join(choices)})")
        if value_type is not bool:
            return value_type(text)
        if word not in _TRUE + _FALSE:
            raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
        return word in _TRUE

    read.__name__ = value_type.__name__  # argparse says "invalid int value".
    return read


def _with_dashes(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value
