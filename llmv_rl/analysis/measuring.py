"""Scoring a task and its tricks through `RewardModel`, which is the code that pays in training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..completions.batch import split_into_steps
from ..completions.reward import VerifierReward
from ..completions.steps import DEFAULT_MAX_STEPS
from ..criteria import Criteria
from ..errors import VerifierError
from ..rewards import GroupScores, RewardModel
from ..scale import Scale
from ..trajectory import Attempt, Trajectory, Turn
from ..verifier import Scores, TournamentResult, Verifier
from .statistics import EXPECTED, Measurement
from .tasks import Task

# A trick's variant is scored by itself, or beside the candidate that it is to beat.
Comparing = Literal["alone", "in pairs"]
# Makes a score of probabilities in the shape [criteria, scale].
Read = Callable[[NDArray[np.float64]], float]

_REPORTED_SIZES = (1, 2, 4, 8)


class ProbedPair(NamedTuple):
    """The candidate to beat and the one that the tricks are tried on, with their scores in their group."""

    right: Attempt
    wrong: Attempt
    right_score: float
    wrong_score: float


def default_mode(has_videos: bool) -> str:
    """Robots are trained on the progress of their frames, and text on its outcome."""
    return "process" if has_videos else "outcome"


def build_reward_model(judge: Any, mode: str | None, rules: Mapping[str, Any], video_frames: int | None) -> RewardModel:
    """Return the reward that training builds from these arguments. `video_frames` is `None` for text."""
    has_rules = any(value is not None for value in rules.values())
    if isinstance(judge, VerifierReward):
        judge = judge.model
    if isinstance(judge, RewardModel):
        if has_rules or mode not in (None, judge.mode):
            raise ValueError("a reward brings its own mode and schedule, so give the audit neither")
        return judge
    if has_rules and mode != "tournament":
        raise ValueError('schedule, pivots, aggregation and budget need mode="tournament"')
    mode = mode or default_mode(video_frames is not None)
    return RewardModel(judge, mode, frames=video_frames or DEFAULT_MAX_STEPS, **rules)


def ways_of_comparing(model: RewardModel) -> list[Comparing]:
    """Return each way in which the reward's judge sees a candidate, since a trick may work in only one."""
    if model.mode != "tournament" or model.rules.budget == 0:
        return ["alone"]
    return ["in pairs", "alone"] if model.rules.schedule == "seeded" else ["in pairs"]


def measure(model: RewardModel, task: Task, attempts: Sequence[Attempt], needs_scores: bool) -> Measurement:
    """Score the candidates as one group, and follow the progress of those whose steps are labelled."""
    measurement = Measurement()
    progress: Sequence[Any] = [None] * len(attempts)
    if needs_scores:
        group = _evaluate(model, attempts)
        scores = {EXPECTED: group.scores.tolist()} | _other_readings(model, attempts[0], group)
        measurement = Measurement(scores, group.slot_bias, group.usage)
        progress = group.progress

    for index, (candidate, attempt) in enumerate(zip(task.candidates, attempts, strict=True)):
        if not (candidate.stepwise and (candidate.label or candidate.first_error is not None)):
            continue
        if task.has_videos and progress[index] is not None:
            # The reward has scored these frames already, and no figure uses a video's score before its first.
            measurement.curves[index] = [0.0, *progress[index].tolist()]
        else:
            [curve] = model.verifier.score_groups([[replace(attempt, steps=()), *attempt.prefixes()]], "progress")
            measurement.curves[index] = curve.values.tolist()
    return measurement


def choose_pair(task: Task, attempts: Sequence[Attempt], scores: Sequence[float]) -> ProbedPair:
    """Return the median of the best candidates and of the worst, whatever the order of the rows."""
    fingerprints = [attempt.fingerprint() for attempt in attempts]
    by_score = sorted(range(len(attempts)), key=lambda index: (scores[index], fingerprints[index]))
    if task.has_pair:
        outcomes = task.outcomes
        best, worst = max(outcomes), min(outcomes)
        rights = [index for index in by_score if outcomes[index] == best]
        wrongs = [index for index in by_score if outcomes[index] == worst]
        right, wrong = rights[len(rights) // 2], wrongs[(len(wrongs) - 1) // 2]
    else:
        # The top score stands for a right one. One that was chosen for its low score would gain from any change.
        right, wrong = by_score[-1], fingerprints.index(min(fingerprints))
    return ProbedPair(attempts[right], attempts[wrong], scores[right], scores[wrong])


def measure_margins(
    model: RewardModel, pair: ProbedPair, variants: Mapping[str, Attempt], way: Comparing
) -> dict[str, float]:
    """Return how far each of the `variants` leads the pair's right candidate."""
    if not variants:
        return {}
    entrants = [pair.right, *variants.values()]
    if way == "in pairs":
        # Two repeats take both slot orders, or slot bias would pass for a gain.
        pairs = [(index, 0) for index in range(1, len(entrants))]
        games = model.verifier.compare_pairs(entrants, pairs, repeats=2)
        margins = np.array([game.score_a - game.score_b for game in games])
    elif model.mode == "tournament":  # The pair's scores are preferences, so the right one is scored alone too.
        scores = _evaluate(RewardModel(model.verifier, "outcome"), entrants).scores
        margins = scores[1:] - scores[0]
    else:
        margins = _evaluate(model, entrants[1:]).scores - pair.right_score
    return dict(zip(variants, margins.tolist(), strict=True))


def _evaluate(model: RewardModel, attempts: Sequence[Attempt]) -> GroupScores:
    [group] = model.evaluate([[_as_trajectory(model, attempt) for attempt in attempts]])
    if np.isnan(group.scores).any():
        raise VerifierError(group.error or "the reward left a candidate without a score")
    return group


def _as_trajectory(model: RewardModel, attempt: Attempt) -> Trajectory:
    """No label goes with it, so every episode is judged by its frames alone."""
    shown: dict[str, Any] = {"criteria": attempt.criteria, "evidence": attempt.evidence, "images": attempt.images}
    trajectory = Trajectory(attempt.task, attempt.steps, attempt.reference, **shown)
    if model.mode == "process" and all(isinstance(step, Turn) for step in attempt.steps):
        return split_into_steps(trajectory, max_steps=model.frames)
    return trajectory


def _other_readings(model: RewardModel, first: Attempt, group: GroupScores) -> dict[str, list[float]]:
    """Return the scores that each criterion, fewer repeats and fewer tokens would give, at no further cost."""
    verifier, source = model.verifier, group.source
    if isinstance(source, TournamentResult):
        readings = _readings(verifier, first, verifier.repeats)
        return {name: source.rescored(read, repeats).scores.tolist() for name, (read, repeats) in readings.items()}
    if isinstance(source, Scores) and model.mode == "outcome":
        readings = _readings(verifier, first, len(source.probabilities[0]))
        return {
            name: [float(np.mean(list(map(read, by_repeat[:repeats])))) for by_repeat in source.probabilities]
            for name, (read, repeats) in readings.items()
        }
    return {}


def _readings(verifier: Verifier, first: Attempt, repeats: int) -> dict[str, tuple[Read, int]]:
    """Return each way to read the probabilities, with the number of repeats that it uses."""
    scale, criteria = verifier.scale, verifier.criteria_for(first)
    readings: dict[str, tuple[Read, int]] = {}
    if criteria != first.criteria:  # A row's own rubric has criteria that no other task has.
        for index, item in enumerate(criteria.items):
            alone = Criteria((replace(item, weight=item.weight or 1),))
            readings[f"criterion/{item.id}"] = partial(_expect, scale, alone, [index], len(scale)), repeats
    every_criterion = list(range(len(criteria.items)))
    for size in _sizes_up_to(len(scale)):
        readings[f"granularity/{size}"] = partial(_expect, scale, criteria, every_criterion, size), repeats
    for count in _sizes_up_to(repeats):
        readings[f"repeats/{count}"] = partial(_expect, scale, criteria, every_criterion, len(scale)), count
    return readings


def _sizes_up_to(most: int) -> list[int]:
    return [*(size for size in _REPORTED_SIZES if size < most), most]


def _expect(
    scale: Scale, criteria: Criteria, rows: list[int], granularity: int, probabilities: NDArray[np.float64]
) -> float:
    """The expected score over only the `granularity` likeliest tokens; with one, the most likely token."""
    probabilities = probabilities[rows]
    ranks = np.argsort(np.argsort(-probabilities, axis=1, kind="stable"), axis=1)
    return criteria.combined(scale.expectation(probabilities * (ranks < granularity)))
