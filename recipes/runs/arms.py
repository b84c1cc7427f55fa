"""Groups runs into arms by their settings, labels the arms, and finds the baseline."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .curves import Run

MODEL_ROLES = ("policy", "model", "verifier")
VERIFIER_WEIGHTS = ("beta", "weight")
PLACEBO_VERIFIERS = ("elapsed-time", "constant")
# DSRL evaluates when an episode ends, so equal schedules differ by up to this factor.
SAME_SPACING = 1.25


@dataclass(frozen=True, eq=False)
class Arm:
    """Runs that differ only in their seed. `key` spells the settings in which the arms differ."""

    key: str
    label: str
    runs: list[Run]

    @property
    def is_placebo(self) -> bool:
        """Whether it uses one of the recipes' controls, or somebody labelled it a placebo."""
        settings = self.runs[0].settings
        if settings.get("placebo") is True or settings.get("verifier") in PLACEBO_VERIFIERS:
            return True
        return self.label != self.key and "placebo" in self.label.lower()


def arms_of(
    runs: Sequence[Run], baseline: str | None, ignored: Collection[str], names: Mapping[str, str], notes: list[str]
) -> list[Arm]:
    """Give the labelled arms, with the baseline first. What a reader should know of them is added to `notes`."""
    arms = _group_into_arms(runs, ignored, notes)
    arms = _evaluated_alike(arms, notes)
    arms = _labelled(arms, names)
    control = _find_arm(arms, baseline) if baseline is not None else _sparse_arm(arms, notes)
    return [control, *(arm for arm in arms if arm is not control)]


def _group_into_arms(runs: Sequence[Run], ignored: Collection[str], notes: list[str]) -> list[Arm]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    for name in ignored:
        if name not in names:
            raise ValueError(f"no run has a setting {name!r} to ignore")
    left_out = {*ignored, *(name for run in runs for name in run.incidental)}
    differing = [name for name in names if name not in left_out and len({_spelt(run, name) for run in runs}) > 1]

    by_key: dict[str, dict[int, list[Run]]] = {}
    for run in runs:
        key = " ".join(f"{name}={_spelt(run, name)}" for name in differing) or "all"
        by_key.setdefault(key, {}).setdefault(run.seed, []).append(run)
    return [Arm(key, key, [_furthest(seeds[seed], notes) for seed in sorted(seeds)]) for key, seeds in by_key.items()]


def _spelt(run: Run, setting: str) -> str:
    value = run.settings.get(setting, "(unset)")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A preset's 0 and a flag's 0.0 are one value.
    if isinstance(value, str) and " " not in value:
        return value
    return json.dumps(value, ensure_ascii=False)


def _furthest(repeats: Sequence[Run], notes: list[str]) -> Run:
    """Keep one run of a seed. Repeats are not independent, and counting them would narrow the intervals."""
    best = max(repeats, key=lambda run: (run.samples[-1], run.finished))
    notes += [f"{run.folder} is left out: it repeats the seed of {best.folder}" for run in repeats if run is not best]
    return best


def _evaluated_alike(arms: Sequence[Arm], notes: list[str]) -> list[Arm]:
    """Thin every run to the rarest evaluations: a noisy curve that is read more often reaches a target sooner."""
    spacings = {run: np.median(np.diff(run.samples)) for arm in arms for run in arm.runs if len(run.samples) > 1}
    if not spacings:
        return list(arms)
    rarest = max(spacings, key=lambda run: spacings[run])
    spacing = spacings[rarest]
    denser = {run for run in spacings if spacings[run] * SAME_SPACING < spacing}
    if denser:
        notes.append(
            f"the evaluation steps differ: {rarest.folder} has one in {spacing:,.0f} {rarest.unit}, so "
            f"{len(denser)} other runs are thinned to match"
        )

    def thinned(run: Run) -> Run:
        marks = [*np.arange(0, run.samples[-1], spacing), run.samples[-1]]
        return run.only(np.unique([np.abs(run.samples - mark).argmin() for mark in marks]))

    return [replace(arm, runs=[thinned(run) if run in denser else run for run in arm.runs]) for arm in arms]


def _labelled(arms: Sequence[Arm], names: Mapping[str, str]) -> list[Arm]:
    """Label each arm by `names`, which maps a label to one of its runs, or else by folders such as `sparse-seed3`."""
    stems = [{_folder_stem(run) for run in arm.runs} for arm in arms]
    arms_with = Counter(stem for own in stems for stem in own)
    labelled = []
    for arm, (stem, *others) in zip(arms, stems, strict=True):
        is_its_own = stem and not others and arms_with[stem] == 1
        labelled.append(replace(arm, label=stem) if is_its_own else arm)

    given = {_find_arm(labelled, wanted): label for label, wanted in names.items()}
    labelled = [replace(arm, label=given.get(arm, arm.label)) for arm in labelled]
    labels = sorted(arm.label for arm in labelled)
    if len(set(labels)) < len(labels):
        raise ValueError(f"two arms have one name: {labels}")
    return labelled


def _folder_stem(run: Run) -> str:
    found = re.fullmatch(r"(.+)[-_]seed\d+", run.folder.name)
    return found[1] if found else ""


def _find_arm(arms: Sequence[Arm], wanted: str) -> Arm:
    for arm in arms:
        if wanted in (arm.key, arm.label) or Path(wanted).resolve() in (run.folder.resolve() for run in arm.runs):
            return arm
    raise ValueError(f"{wanted!r} is no arm, nor a run of one; the arms are {[arm.label for arm in arms]}")


def _sparse_arm(arms: Sequence[Arm], notes: list[str]) -> Arm:
    sparse = [arm for arm in arms if _is_sparse(arm.runs[0])]
    sparse = [arm for arm in sparse if arm.label.lower() == "sparse"] or sparse
    if len(sparse) != 1 and len(arms) > 1:
        notes.append(f"{len(sparse)} arms have no verifier, so the baseline is a guess; choose it with --baseline")
    return (sparse or arms)[0]


def _is_sparse(run: Run) -> bool:
    return any(run.settings.get(weight) == 0 for weight in VERIFIER_WEIGHTS)


def models_used(runs: Sequence[Run]) -> dict[str, list[str]]:
    models = {}
    for role in MODEL_ROLES:
        # A sparse run never loads the verifier that its settings name.
        users = [run for run in runs if role in run.settings and not (role == "verifier" and _is_sparse(run))]
        if users:
            models[role] = sorted({str(run.settings[role]) for run in users})
    return models
