"""The guard for frames. The judge guides the agent to its first successes, and the environment has the last word."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .episodes import EpisodeResult, Recording

logger = logging.getLogger(__name__)

STATE_VERSION = 1

# Trust rises from none to full between these shares of pairs that the judge orders rightly.
NO_TRUST_AUC, FULL_TRUST_AUC = 0.55, 0.7
# A judge starts as if it had ordered one success this well. More would spare a noisy judge from one stray score, but
# let an inverted one mislead for longer, which costs far more.
PRIOR_AUC = 0.85
SUCCESSES_KEPT, OTHER_SCORES_KEPT = 20, 200
# These first successes are always scored whole. Later, a resting judge is asked about one episode in so many.
FIRST_SUCCESSES, PROBE_EVERY = 5, 20

# A round is at least this many episodes, and ends with one of the agent's rollouts.
ROUND_EPISODES = 5
# The fewest rounds without a rise that are a stall, and how many the agent gets for its first rise.
PATIENCE, FIRST_PATIENCE = 3, 20
RECENT_EPISODES, BASELINE_EPISODES = 10, 200
SOLVED_RATE, STUCK_RATE = 0.8, 0.1
SMALLEST_FADE = 0.1
MIN_RISE, SUCCESS_DROP, STANDARD_ERRORS = 0.02, 0.3, 2.0


@dataclass
class Results:
    """How some episodes went."""

    # The mean bonus of a step, for the episodes that had one.
    progress: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)

    def followed_by(self, later: "Results", keep: int) -> "Results":
        """The last `keep` episodes of the two."""
        return Results(
            (self.progress + later.progress)[-keep:],
            (self.returns + later.returns)[-keep:],
            (self.successes + later.successes)[-keep:],
        )


@dataclass
class EpisodeGuard:
    """Decides how much of the bonus is paid, and whether the judge is asked.

    The weight of the bonus is `trust * fade`. Trust follows how the judge scores successful moments against the others.
    The fade halves in each round in which the task is solved, successes have fallen, or nothing has long improved.

    Once the bonus is gone, the judge rests. If it has taught the agent nothing that the environment values, the agent
    should go on from the weights that it had without the judge, and `unguided` says so. A rest lasts as long as the
    judge has guided. If it brings no successes either, a trusted judge gets another turn, at least as long again.
    """

    trust: float = 1.0
    fade: float = 1.0
    unguided: bool = False

    has_verdicts: bool = False
    episodes: int = 0
    success_scores: list[float] = field(default_factory=list)
    other_scores: list[float] = field(default_factory=list)

    baseline: Results = field(default_factory=Results)
    best: Results = field(default_factory=Results)
    recent: Results = field(default_factory=Results)
    this_round: Results = field(default_factory=Results)
    guided_rounds: int = 0
    last_rise: int = 0
    # The success rate of each round of the present rest.
    rest: list[float] = field(default_factory=list)

    # How many Bellman backups the critic has made, and how much of the bonus for succeeding it may still expect.
    backups: float = 0.0
    learnt_this_round: bool = False
    expected_by_critic: float = 0.0

    @property
    def weight(self) -> float:
        """The share of each step's bonus that is paid."""
        return self.trust * self.fade

    @property
    def success_weight(self) -> float:
        """The share that is paid of the bonus for an ending in success.

        It owes nothing to the judge, and falls only as fast as the critic can forget. If it went at once, the critic
        would still expect a bonus from every other action, and the agent would learn to avoid finishing.
        """
        return max(self.weight, self.expected_by_critic)

    def steps_to_score(self, recording: Recording, sampled: list[int], needed: list[int]) -> list[int]:
        """The steps to ask about: those `needed` for the bonus, and enough of the `sampled` to check the judge."""
        if recording.success and len(self.success_scores) < FIRST_SUCCESSES:
            return sampled
        if self.weight == 0 and self.episodes % PROBE_EVERY:
            return []
        successful = [step for step in sampled if recording.verdicts[step]]
        return sorted({*needed, *successful[:1], *successful[-1:]})

    def observe(self, recording: Recording, result: EpisodeResult) -> None:
        """Takes in a finished episode."""
        self.has_verdicts |= recording.success is not None
        if not self.has_verdicts:
            return  # With no verdict, the judge is the only signal.
        self.episodes += 1
        self.this_round.returns.append(recording.env_return)
        self.this_round.successes.append(float(bool(recording.success)))
        if result.scores:
            self.this_round.progress.append(float(result.step_bonus.mean()))
            self._update_trust(recording, result.scores)

    def count_backups(self, backups: float, gamma: float) -> None:
        """Takes in how far the critic has been trained in all."""
        if backups > self.backups:
            # A critic forgets by a factor of gamma a backup. At half that rate, finishing stays better than waiting.
            remembered = self.expected_by_critic * gamma ** ((backups - self.backups) / 2)
            self.expected_by_critic = 0.0 if self.unguided else max(self.weight, remembered)
            self.learnt_this_round = True
        self.backups = backups

    def end_rollout(self) -> None:
        """Reviews the episodes that have finished, if there are enough for a round."""
        latest = self.this_round
        if len(latest.returns) < ROUND_EPISODES:
            return
        self.recent = self.recent.followed_by(latest, keep=max(RECENT_EPISODES, len(latest.returns)))
        if self.fade == 0:
            self._review_rest(latest)
        elif self.baseline.returns and (self.learnt_this_round or self._success_rate >= SOLVED_RATE):
            self._review_guidance(latest)
        elif self.guided_rounds == 0:
            self.baseline = self.baseline.followed_by(latest, keep=BASELINE_EPISODES)
            self.best = Results(self.baseline.progress, self.baseline.returns)
        self.this_round = Results()
        self.learnt_this_round = False

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **asdict(self)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "EpisodeGuard":
        values = dict(state)
        if (version := values.pop("version")) != STATE_VERSION:
            raise ValueError(f"this agent's guard has format {version}, not {STATE_VERSION}: upgrade llmv-rl")
        for name in ("baseline", "best", "recent", "this_round"):
            values[name] = Results(**values[name])
        return cls(**values)

    @property
    def _success_rate(self) -> float:
        return float(np.mean(self.recent.successes))

    def _has_gained(self) -> bool:
        """Whether the agent does better than it began, by the environment's own measures."""
        more_successes = _is_higher(self.recent.successes, self.baseline.successes)
        return more_successes or _is_higher(self.recent.returns, self.baseline.returns)

    def _may_be_rising(self) -> bool:
        """A slow climb takes some rounds to stand out from chance, and until then it must not pass for a stall."""
        if not (self.recent.progress and self.best.progress):
            return False
        return bool(np.mean(self.recent.progress) > np.mean(self.best.progress) + MIN_RISE)

    def _update_trust(self, recording: Recording, scores: dict[int, float]) -> None:
        successful = [score for step, score in scores.items() if recording.verdicts[step]]
        others = [score for step, score in scores.items() if not recording.verdicts[step]]
        self.other_scores = (self.other_scores + others)[-OTHER_SCORES_KEPT:]
        if successful:
            self.success_scores = [*self.success_scores, float(np.mean(successful))][-SUCCESSES_KEPT:]
        if not self.success_scores or not self.other_scores:
            return
        # Old successes are ranked against new moments, so a policy that games the judge exposes it.
        wins = (np.sign(np.subtract.outer(self.success_scores, self.other_scores)).mean(axis=1) + 1) / 2
        auc = np.mean([PRIOR_AUC, *wins])
        self.trust = float(np.clip((auc - NO_TRUST_AUC) / (FULL_TRUST_AUC - NO_TRUST_AUC), 0, 1))

    def _review_guidance(self, latest: Results) -> None:
        self.guided_rounds += 1
        if _is_higher(latest.progress, self.best.progress, MIN_RISE):
            self.best.progress = latest.progress
            self.last_rise = self.guided_rounds
        if _is_higher(latest.returns, self.best.returns):
            self.best.returns = latest.returns
            self.last_rise = self.guided_rounds

        if _is_higher(self.recent.successes, self.best.successes) or not self.best.successes:
            self.best.successes = self.recent.successes

        # An agent that took long to come this far gets as long again.
        patience = max(PATIENCE, self.last_rise) if self.last_rise else FIRST_PATIENCE
        if self._success_rate < STUCK_RATE and self._may_be_rising():
            patience = max(patience, FIRST_PATIENCE)
        stalled = self.guided_rounds - self.last_rise >= patience
        # Hovering near the goal raises the score, so it would pass for improvement but for the successes that it costs.
        stalled |= _is_higher(self.best.successes, self.recent.successes, SUCCESS_DROP)
        if self.trust == 0:
            self._withdraw("it scores successes no higher than other moments")
        elif stalled and self._success_rate < STUCK_RATE:
            self._withdraw("the agent has stopped improving, and does not succeed")
        elif stalled or self._success_rate >= SOLVED_RATE:
            self.fade = self.fade / 2 if self.fade / 2 >= SMALLEST_FADE else 0.0
        else:
            self.fade = min(1.0, 2 * self.fade)

    def _withdraw(self, reason: str) -> None:
        self.fade = 0.0
        self.unguided = not self._has_gained()
        if self.unguided:
            self.expected_by_critic = 0.0
        weights = " The agent goes on from the weights that it had without the judge." if self.unguided else ""
        logger.warning("After %d episodes the judge is set aside, since %s.%s", self.episodes, reason, weights)

    def _review_rest(self, latest: Results) -> None:
        if not self.learnt_this_round:
            return
        self.rest.append(float(np.mean(latest.successes)))
        if len(self.rest) < max(PATIENCE, self.guided_rounds):
            return
        is_stuck = np.mean(self.rest) < STUCK_RATE
        self.rest = []
        if is_stuck and self.trust >= 0.5 and not (self.unguided and self._has_gained()):
            logger.warning("The agent does not succeed without the judge either, so the judge gets another turn.")
            self.fade = 1.0
            self.unguided = False
            self.last_rise = self.guided_rounds
            self.best.successes = []


def _is_higher(new: list[float], old: list[float], margin: float = 0.0) -> bool:
    """Whether the mean has risen by more than `margin`, and by more than chance would explain."""
    if min(len(new), len(old)) < 2:
        return False
    standard_error = np.sqrt(np.var(new, ddof=1) / len(new) + np.var(old, ddof=1) / len(old))
    return bool(np.mean(new) - np.mean(old) > max(margin, STANDARD_ERRORS * standard_error))
