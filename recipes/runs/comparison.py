"""Measures how fast each arm of a study learns, and gives a verdict. The result is plain JSON."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from llmv_rl.files import number

from .arms import Arm, arms_of, models_used
from .curves import Run, read_runs
from .statistics import (
    Array,
    Cost,
    Estimate,
    Improvement,
    MeanCost,
    cost_to_reach,
    improvement,
    interquartile_mean,
    mean_cost,
    mean_over_seeds,
    speed_up,
)

FORMAT_VERSION = 1
PAPER_TARGETS = (0.2, 0.4, 0.6)
# DSRL ends when an episode ends, so runs of equal length differ by up to this factor.
SAME_LENGTH = 1.05
MANY_SEEDS = 1000

Axis = Literal["samples", "seconds"]
AXES: tuple[Axis, ...] = ("samples", "seconds")


class Point(Estimate):
    at: float


class TargetFigures(TypedDict):
    target: float
    reached: int
    seeds_not_reached: list[int]
    samples: MeanCost | None
    samples_ratio: Estimate | None
    seconds: MeanCost | None
    seconds_ratio: Estimate | None


class ArmFigures(TypedDict):
    label: str
    placebo: bool
    seeds: int
    runs: list[dict[str, Any]]
    final: Estimate | None
    final_iqm: Estimate | None
    verifier_time_share: float | None
    targets: list[TargetFigures]
    curves: dict[Axis, list[Point]]
    iqm_curves: dict[Axis, list[Point]]
    area: Estimate | None
    improvement: Improvement | None


class Report(TypedDict):
    """What `llmv report --json` prints. The baseline is the first of `arms`."""

    format_version: int
    metric: str
    unit: str
    models: dict[str, list[str]]
    baseline: str
    arms: dict[str, ArmFigures]
    area_up_to: float
    stop_at: float | None
    verdict: str
    notes: list[str]


@dataclass(frozen=True, eq=False)
class Curve:
    """A run's values along one axis. It is known up to `end`, which is infinite if it is held at its last value."""

    spent: Array
    values: Array
    end: float
    finished: bool


def compare_runs(
    paths: Iterable[Path],
    targets: Sequence[float] = PAPER_TARGETS,
    metric: str | None = None,
    baseline: str | None = None,
    ignored: Collection[str] = (),
    names: Mapping[str, str] | None = None,
) -> Report:
    """Compare the runs in these folders and archives. The other arguments are those of `llmv report`."""
    notes: list[str] = []
    arms = arms_of(read_runs(paths, metric, notes), baseline, ignored, names or {}, notes)
    control = arms[0]
    runs = [run for arm in arms for run in arm.runs]

    stop_at = _stop_at(runs)
    end = _common_end([_curve(run, "samples", stop_at) for run in runs], among_unfinished=min)
    _note_lengths(runs, stop_at, notes)
    areas = {arm: _areas(arm, stop_at, end) for arm in arms}
    is_rate = all(run.values.min() >= 0 and run.values.max() <= 1 for run in runs)
    mean = partial(mean_over_seeds, is_rate=is_rate)

    figures: dict[str, ArmFigures] = {}
    for arm in arms:
        finals = [run.values[-1] for run in arm.runs if run.finished and stop_at is None]
        baseline_runs = [] if arm is control else control.runs
        figures[arm.key] = {
            "label": arm.label,
            "placebo": arm.is_placebo,
            "seeds": len(arm.runs),
            "runs": [{"folder": str(run.folder), "seed": run.seed, "finished": run.finished} for run in arm.runs],
            "final": mean(finals),
            "final_iqm": interquartile_mean(finals),
            "verifier_time_share": _verifier_time_share(arm.runs),
            "targets": [_target_figures(target, arm.runs, baseline_runs) for target in sorted(set(targets))],
            "curves": {axis: _average_curve(arm, axis, stop_at, mean) for axis in AXES},
            "iqm_curves": {axis: _average_curve(arm, axis, stop_at, interquartile_mean) for axis in AXES},
            "area": interquartile_mean(areas[arm]),
            "improvement": None if arm is control else improvement(areas[arm], areas[control]),
        }
    return {
        "format_version": FORMAT_VERSION,
        "metric": runs[0].metric,
        "unit": runs[0].unit,
        "models": models_used(runs),
        "baseline": control.key,
        "arms": figures,
        "area_up_to": end,
        "stop_at": stop_at,
        "verdict": _verdict(areas, control),
        "notes": notes,
    }


# Curves and areas


def _stop_at(runs: Sequence[Run]) -> float | None:
    """Return the lowest `--stop-at` that ended one of these runs, if any did."""
    goals = []
    for run in runs:
        goal = number(run.settings.get("stop_at"))
        if goal is not None and run.finished and run.metric == "eval/accuracy" and run.values[-1] >= goal:
            goals.append(goal)
    return min(goals, default=None)


def _curve(run: Run, axis: Axis, stop_at: float | None) -> Curve:
    """Return a run's curve, held at `stop_at` from its first crossing on.

    Runs that stop there end sooner the better they are, and overshoot by chance. Held, they compare with slower runs.
    """
    spent = getattr(run, axis)
    if stop_at is None or run.values.max() < stop_at:
        return Curve(spent, run.values, spent[-1], run.finished)
    crossing = cost_to_reach(stop_at, spent, run.values).spent
    before = spent < crossing
    return Curve(np.append(spent[before], crossing), np.append(run.values[before], stop_at), math.inf, finished=True)


def _common_end(curves: Sequence[Curve], among_unfinished: Callable[[list[float]], float]) -> float:
    """Return how far the curves compare: to the end of the shortest finished one, or to the last that is held."""
    finished = [curve for curve in curves if curve.finished]
    if not finished:
        return float(among_unfinished([curve.end for curve in curves]))
    last_point = max(curve.spent[-1] for curve in curves)
    return float(min(last_point, *(curve.end for curve in finished)))


def _note_lengths(runs: Sequence[Run], stop_at: float | None, notes: list[str]) -> None:
    ends = [run.samples[-1] for run in runs if run.finished]
    if stop_at is None and ends and max(ends) > min(ends) * SAME_LENGTH:
        unit = runs[0].unit
        notes.append(f"runs end after {min(ends):,.0f} to {max(ends):,.0f} {unit}, so final values do not compare")


def _areas(arm: Arm, stop_at: float | None, end: float) -> Array:
    """Return each run's mean value up to `end`: the area under its curve over the width. Shorter runs have none."""
    areas = []
    for run in arm.runs:
        curve = _curve(run, "samples", stop_at)
        if curve.spent[0] < end <= curve.end:
            spent = np.append(curve.spent[curve.spent < end], end)
            values = np.interp(spent, curve.spent, curve.values)
            areas.append(np.average((values[1:] + values[:-1]) / 2, weights=np.diff(spent)))
    return np.array(areas)


def _average_curve(
    arm: Arm, axis: Axis, stop_at: float | None, average: Callable[[list[float]], Estimate | None]
) -> list[Point]:
    """Average the seeds that came so far, at each of the longest one's evaluations."""
    if any(getattr(run, axis) is None for run in arm.runs):
        return []
    curves = [_curve(run, axis, stop_at) for run in arm.runs]
    longest = max(curves, key=lambda curve: curve.spent[-1]).spent
    end = _common_end(curves, among_unfinished=max)
    points: list[Point] = []
    for at in [*longest[longest < end], end]:
        values = [np.interp(at, curve.spent, curve.values) for curve in curves if curve.spent[0] <= at <= curve.end]
        if estimate := average(values):
            points.append({"at": float(at), **estimate})
    return points


# Costs


def _verifier_time_share(runs: Sequence[Run]) -> float | None:
    totals = [run.seconds[-1] for run in runs if run.seconds is not None]
    if len(totals) < len(runs) or not any(totals):
        return None
    return float(sum(run.verifier_seconds for run in runs) / sum(totals))


def _target_figures(target: float, runs: Sequence[Run], baseline: Sequence[Run]) -> TargetFigures:
    def cost_and_speed_up(axis: Axis) -> tuple[MeanCost | None, Estimate | None]:
        costs, baseline_costs = _costs(target, runs, axis), _costs(target, baseline, axis)
        if not costs:
            return None, None
        return mean_cost(costs), speed_up(baseline_costs, costs) if baseline_costs else None

    missed = [run.seed for run in runs if run.values.max() < target]
    samples, samples_ratio = cost_and_speed_up("samples")
    seconds, seconds_ratio = cost_and_speed_up("seconds")
    return {
        "target": target,
        "reached": len(runs) - len(missed),
        "seeds_not_reached": missed,
        "samples": samples,
        "samples_ratio": samples_ratio,
        "seconds": seconds,
        "seconds_ratio": seconds_ratio,
    }


def _costs(target: float, runs: Sequence[Run], axis: Axis) -> list[Cost]:
    """Return a cost for every seed, or none at all."""
    if any(getattr(run, axis) is None for run in runs):
        return []
    return [cost_to_reach(target, getattr(run, axis), run.values) for run in runs]


# The verdict


def _verdict(areas: Mapping[Arm, Array], baseline: Arm) -> str:
    """Set the arm with the most area against the baseline and against each placebo."""
    middles = {arm: middle["value"] for arm in areas if (middle := interquartile_mean(areas[arm]))}
    others = [arm for arm in middles if arm is not baseline]
    if baseline not in middles or not others:
        return "There is none, because that needs the learning curves of a baseline and of another arm."
    candidates = [arm for arm in others if not arm.is_placebo] or others
    best = max(candidates, key=lambda arm: middles[arm])
    placebos = [arm for arm in others if arm.is_placebo and arm is not best]

    subject = f"{best.label}, the best of {len(candidates)} arms," if len(candidates) > 1 else best.label
    sentence = f"{subject} {_standing(best, baseline, placebos, areas)}."
    too_short = sum(len(arm.runs) - len(areas[arm]) for arm in (best, baseline, *placebos))
    if too_short:
        sentence += f" That leaves out the runs that stopped early ({too_short}), which may be the worst."
    return sentence


def _standing(best: Arm, baseline: Arm, placebos: Sequence[Arm], areas: Mapping[Arm, Array]) -> str:
    faster = f"learns faster than {baseline.label}"
    for control in (baseline, *placebos):
        chance = improvement(areas[best], areas[control])
        assert chance is not None
        if not chance["decided"]:
            opening = "" if control is baseline else f"{faster}, but "
            return f"{opening}cannot yet be told from {control.label}; {seeds_needed(chance)}"
        if chance["value"] < 0.5:
            opening = "learns" if control is baseline else f"{faster}, but"
            return f"{opening} more slowly than {control.label}"
    return f"{faster} and than every placebo" if placebos else f"{faster}, but no placebo shows why"


def seeds_needed(chance: Improvement) -> str:
    """Say how many more seeds should settle an undecided comparison."""
    more = chance["more_seeds"]
    if more is None or more > MANY_SEEDS:
        return "so far they are too close to say how many seeds would tell"
    return f"about {more} more {'seed' if more == 1 else 'seeds'} of each should tell"
