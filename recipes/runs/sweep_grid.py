"""A W&B sweep file becomes a folder name and a command for each run of its grid."""

import hashlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

MAX_RUNS = 10_000
DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_LONGEST_NAME = 150
_OBEYED = ("method", "program", "command", "parameters")
_DESCRIPTIVE = ("name", "description", "project", "entity", "metric")  # Even in W&B, these change no grid.


@dataclass(frozen=True)
class GridRun:
    """`flags` are spelt as W&B's agent spells them, and are part of `command`."""

    folder: Path
    flags: list[str]
    command: list[str]


def read_grid(path: Path, overrides: Sequence[str], output: Path) -> list[GridRun]:
    """`overrides` are `NAME=VALUE` or `NAME=[A, B]`. Each seed's runs come together, so half a sweep has every arm."""
    sweep = _load(path.read_bytes(), str(path))
    if not isinstance(sweep, dict) or not isinstance(sweep.get("parameters"), dict):
        raise ValueError(f"{path} is no sweep file: it needs a mapping with 'parameters'")
    if sweep.get("method") != "grid":
        raise ValueError(f"{path} has method {sweep.get('method')!r}; only 'grid' runs without W&B")
    parameters = {_plain(name): given for name, given in sweep["parameters"].items()}
    if len(parameters) < len(sweep["parameters"]):
        raise ValueError(f"{path} gives a parameter twice, with - and with _")
    parameters.pop("wandb", None)  # It is there for W&B's agent, and would need an account.
    changes = list(map(_override, overrides))
    _refuse_ignored_keys(sweep, {name for name, _ in changes}, path)
    for name, value in changes:
        # An axis that is narrowed to one value still names the folders, so the whole grid finds them later.
        is_axis = isinstance(value, list) or _is_axis(parameters.get(name))
        parameters[name] = {"values": value if isinstance(value, list) else [value]} if is_axis else {"value": value}
    axes = {name: _values(name, parameters[name]) for name in sorted(parameters, key=lambda name: name != "seed")}
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise ValueError(f"{path} has {count:,} runs, over the limit of {MAX_RUNS:,}")
    template = _template(sweep, path)
    runs = []
    for values in product(*axes.values()):
        chosen = dict(sorted(zip(axes, values, strict=True)))
        folder = output / _folder_name({name: value for name, value in chosen.items() if _is_axis(parameters[name])})
        flags = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
        arguments = [*flags, f"--output_dir={folder}"]
        command = [each for word in template for each in (arguments if word == "${args}" else [word])]
        runs.append(GridRun(folder, flags, command))
    return runs


class _NoRepeatedKeys(yaml.SafeLoader):
    """PyYAML would keep the last, and silently run another grid than the file seems to give."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]!r} is given twice")
        return super().construct_mapping(node, deep)


def _load(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _NoRepeatedKeys)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply") from None


def _refuse_ignored_keys(sweep: Mapping[str, Any], overridden: set[str], path: Path) -> None:
    ignored = [key for key in sweep if key not in (*_OBEYED, *_DESCRIPTIVE)]
    # A study's file also has arms and targets. Its arms are run one at a time, each given by --set.
    arms = sweep["arms"].values() if isinstance(sweep.get("arms"), dict) else ()
    if overridden and any(isinstance(arm, dict) and {_plain(name) for name in arm} <= overridden for arm in arms):
        ignored = [key for key in ignored if key not in ("arms", "targets")]
    if ignored:
        study = "; run a study with benchmarks/study.py" if "arms" in ignored else ""
        raise ValueError(
            f"{path} has {ignored[0]!r}, which llmv sweep would ignore; it reads {', '.join(_OBEYED)}{study}"
        )


def _plain(name: Any) -> str:
    return str(name).replace("-", "_")


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE or NAME=[A, B], not {text!r}")
    return _plain(name), _load(value, f"--set {name}") if value.startswith("[") or value == "null" else value


def _is_axis(given: Any) -> bool:
    return isinstance(given, dict) and "values" in given


def _values(name: str, given: Any) -> list[str | None]:
    """`None` leaves the flag out, since a program would take "None" for a name, or refuse it as a number."""
    if name == "output_dir":
        raise ValueError("every run needs its own output_dir: leave it out, and give llmv sweep --output-dir")
    if not re.fullmatch(r"[A-Za-z]\w*", name):
        raise ValueError(f"the parameter {name!r} cannot be a flag")
    match given:
        case {"values": [_, *_] as values} if "value" not in given:
            pass
        case {"value": value} if "values" not in given:
            values = [value]
        case _:
            raise ValueError(f"the parameter {name} needs either a 'value' or a list of 'values'")
    plain = given.get("distribution") in ("categorical", "constant")
    if ignored := [key for key in given if key not in ("value", "values", *["distribution"] * plain)]:
        raise ValueError(f"the parameter {name} has {ignored[0]!r}, which llmv sweep would ignore")
    if not all(isinstance(value, str | int | float | None) for value in values):
        raise ValueError(f"the values of {name} must be numbers, booleans, text or null")
    return list(dict.fromkeys(None if value is None else str(value) for value in values))


def _template(sweep: Mapping[str, Any], path: Path) -> list[str]:
    words, program = sweep.get("command", DEFAULT_COMMAND), sweep.get("program")
    if not isinstance(words, list | tuple) or "${args}" not in words:
        raise ValueError(f"the command of {path} must be a list that has ${{args}}")
    if "${program}" in words and not (isinstance(program, str) and Path(program).is_file()):
        raise ValueError(f"the program of {path}, {program!r}, is no file; as in W&B, it is found from this folder")
    macros = {"${env}": "/usr/bin/env", "${interpreter}": sys.executable, "${program}": str(program)}
    if unknown := [word for word in map(str, words) if "${" in word and word not in DEFAULT_COMMAND]:
        raise ValueError(f"the command of {path} has {unknown[0]}; only {', '.join(DEFAULT_COMMAND)} are known")
    return [macros.get(word, word) for word in map(str, words)]


def _folder_name(chosen: Mapping[str, str | None]) -> str:
    spelt = {name: "null" if value is None else quote(value, safe="") for name, value in chosen.items()}
    name = ",".join(f"{name}={value}" for name, value in spelt.items()) or "run"
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
