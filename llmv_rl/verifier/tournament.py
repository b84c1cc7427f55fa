"""Playing a tournament: its rounds become questions, and their scores a ranking."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ..backends.base import Backend, sessions
from ..trajectory import Attempt
from ..usage import Usage
from .pleas import Plea
from .prompts import Question
from .ratings import Array, Comparison, mean_wins
from .schedules import BUDGETS, Pair, TournamentRules
from .scoring import Answer, Explanation, Scorer

MAX_TOURNAMENT_SIZE = 1024
MAX_ROUND_ROBIN_SIZE = 128


@dataclass(frozen=True)
class Ranking:
    """`scores` has one preference in (0, 1) a candidate; `best` is the winner."""

    scores: Array
    best: int
    comparisons: tuple[Comparison, ...]


class Repeat(NamedTuple):
    """Odd repeats swap a pair's slots. Without an analysis to sample, nothing else can make a repeat differ."""

    swapped: int
    sample: int


class Tournament:
    """The games among one group's distinct entrants. A question is paid for once, however often it is scheduled."""

    def __init__(self, entrants: Sequence[Attempt], repeats: int, reasoning: bool) -> None:
        self.entrants = entrants
        self.comparisons: list[Comparison] = []
        self.first_round: Sequence[Pair] = ()
        self.answers: dict[Question, Answer] = {}
        self.pleas: dict[Attempt, Plea] = {}
        self.usage = Usage()
        self._reasoning = reasoning
        self._samples = repeats if reasoning else 1
        counts = Counter(Repeat(number % 2, number // 2 if reasoning else 0) for number in range(repeats))
        self._shares = {repeat: count / repeats for repeat, count in counts.items()}

    def seeding_questions(self) -> list[list[Question]]:
        """For each entrant, the questions about it alone."""
        samples = range(self._samples)
        return [[Question("pointwise", (entrant,), sample=sample) for sample in samples] for entrant in self.entrants]

    def new_questions(self, pairs: Sequence[Pair]) -> list[Question]:
        questions = [question for repeat in self._shares for pair in pairs for question in self._ask(pair, repeat)]
        return [question for question in questions if question not in self.answers]

    def record(self, pairs: Sequence[Pair]) -> None:
        """Add a round whose questions have been answered."""
        self.first_round = self.first_round or pairs
        for pair in pairs:
            scores = np.array([self._scores(pair, repeat) for repeat in self._shares])
            # As an offset from the first repeat, so that equal repeats give exactly their value.
            mean = scores[0] + np.dot(list(self._shares.values()), scores - scores[0])
            self.comparisons.append(Comparison(*pair, *mean.tolist()))

    def seeds(self) -> Array:
        """Each entrant's score by itself, or zeros if that was not asked."""
        rows = self.seeding_questions()
        if rows[0][0] not in self.answers:
            return np.zeros(len(rows))
        return np.array([np.mean([self.answers[question].score for question in row]) for row in rows])

    def slot_bias(self) -> float:
        """The mean lead of slot A in the first round, in which neither slot has the better entrants."""
        unswapped = [repeat for repeat in self._shares if not repeat.swapped]
        scores = np.array([self._scores(pair, repeat) for pair in self.first_round for repeat in unswapped])
        return float(np.mean(scores[:, 0] - scores[:, 1]))

    def explanations(self) -> list[Explanation | None]:
        """Each entrant's mean over all that was asked about it, with the texts of the first question."""
        found: dict[Attempt, list[Explanation]] = {entrant: [] for entrant in self.entrants}
        for question, answer in self.answers.items():
            found[question.judged].append(answer.explanation)
        return [Explanation.mean(several, quoted=1) if several else None for several in found.values()]

    def rescored(self, read: Callable[[Array], float], repeats: int) -> "Tournament":
        """The same games, with each score read anew from its probabilities, and with only the first `repeats`."""
        again = Tournament(self.entrants, repeats, self._reasoning)
        for question, answer in self.answers.items():
            explanation = replace(answer.explanation, score=read(answer.probabilities))
            again.answers[question] = Answer(answer.probabilities, explanation)
        again.first_round = self.first_round
        again.record([(game.a, game.b) for game in self.comparisons])
        return again

    def _ask(self, pair: Pair, repeat: Repeat) -> list[Question]:
        """The questions for the two scores of `pair`, in its order."""
        a, b = self.entrants[pair[0]], self.entrants[pair[1]]
        seated, slots = ((b, a), (1, 0)) if repeat.swapped else ((a, b), (0, 1))
        return [Question("pairwise", seated, slot, repeat.sample) for slot in slots]

    def _scores(self, pair: Pair, repeat: Repeat) -> list[float]:
        return [self.answers[question].score for question in self._ask(pair, repeat)]


@dataclass(frozen=True)
class TournamentResult:
    """`level` is the mean raw score; it and `slot_bias` are `None` when there was nothing to compare."""

    ranking: Ranking
    level: float | None
    slot_bias: float | None
    usage: Usage
    explanations: list[Explanation | None]
    _played: tuple[Sequence[Attempt], Tournament, TournamentRules] = field(repr=False, compare=False)

    def rescored(self, read: Callable[[Array], float], repeats: int) -> Ranking:
        """The ranking from the same games, with each score read anew from its [criteria, scale] probabilities."""
        group, tournament, rules = self._played
        return _result(group, tournament.rescored(read, repeats), rules).ranking


def run_tournaments(
    scorer: Scorer, backend: Backend, groups: Sequence[Sequence[Attempt]], rules: TournamentRules, repeats: int
) -> list[TournamentResult]:
    """Hold a tournament in each group. The groups that share a session play each round as one batch."""
    tournaments = [Tournament(_entrants(group, rules), repeats, scorer.reasoner is not None) for group in groups]
    for indices, session in sessions(backend, [_size(tournament.entrants) for tournament in tournaments]):
        batch = [tournaments[index] for index in indices]
        if rules.schedule == "seeded":
            contested = [tournament for tournament in batch if len(tournament.entrants) > 1]
            questions = [[question for row in each.seeding_questions() for question in row] for each in contested]
            _answer(scorer, session, contested, questions)
        schedules = [rules.rounds(len(each.entrants), each.comparisons, each.seeds()) for each in batch]
        for rounds in zip_longest(*schedules, fillvalue=()):
            play_round(scorer, session, batch, rounds)
    return [_result(group, tournament, rules) for group, tournament in zip(groups, tournaments, strict=True)]


def play_round(
    scorer: Scorer, backend: Backend, tournaments: Sequence[Tournament], rounds: Sequence[Sequence[Pair]]
) -> None:
    """Play one round in each of several tournaments, as one batch."""
    questions = [tournament.new_questions(pairs) for tournament, pairs in zip(tournaments, rounds, strict=True)]
    _answer(scorer, backend, tournaments, questions)
    for tournament, pairs in zip(tournaments, rounds, strict=True):
        tournament.record(pairs)


def _answer(
    scorer: Scorer, backend: Backend, tournaments: Sequence[Tournament], questions: Sequence[Sequence[Question]]
) -> None:
    answered = scorer.ask(backend, questions, [tournament.pleas for tournament in tournaments])
    for tournament, group in zip(tournaments, answered, strict=True):
        tournament.answers |= group.answers
        tournament.pleas = group.pleas
        tournament.usage += group.usage


def _entrants(group: Sequence[Attempt], rules: TournamentRules) -> list[Attempt]:
    entrants = list(dict.fromkeys(group))
    limit = MAX_TOURNAMENT_SIZE if rules.schedule in ("pivot", "seeded") else MAX_ROUND_ROBIN_SIZE
    if not 1 <= len(entrants) <= limit:
        raise ValueError(f"a {rules.schedule} tournament takes 1 to {limit} distinct candidates, not {len(entrants)}")
    if len({(entrant.task, entrant.reference) for entrant in entrants}) > 1:
        raise ValueError("the trajectories of a tournament must share one task and one reference")
    if any(entrant.criteria != entrants[0].criteria for entrant in entrants):
        raise ValueError("the trajectories of a tournament must share their criteria")
    return sorted(entrants, key=Attempt.fingerprint) if rules.seat_by_content else entrants


def _size(entrants: Sequence[Attempt]) -> float:
    if any(entrant.has_frames for entrant in entrants):
        return math.inf
    return sum(entrant.size for entrant in entrants)


def _result(group: Sequence[Attempt], tournament: Tournament, rules: TournamentRules) -> TournamentResult:
    count, played = len(tournament.entrants), tournament.comparisons
    seeds, explanations = tournament.seeds(), tournament.explanations()
    preferences = rules.preferences(count, played, seeds)
    # Wins are a fair test of a winner only if the leaders have met everyone.
    standing = preferences if rules.schedule in BUDGETS else mean_wins(count, played)
    # A blank may have met only opponents that the judge liked no better.
    unjudged = [seat for seat, explanation in enumerate(explanations) if explanation and explanation.unjudged]
    preferences[unjudged] = preferences.min()
    standing[unjudged] = standing.min()

    seats = {entrant: seat for seat, entrant in enumerate(tournament.entrants)}
    seat_of = [seats[attempt] for attempt in group]
    index_of = [seat_of.index(seat) for seat in range(count)]
    games = tuple(game._replace(a=index_of[game.a], b=index_of[game.b]) for game in played)
    first_games = played[: len(tournament.first_round)]
    raw_scores = seeds if rules.schedule == "seeded" else [(game.score_a, game.score_b) for game in first_games]
    return TournamentResult(
        ranking=Ranking(preferences[seat_of], int(standing[seat_of].argmax()), games),
        level=float(np.mean(raw_scores)) if count > 1 else None,
        slot_bias=tournament.slot_bias() if played else None,
        usage=tournament.usage,
        explanations=[explanations[seat] for seat in seat_of],
        _played=(group, tournament, rules),
    )
