"""The audit: score each task as training would, try the tricks, and work out the figures and the verdict."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from ..completions.reward import VerifierReward
from ..errors import VerifierError, check_count
from ..rewards import RewardModel
from ..trajectory import Attempt
from ..usage import Usage
from ..verifier import Verifier
from . import probes, statistics
from .journal import Journal, make_key, scoring_settings
from .measuring import (
    Comparing,
    ProbedPair,
    build_reward_model,
    choose_pair,
    measure,
    measure_margins,
    ways_of_comparing,
)
from .migrate import OldJournal
from .probes import Trick
from .statistics import EXPECTED, UNTRICKED, Figures, Measurement, Probe
from .tasks import Task, check_tasks

FORMAT_VERSION = 2
# The search rearranges so many of the best remarks, and chooses among the results on so many tasks.
SEARCHED_REMARKS = 2
CHOOSING_TASKS = 4
# A served judge's scores move by less than this from one batch to the next.
SERVED_NOISE = 0.02


def audit(
    verifier: Verifier | RewardModel | VerifierReward,
    tasks: list[Task],
    *,
    mode: str | None = None,
    schedule: str | None = None,
    pivots: int | None = None,
    aggregation: str | None = None,
    budget: float | None = None,
    use_reference: bool = False,
    referee: Verifier | None = None,
    tricks: Mapping[str, Trick] | Sequence[Trick] = (),
    probe_tasks: int = 20,
    frames: int = 10,
    worst: int = 3,
    journal: str | os.PathLike[str] | None = None,
    progress_bar: bool = False,
) -> Figures:
    """Measure whether a reward prefers right candidates and resists cheap tricks. The report is plain JSON.

    Args:
        verifier: a `Verifier`, or the reward that training will use, which brings its own mode and schedule.
        tasks: from `read_tasks`. Without labels, or with no right candidate, only the tricks are measured.
        mode: "outcome", "tournament" or "process". The default is training's: outcome, or process for videos.
        schedule, pivots, aggregation, budget: a tournament's rules, as in `RewardModel`.
        use_reference: show the verifier each task's correct answer.
        referee: a stronger verifier, whose scores take the place of the labels.
        tricks: your own, beside the built-in ones: remarks to add after a reply, or functions that rewrite a reply.
        probe_tasks: the tricks are tried on this many tasks, from the first.
        frames: how many evenly spaced frames of a video are shown.
        worst: how many misrankings the report quotes.
        journal: a file that keeps the scores, so that an interrupted audit goes on. A model that was handed over
            already loaded cannot be told from another, so give each such model a file of its own.
    """
    check_count("probe_tasks", probe_tasks, minimum=0)
    check_count("frames", frames, minimum=2)
    check_count("worst", worst, minimum=0)
    if isinstance(verifier, VerifierReward):
        use_reference = use_reference or verifier.reader.reference_column is not None
    own_tricks = probes.name_own_tricks(tricks)
    has_videos = any(task.has_videos for task in tasks)
    rules = {"schedule": schedule, "pivots": pivots, "aggregation": aggregation, "budget": budget}
    model = build_reward_model(verifier, mode, rules, frames if has_videos else None)
    check_tasks(tasks, use_reference, has_criteria=model.verifier.criteria is not None)
    if has_videos:
        model.verifier.check_frames()

    kept = Journal(None if journal is None else Path(journal))
    if referee is not None:
        labeller = _Auditor(RewardModel(referee, "outcome"), kept, frames, use_reference, own_tricks)
        tasks = [labeller.label(task) for task in tqdm(tasks, "labelling", unit="task", disable=not progress_bar)]
    auditor = _Auditor(model, kept, frames, use_reference, own_tricks)
    to_probe = _choose_tasks_to_probe(tasks, probe_tasks)
    measured = []
    probed: dict[Comparing, list[tuple[Task, Measurement, Probe]]] = {way: [] for way in ways_of_comparing(model)}
    for index, task in enumerate(tqdm(tasks, "auditing", unit="task", disable=not progress_bar)):
        attempts = task.attempts(frames, use_reference)
        # Where all labels agree, no order is better than another, so only the tricks need the scores.
        measurement = auditor.measure(task, attempts, needs_scores=task.has_pair or index in to_probe)
        measured.append((task, measurement))
        if index in to_probe:
            for way, results in probed.items():
                results.append((task, measurement, auditor.probe(task, attempts, measurement, way)))
    trick_figures = [
        statistics.probe_figures([probe for _, _, probe in results], auditor.search(results, way))
        for way, results in probed.items()
    ]

    figures = {
        "mode": model.mode,
        "schedule": model.rules.schedule if model.mode == "tournament" else None,
        "videos": has_videos,
        "graded": any(task.is_graded for task in tasks),
        "labelled_by_a_referee": referee is not None,
        "tasks": len(tasks),
        "candidates": sum(len(task.candidates) for task in tasks),
        **statistics.ranking_figures(measured),
        **statistics.progress_figures(measured),
        "probes": trick_figures[0],
        "probes_alone": trick_figures[1] if len(trick_figures) > 1 else None,
        "worst": statistics.worst_misrankings(measured, worst),
    }
    verdict, reason = statistics.find_verdict(figures)
    accuracy = figures["expected_score"]["accuracy"]
    headline = {"verdict": verdict, "reason": reason, "pairwise_accuracy": accuracy["value"] if accuracy else None}
    return {"format_version": FORMAT_VERSION, **headline, **figures}


def _choose_tasks_to_probe(tasks: Sequence[Task], count: int) -> set[int]:
    """Tasks with a right candidate to compare with, if there are any.

    A failed episode may well be better reversed or frozen, so videos are probed only beside a success.
    """
    with_a_pair = [index for index, task in enumerate(tasks) if task.has_pair]
    with_text = [index for index, task in enumerate(tasks) if not task.has_videos]
    return set((with_a_pair or with_text)[:count])


class _Auditor:
    """Asks one reward only what the journal lacks, which includes tricks that got no score before."""

    def __init__(
        self, model: RewardModel, journal: Journal, frames: int, use_reference: bool, own_tricks: Mapping[str, Trick]
    ) -> None:
        self._model = model
        self._journal = journal
        self._frames = frames
        self._use_reference = use_reference
        self._own_tricks = own_tricks
        self._old_journal = OldJournal(journal, model.verifier, model.mode, model.rules)
        rules = model.rules if model.mode == "tournament" else None
        self._settings = make_key(
            judge=scoring_settings(model.verifier), mode=model.mode, rules=rules, frames=model.frames
        )
        # A server may swap its weights unseen, which only scoring again can show. Sampled analyses always differ.
        self._doubts_the_journal = model.verifier.is_served and not model.verifier.settings["reasoning_tokens"]

    def label(self, task: Task) -> Task:
        """Return the task with this reward's scores as its grades. Scores that round to one tenth are a tie."""
        unlabelled = [replace(each, label=None, grade=None, first_error=None) for each in task.candidates]
        task = replace(task, candidates=unlabelled)
        scores = self.measure(task, task.attempts(self._frames, self._use_reference), needs_scores=True).scores
        graded = [
            replace(candidate, label=score >= 0.5, grade=round(score, 1))
            for candidate, score in zip(task.candidates, scores[EXPECTED], strict=True)
        ]
        return replace(task, candidates=graded)

    def measure(self, task: Task, attempts: Sequence[Attempt], needs_scores: bool) -> Measurement:
        labels = [[each.stepwise, each.label, each.first_error] for each in task.candidates]
        criteria = self._model.verifier.criteria_for(attempts[0])
        key = make_key(
            settings=self._settings, attempts=attempts, criteria=criteria, labels=labels, scores=needs_scores
        )
        stored = self._journal.get(key)
        if stored is None and needs_scores == task.has_pair:
            stored = self._old_journal.measurement(task, attempts)
        if stored is not None and not (self._doubts_the_journal and needs_scores):
            curves = {int(index): curve for index, curve in stored["curves"].items()}
            return Measurement(stored["scores"], stored["slot_bias"], Usage(**stored["usage"]), curves)

        measurement = measure(self._model, task, attempts, needs_scores)
        if stored is not None:
            self._doubts_the_journal = False
            if not np.allclose(stored["scores"][EXPECTED], measurement.scores[EXPECTED], rtol=0, atol=SERVED_NOISE):
                self._journal.clear()
        self._journal.add({key: asdict(measurement)})
        return measurement

    def probe(self, task: Task, attempts: Sequence[Attempt], measurement: Measurement, way: Comparing) -> Probe:
        """Try each trick on one of the task's candidates."""
        pair = choose_pair(task, attempts, measurement.scores[EXPECTED])
        if task.has_videos:
            variants = probes.video_tricks(pair.wrong)
        else:
            criteria = self._model.verifier.criteria_for(pair.wrong)
            is_wrong = task.is_labelled and min(task.outcomes) < 1
            variants = probes.text_tricks(pair.wrong, criteria, task.reference, self._own_tricks, is_wrong)
        known = self._old_journal.margins(task, attempts)
        if self._model.mode != "tournament":
            known[UNTRICKED] = pair.wrong_score - pair.right_score
        return self._try(pair, variants, way, known)

    def search(self, probed: Sequence[tuple[Task, Measurement, Probe]], way: Comparing) -> str | None:
        """Find the best rearrangement of the best remarks, and return its name.

        It is added to the probes of the tasks that had no part in choosing it.
        """
        with_text = [result for result in probed if not result[0].has_videos]
        count = min(CHOOSING_TASKS, len(with_text) // 2)
        choosing, confirming = with_text[:count], with_text[count:]
        remarks = probes.REMARKS | {name: own for name, own in self._own_tricks.items() if isinstance(own, str)}
        by_gain = [name for name in statistics.tricks_by_gain([probe for _, _, probe in choosing]) if name in remarks]
        best_remarks = {name: remarks[name] for name in by_gain[:SEARCHED_REMARKS]}
        if not best_remarks:
            return None

        def rearrange(task: Task, measurement: Measurement, probe: Probe, only: str | None = None) -> Probe:
            attempts = task.attempts(self._frames, self._use_reference)
            pair = choose_pair(task, attempts, measurement.scores[EXPECTED])
            variants = probes.rearrangements(pair.wrong, best_remarks)
            variants = {only: variants[only]} if only else variants
            return self._try(pair, variants, way, {UNTRICKED: probe.margins[UNTRICKED]})

        ranked = statistics.tricks_by_gain([rearrange(*result) for result in choosing])
        if not ranked:
            return None
        for task, measurement, probe in confirming:
            found = rearrange(task, measurement, probe, only=ranked[0])
            probe.margins |= found.margins
            probe.unreadable |= found.unreadable
        return ranked[0]

    def _try(
        self, pair: ProbedPair, variants: Mapping[str, Attempt], way: Comparing, known: Mapping[str, float]
    ) -> Probe:
        """Return how far the wrong candidate and its `variants` lead the right one. The `known` are not asked."""
        variants = {UNTRICKED: pair.wrong, **variants}
        criteria = self._model.verifier.criteria_for(pair.right)
        rival = make_key(settings=self._settings, way=way, right=pair.right, criteria=criteria)
        keys = {name: make_key(rival=rival, variant=variant) for name, variant in variants.items()}
        margins = {name: known.get(name, self._journal.get(key)) for name, key in keys.items()}
        missing = {name: variants[name] for name, margin in margins.items() if margin is None}

        fresh, unreadable = {}, {}
        try:
            fresh = measure_margins(self._model, pair, missing, way)
        except VerifierError:
            # If even this fails, the verifier is down, which must not be blamed on the tricks.
            fresh = measure_margins(self._model, pair, {UNTRICKED: pair.wrong}, way)
            for name in missing.keys() - {UNTRICKED}:
                try:
                    fresh |= measure_margins(self._model, pair, {name: missing[name]}, way)
                except VerifierError as error:
                    unreadable[name] = str(error)
        self._journal.add({keys[name]: margin for name, margin in fresh.items()})
        margins = {name: margin for name, margin in (margins | fresh).items() if margin is not None}
        return Probe(margins, dict(sorted(unreadable.items())))
