"""Reads a W&B sweep file as a folder and a command for each run of its grid."""

import hashlib
import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

MAX_RUNS = 10_000
LONGEST_FOLDER_NAME = 150
DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
OBEYED_KEYS = ("method", "program", "command", "parameters")
DESCRIPTIVE_KEYS = ("name", "description", "project", "entity", "metric")  # Even in W&B, these change no grid.


@dataclass(frozen=True)
class GridRun:
    """One run of a grid. `flags` are spelt as W&B's agent spells them, and are part of `command`."""

    folder: Path
    flags: list[str]
    command: list[str]


def read_grid(path: Path, overrides: Sequence[str], output: Path) -> list[GridRun]:
    """List a sweep's runs, seed by seed, so that half a sweep has every arm.

    Each of `overrides` is `NAME=VALUE` or `NAME=[A, B]`. The runs' folders lie in `output`.
    """
    sweep = _load_yaml(path.read_bytes(), str(path))
    if not isinstance(sweep, dict) or not isinstance(sweep.get("parameters"), dict):
        raise ValueError(f"{path} is no sweep file: it needs a mapping with 'parameters'")
    if sweep.get("method") != "grid":
        raise ValueError(f"{path} has method {sweep.get('method')!r}; only 'grid' runs without W&B")
    changes = dict(map(_parse_override, overrides))
    _refuse_ignored_keys(sweep, changes, path)
    parameters = _parameters(sweep["parameters"], changes, path)

    seed_first = sorted(parameters, key=lambda name: name != "seed")
    choices = {name: _values(name, parameters[name]) for name in seed_first}
    count = math.prod(map(len, choices.values()))
    if count > MAX_RUNS:
        raise ValueError(f"{path} has {count:,} runs, over the limit of {MAX_RUNS:,}")

    template = _command_template(sweep, path)
    runs = []
    for values in product(*choices.values()):
        chosen = dict(sorted(zip(choices, values, strict=True)))
        folder = output / _folder_name({name: value for name, value in chosen.items() if _is_swept(parameters[name])})
        flags = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
        command = []
        for word in template:
            command += [*flags, f"--output_dir={folder}"] if word == "${args}" else [word]
        runs.append(GridRun(folder, flags, command))
    return runs


class _NoRepeatedKeys(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, and silently run another grid than the file seems to give."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"{key!r} is given twice")
        return super().construct_mapping(node, deep)


def _load_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _NoRepeatedKeys)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply") from None


def _parse_override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE or NAME=[A, B], not {text!r}")
    if value.startswith("[") or value == "null":
        return _underscored(name), _load_yaml(value, f"--set {name}")
    return _underscored(name), value


def _underscored(name: object) -> str:
    return str(name).replace("-", "_")


def _refuse_ignored_keys(sweep: Mapping[str, Any], overridden: Collection[str], path: Path) -> None:
    known = [*OBEYED_KEYS, *DESCRIPTIVE_KEYS]
    # A study's file also has arms and targets. Its arms are run one at a time, each given by --set.
    arms = sweep["arms"].values() if isinstance(sweep.get("arms"), dict) else ()
    for arm in arms:
        if overridden and isinstance(arm, dict) and all(_underscored(name) in overridden for name in arm):
            known += ["arms", "targets"]
    ignored = [key for key in sweep if key not in known]
    if ignored:
        advice = "; run a study with benchmarks/study.py" if "arms" in ignored else ""
        raise ValueError(
            f"{path} has {ignored[0]!r}, which llmv sweep would ignore; it reads {', '.join(OBEYED_KEYS)}{advice}"
        )


def _parameters(given: Mapping[str, Any], changes: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the file's parameters, with the changes from `--set`."""
    parameters = {_underscored(name): parameter for name, parameter in given.items()}
    if len(parameters) < len(given):
        raise ValueError(f"{path} gives a parameter twice, with - and with _")
    parameters.pop("wandb", None)  # It is there for W&B's agent, and would need an account.
    for name, value in changes.items():
        if isinstance(value, list):
            parameters[name] = {"values": value}
        elif _is_swept(parameters.get(name)):
            parameters[name] = {"values": [value]}  # It still names the folders, so the whole grid finds them later.
        else:
            parameters[name] = {"value": value}
    return parameters


def _is_swept(parameter: object) -> bool:
    return isinstance(parameter, dict) and "values" in parameter


def _values(name: str, parameter: Any) -> list[str | None]:
    """Spell a parameter's distinct values. `None` leaves the flag out, since a program would take "None" for a name."""
    if name == "output_dir":
        raise ValueError("every run needs its own output_dir: leave it out, and give llmv sweep --output-dir")
    if not re.fullmatch(r"[A-Za-z]\w*", name):
        raise ValueError(f"the parameter {name!r} cannot be a flag")
    match parameter:
        case {"values": [_, *_] as values} if "value" not in parameter:
            pass
        case {"value": value} if "values" not in parameter:
            values = [value]
        case _:
            raise ValueError(f"the parameter {name} needs either a 'value' or a list of 'values'")
    for key in parameter:
        changes_nothing = key == "distribution" and parameter[key] in ("categorical", "constant")
        if key not in ("value", "values") and not changes_nothing:
            raise ValueError(f"the parameter {name} has {key!r}, which llmv sweep would ignore")
    if not all(isinstance(value, str | int | float | None) for value in values):
        raise ValueError(f"the values of {name} must be numbers, booleans, text or null")
    return list(dict.fromkeys(None if value is None else str(value) for value in values))


def _command_template(sweep: Mapping[str, Any], path: Path) -> list[str]:
    """Return the sweep's command, with every macro but `${args}` filled in."""
    words, program = sweep.get("command", DEFAULT_COMMAND), sweep.get("program")
    if not isinstance(words, list | tuple) or "${args}" not in words:
        raise ValueError(f"the command of {path} must be a list that has ${{args}}")
    if "${program}" in words and not (isinstance(program, str) and Path(program).is_file()):
        raise ValueError(f"the program of {path}, {program!r}, is no file; as in W&B, it is found from this folder")
    for word in map(str, words):
        if "${" in word and word not in DEFAULT_COMMAND:
            raise ValueError(f"the command of {path} has {word}; only {', '.join(DEFAULT_COMMAND)} are known")
    macros = {"${env}": "/usr/bin/env", "${interpreter}": sys.executable, "${program}": str(program)}
    return [macros.get(word, word) for word in map(str, words)]


def _folder_name(chosen: Mapping[str, str | None]) -> str:
    spelt = {name: "null" if value is None else quote(value, safe="") for name, value in chosen.items()}
    name = ",".join(f"{name}={value}" for name, value in spelt.items()) or "run"
    if len(name) <= LONGEST_FOLDER_NAME:
        return name
    return f"{name[:LONGEST_FOLDER_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
