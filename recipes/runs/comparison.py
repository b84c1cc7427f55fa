"""Run folders in, the sample efficiency of each arm out, as plain JSON."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arms import choose_baseline, evaluated_alike, group_into_arms, is_placebo, is_sparse, label_arms
from .conclusion import conclude
from .efficiency import Cost, cost_ratio, cost_to_reach, mean_cost, mean_over_seeds
from .robust import areas, improvement, interquartile_mean
from .runs import Run, read_runs

FORMAT_VERSION = 1
PAPER_TARGETS = (0.2, 0.4, 0.6)
AXES = ("samples", "seconds")
MODELS = ("policy", "model", "verifier")
SAME_LENGTH = 1.05


def compare_runs(
    folders: Iterable[Path],
    targets: Sequence[float] = PAPER_TARGETS,
    metric: str | None = None,
    baseline: str | None = None,
    ignored: Collection[str] = (),
    names: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    notes: list[str] = []
    arms = evaluated_alike(group_into_arms(read_runs(folders, metric, notes), ignored, notes), notes)
    labels = label_arms(arms, names or {})
    baseline = choose_baseline(arms, labels, baseline, notes)
    arms = {baseline: arms[baseline]} | arms
    runs = [run for arm in arms.values() for run in arm]
    ends = [run.samples[-1] for run in runs if run.finished]
    if ends and max(ends) > min(ends) * SAME_LENGTH:
        notes.append(
            f"runs end after {min(ends):,.0f} to {max(ends):,.0f} {runs[0].unit}, so final values do not compare"
        )
    is_rate = all(run.values.min() >= 0 and run.values.max() <= 1 for run in runs)
    end = float(min(ends or [run.samples[-1] for run in runs]))
    under = {name: areas(arm, end) for name, arm in arms.items()}
    figures = {
        name: {
            "label": labels[name],
            "placebo": is_placebo(name, labels[name], arm[0]),
            **_arm(arm, None if name == baseline else arms[baseline], targets, is_rate),
            "area": interquartile_mean(under[name]),
            "improvement": None if name == baseline else improvement(under[name], under[baseline]),
        }
        for name, arm in arms.items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "metric": runs[0].metric,
        "unit": runs[0].unit,
        "models": _models(runs),
        "baseline": baseline,
        "arms": figures,
        "area_up_to": end,
        "verdict": conclude(figures, under, baseline),
        "notes": notes,
    }


def _models(runs: Sequence[Run]) -> dict[str, list[str]]:
    users = {"verifier": [run for run in runs if not is_sparse(run)]}  # A sparse run never loads the one it stores.
    named = {
        role: {str(run.settings[role]) for run in users.get(role, runs) if role in run.settings} for role in MODELS
    }
    return {role: sorted(names) for role, names in named.items() if names}


def _arm(
    runs: Sequence[Run], baseline: Sequence[Run] | None, targets: Sequence[float], is_rate: bool
) -> dict[str, Any]:
    clocks = [run.seconds[-1] for run in runs if run.seconds is not None]
    timed = len(clocks) == len(runs) and any(clocks)
    return {
        "seeds": len(runs),
        "runs": [{"folder": str(run.folder), "seed": run.seed, "finished": run.finished} for run in runs],
        "final": mean_over_seeds([run.values[-1] for run in runs if run.finished], is_rate),
        "final_iqm": interquartile_mean([run.values[-1] for run in runs if run.finished]),
        "verifier_time_share": float(sum(run.verifier_seconds for run in runs) / sum(clocks)) if timed else None,
        "targets": [_target(target, runs, baseline) for target in sorted(set(targets))],
        "curves": {axis: _curve(runs, axis, lambda seeds: mean_over_seeds(seeds, is_rate)) for axis in AXES},
        "iqm_curves": {axis: _curve(runs, axis, interquartile_mean) for axis in AXES},
    }


def _target(target: float, runs: Sequence[Run], baseline: Sequence[Run] | None) -> dict[str, Any]:
    missed = [run.seed for run in runs if run.values.max() < target]
    figures = {"target": target, "reached": len(runs) - len(missed), "seeds_not_reached": missed}
    for axis in AXES:
        ours, theirs = _costs(target, runs, axis), _costs(target, baseline or (), axis)
        figures[axis] = mean_cost(ours) if ours else None
        figures[f"{axis}_ratio"] = cost_ratio(theirs, ours) if ours and theirs else None
    return figures


def _costs(target: float, runs: Sequence[Run], axis: str) -> list[Cost]:
    """One for every seed, or none at all."""
    if any(getattr(run, axis) is None for run in runs):
        return []
    return [cost_to_reach(target, getattr(run, axis), run.values) for run in runs]


def _curve(runs: Sequence[Run], axis: str, middle: Callable[[list[Any]], Any]) -> list[dict[str, Any]]:
    """The `middle` of the seeds that came so far, up to where the first finished run ends."""
    spent = [getattr(run, axis) for run in runs]
    if any(each is None for each in spent):
        return []
    longest = max(spent, key=lambda each: each[-1])
    end = min((each[-1] for each, run in zip(spent, runs, strict=True) if run.finished), default=longest[-1])
    curve = []
    for at in [*longest[longest < end], end]:
        there = [np.interp(at, x, run.values) for x, run in zip(spent, runs, strict=True) if x[0] <= at <= x[-1]]
        if mean := middle(there):
            curve.append({"at": float(at), **mean})
    return curve
