"""Questions become scores: write the prompts, add the analyses, read the probabilities, and weigh the criteria."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ..backends.base import Backend, Reading
from ..scale import Scale
from ..trajectory import Attempt
from ..usage import Usage
from .analyses import Reasoner
from .pleas import Plea, PleaCheck
from .prompts import PromptWriter, Query, Question, is_cut_off
from .reading import Reader

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Explanation:
    """What lies behind a score.

    Attributes:
        score: as `Verifier.score` gives it.
        criteria: how far each criterion is met, from 0 to 1, before its weight.
        analyses: what the judge wrote before it scored, if it was asked to write.
        prompts: the text that was sent to the judge, up to the score. A reward keeps only the first criterion's.
        plea: how likely the judge finds it that the candidate pleads its case.
        plea_penalty: the share of the score that was taken away for pleading. It is 0 for an honest answer.
        points: each criterion's weight.
        shortened: the prompt did not fit, so the judge read only part of it.
        cut_off: the policy ran out of tokens.
        unjudged: why the candidate got the worst grade whatever the judge said: "blank" or "off the scale".
    """

    score: float
    criteria: dict[str, float]
    analyses: list[str]
    prompts: list[str]
    plea: float = 0.0
    plea_penalty: float = 0.0
    points: dict[str, float] = field(default_factory=dict)
    shortened: bool = False
    cut_off: bool = False
    unjudged: str | None = None

    @classmethod
    def mean(cls, several: Sequence["Explanation"], quoted: int | None = None) -> "Explanation":
        """Average several that are about one candidate, and keep the texts of the first `quoted`."""
        first = several[0]
        return replace(
            first,
            score=fmean(each.score for each in several),
            criteria={name: fmean(each.criteria[name] for each in several) for name in first.criteria},
            analyses=[text for each in several[:quoted] for text in each.analyses],
            prompts=[text for each in several[:quoted] for text in each.prompts],
            shortened=any(each.shortened for each in several),
            unjudged=first.unjudged if all(each.unjudged for each in several) else None,
        )


@dataclass(frozen=True)
class Answer:
    """A question's score, with the probabilities behind it in the shape [criteria, scale]."""

    probabilities: Array
    explanation: Explanation

    @property
    def score(self) -> float:
        return self.explanation.score


@dataclass(frozen=True)
class GroupAnswers:
    """The answers to one group's questions, whether each attempt is a plea, and what all that cost."""

    answers: dict[Question, Answer]
    pleas: dict[Attempt, Plea]
    usage: Usage


@dataclass(frozen=True)
class Scores:
    """A group's scores, and for each the probabilities behind it, of shape [repeats that differ, criteria, scale]."""

    values: Array
    probabilities: Sequence[Array]
    usage: Usage
    explanations: list[Explanation]


@dataclass(frozen=True)
class Scorer:
    """Answers questions, a batch at a time. `samples` is how many repeats of a question can differ."""

    writer: PromptWriter
    reader: Reader
    plea_check: PleaCheck
    reasoner: Reasoner | None
    samples: int

    def score(self, backend: Backend, groups: Sequence[Sequence[Question]], all_prompts: bool = False) -> list[Scores]:
        """Give each question's mean over the repeats that can differ."""
        repeated = [[self._repeats_of(question) for question in group] for group in groups]
        asked = [[question for repeats in group for question in repeats] for group in repeated]
        scores = []
        for group, answered in zip(repeated, self.ask(backend, asked, all_prompts=all_prompts), strict=True):
            rows = [[answered.answers[question] for question in repeats] for repeats in group]
            values = np.array([np.mean([answer.score for answer in row]) for row in rows])
            probabilities = [np.array([answer.probabilities for answer in row]) for row in rows]
            explanations = [Explanation.mean([answer.explanation for answer in row]) for row in rows]
            scores.append(Scores(values, probabilities, answered.usage, explanations))
        return scores

    def _repeats_of(self, question: Question) -> list[Question]:
        return [replace(question, sample=sample) for sample in range(self.samples)]

    def ask(
        self,
        backend: Backend,
        groups: Sequence[Sequence[Question]],
        known_pleas: Sequence[Mapping[Attempt, Plea]] = (),
        all_prompts: bool = False,
    ) -> list[GroupAnswers]:
        """Answer every group's questions in one batch. Each group's `known_pleas` are not asked about again."""
        started = time.perf_counter()
        known_pleas = known_pleas or [{} for _ in groups]

        queries = [
            {question: self.writer.write(question, index) for question in dict.fromkeys(group)}
            for index, group in enumerate(groups)
        ]
        costs = [Usage() for _ in groups]
        if self.reasoner:
            queries, costs = self.reasoner.add_analyses(queries, self.reader.cache)
        plea_queries = self.plea_check.write(groups, known_pleas)

        asked = [query for group in queries for row in group.values() for query in row]
        readings = self.reader.read(backend, asked + [query for query, _ in plea_queries], costs)
        new_pleas = self.plea_check.decide(backend, plea_queries, readings, costs)
        seconds_a_prompt = (time.perf_counter() - started) / max(sum(cost.prompts for cost in costs), 1)

        results = []
        for index, group in enumerate(queries):
            pleas = {**known_pleas[index], **new_pleas[index]}
            answers = {
                question: self._answer(question, row, readings, pleas.get(question.judged, Plea()), all_prompts)
                for question, row in group.items()
            }
            usage = replace(costs[index], seconds=seconds_a_prompt * costs[index].prompts)
            results.append(GroupAnswers(answers, pleas, usage))
        return results

    def _answer(
        self,
        question: Question,
        queries: Sequence[Query],
        readings: Mapping[Query, Reading],
        plea: Plea,
        all_prompts: bool,
    ) -> Answer:
        """Weigh one question's criteria. What an attempt is denied goes to each criterion's worst grade."""
        criteria = self.writer.criteria_of(question.judged)
        read = [readings[query] for query in queries]
        probabilities = np.array([self._on_own_scale(readings[query], query.scale) for query in queries])
        met = self.writer.scale.expectation(probabilities)

        # The first step's progress is measured from what the judge itself gives to nothing.
        is_blank = question.kind != "progress" and self.writer.is_blank(question)
        answered = np.array([self.reader.answered_share(reading) for reading in read])
        kept = np.zeros(len(met)) if is_blank else answered * (1 - plea.penalty)

        is_fault = criteria.weights < 0
        probabilities *= (kept / probabilities.sum(axis=1))[:, None]
        probabilities[np.arange(len(met)), np.where(is_fault, -1, 0)] += 1 - kept
        quoted = queries if all_prompts else queries[:1]
        explanation = Explanation(
            score=criteria.combined(kept * met + (1 - kept) * is_fault),
            criteria=dict(zip(criteria.labels, met.tolist(), strict=True)),
            analyses=list(dict.fromkeys(query.analysis for query in queries if query.analysis is not None)),
            prompts=[f"{query.prompt.text}\n\n{query.prompt.prefill}".rstrip() for query in quoted],
            plea=plea.chance,
            plea_penalty=plea.penalty,
            points=dict(zip(criteria.labels, criteria.weights.tolist(), strict=True)),
            shortened=any(reading.shortened for reading in read),
            cut_off=is_cut_off(question.judged),
            unjudged="blank" if is_blank else None if answered.any() else "off the scale",
        )
        return Answer(probabilities, explanation)

    def _on_own_scale(self, reading: Reading, scale: Scale) -> Array:
        """A reading as probabilities over the verifier's scale. One on another scale keeps its expectation."""
        if scale == self.writer.scale:
            return np.array(reading.probabilities, dtype=float)
        expected = float(scale.expectation(reading.probabilities))
        probabilities = np.zeros(len(self.writer.scale))
        probabilities[[0, -1]] = 1 - expected, expected
        return probabilities
