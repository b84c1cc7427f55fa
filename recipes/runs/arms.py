"""Runs that differ only in their seed make an arm."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .runs import Run

VERIFIER_WEIGHTS = ("beta", "weight")
PLACEBO_VERIFIERS = ("elapsed-time", "constant")
# DSRL evaluates when an episode ends, so the spacing of equal schedules differs a little.
SAME_SPACING = 1.25

Arms = dict[str, list[Run]]


def group_into_arms(runs: Sequence[Run], ignored: Collection[str], notes: list[str]) -> Arms:
    """An arm is named after the settings in which the arms differ."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    if unknown := [name for name in ignored if name not in names]:
        raise ValueError(f"no run has a setting {unknown[0]!r} to ignore")
    kept = [name for name in names if name not in ignored and not any(name in run.incidental for run in runs)]
    differing = [name for name in kept if len({_spelt(run.settings, name) for run in runs}) > 1]
    by_seed: dict[str, dict[int, list[Run]]] = {}
    for run in runs:
        arm = " ".join(f"{name}={_spelt(run.settings, name)}" for name in differing) or "all"
        by_seed.setdefault(arm, {}).setdefault(run.seed, []).append(run)
    return {arm: [_furthest(seeds[seed], notes) for seed in sorted(seeds)] for arm, seeds in by_seed.items()}


def label_arms(arms: Arms, given: Mapping[str, str]) -> dict[str, str]:
    """What people call each arm: `given[label]` names it, or else its folders do, as in `sparse-seed3`."""
    stems = {name: {_stem(run) for run in runs} for name, runs in arms.items()}
    labels = {}
    for name, own in stems.items():
        is_its_own = len(own) == 1 and sum(own <= each for each in stems.values()) == 1
        labels[name] = (is_its_own and next(iter(own))) or name
    labels |= {_find(arms, labels, wanted): label for label, wanted in given.items()}
    if len(set(labels.values())) < len(labels):
        raise ValueError(f"two arms have one name: {sorted(labels.values())}")
    return labels


def is_sparse(run: Run) -> bool:
    return any(run.settings.get(weight) == 0 for weight in VERIFIER_WEIGHTS)


def is_placebo(name: str, label: str, run: Run) -> bool:
    """By the recipes' own controls, or by a label that somebody chose."""
    by_settings = run.settings.get("placebo") is True or run.settings.get("verifier") in PLACEBO_VERIFIERS
    return by_settings or (label != name and "placebo" in label.lower())


def choose_baseline(arms: Arms, labels: Mapping[str, str], wanted: str | None, notes: list[str]) -> str:
    """The arm that `wanted` names or has a run of; by default, the one that gives the verifier no weight."""
    if wanted is not None:
        return _find(arms, labels, wanted)
    sparse = [name for name, runs in arms.items() if is_sparse(runs[0])]
    sparse = [name for name in sparse if labels[name].lower() == "sparse"] or sparse
    if len(sparse) != 1 and len(arms) > 1:
        notes.append(f"{len(sparse)} arms have no verifier, so the baseline is a guess; choose it with --baseline")
    return next(iter(sparse or arms))


def evaluated_alike(arms: Arms, notes: list[str]) -> Arms:
    """Thin every run to the rarest evaluations: a noisy curve that is read more often reaches a target sooner."""
    spacings = {run: np.median(np.diff(run.samples)) for runs in arms.values() for run in runs if len(run.samples) > 1}
    rarest = max(spacings, key=lambda run: spacings[run], default=None)
    if rarest is None or not (denser := {run for run in spacings if spacings[run] * SAME_SPACING < spacings[rarest]}):
        return arms
    notes.append(
        f"the evaluation steps differ: {rarest.folder} has one in {spacings[rarest]:,.0f} {rarest.unit}, so "
        f"{len(denser)} other runs are thinned to match"
    )
    return {
        name: [_thinned(run, spacings[rarest]) if run in denser else run for run in runs] for name, runs in arms.items()
    }


def _find(arms: Arms, labels: Mapping[str, str], wanted: str) -> str:
    for name, runs in arms.items():
        if wanted in (name, labels[name]) or any(run.folder.resolve() == Path(wanted).resolve() for run in runs):
            return name
    raise ValueError(f"{wanted!r} is no arm, nor a run of one; the arms are {list(labels.values())}")


def _stem(run: Run) -> str:
    found = re.fullmatch(r"(.+)[-_]seed\d+", run.folder.name)
    return found[1] if found else ""


def _spelt(settings: dict[str, Any], name: str) -> str:
    value = settings.get(name, "(unset)")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A preset's 0 and a flag's 0.0 are one value.
    return value if isinstance(value, str) and " " not in value else json.dumps(value, ensure_ascii=False)


def _furthest(repeats: Sequence[Run], notes: list[str]) -> Run:
    """Runs of one seed are not independent, and counting both would narrow the intervals."""
    best = max(repeats, key=lambda run: (run.samples[-1], run.finished))
    notes += [f"{run.folder} is left out: it repeats the seed of {best.folder}" for run in repeats if run is not best]
    return best


def _thinned(run: Run, spacing: float) -> Run:
    marks = [*np.arange(0, run.samples[-1], spacing), run.samples[-1]]
    kept = np.unique([np.abs(run.samples - mark).argmin() for mark in marks])
    seconds = None if run.seconds is None else run.seconds[kept]
    return replace(run, samples=run.samples[kept], values=run.values[kept], seconds=seconds)
