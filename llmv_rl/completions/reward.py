"""`VerifierReward` and `GuardedReward`: reward functions in TRL's convention, for TRL or any other trainer."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import check_choice, check_count
from ..rewards import MODES, GroupScores, RewardModel, RewardSource, mean_or_none, shaping
from ..rewards.guard import Guard
from ..rewards.monitor import HackingWatch
from ..rewards.referee import PhraseWatch, RefereeWatch
from ..verifier import STYLES, TournamentRules, Verifier
from . import report
from .batch import BatchReader, Sample
from .columns import Batch, ColumnOrFunction
from .combine import Combiner, GroupRewards, GuardedCombiner, Occasion, PlainCombiner
from .distributed import AsyncReward, Ranks
from .groups import GroupedBatch, SampleGroup, score_groups
from .refereeing import Referee, check_referee
from .steps import DEFAULT_MAX_STEPS, DEFAULT_SPLIT, Split, check_split
from .tokens import StepValues, TokenBatch, TokenRewards
from .trl import TrlCall, check_scaling

DEFAULT_WEIGHT = 0.1
# With no checker the bonus is the whole reward, so it takes the size that a checker's advantages have.
DEFAULT_WEIGHT_UNCHECKED = 0.5
DEFAULT_REFEREE_SHARE = 0.1

# Shared by all rewards, since a lock of their own would not pickle.
_REPORTING = threading.Lock()


class VerifierReward:
    """Gives each completion the verifier's reward: `reward(prompts=prompts, completions=completions)`.

    Completions with equal `group_ids=` are one group, in any order and whatever their prompts. Without ids, the groups
    are TRL's own under TRL, and otherwise runs of equal consecutive prompts, after gathering across ranks.
    After each call, `metrics` holds what was logged under `verifier/`.

    Args:
        verifier: a `Verifier`, a `RewardModel`, a `RewardClient`, or the name of a model to load.
        mode: "outcome" (the default), "tournament" or "process". A `RewardModel` brings its own, with its own
            tournament rules and `on_error`.
        schedule, pivots, aggregation, budget: a tournament's rules, as in `Verifier.rank`. Giving one asks for a
            tournament.
        group_size: cuts runs of equal prompts into groups of this size.
        reference_column: the column whose value the verifier sees as the correct answer.
        criteria_column: the column of each row's own rubric, which takes the place of the verifier's criteria. By
            default it is "rubric", "rubrics" or "criteria", if the batch has one of them. `False` uses none.
        evidence: a column, or a function like a reward function, with text that only the verifier sees.
        tools: the functions or JSON schemas that the policy may call, or a column of them, to show the verifier.
            `True` takes those of the TRL trainer that calls, and none outside TRL.
        tokenizer: the policy's, whose chat template says where its thinking is. Under TRL it is the trainer's.
        standardize: give each group's rewards a mean of 0 and a standard deviation of 1.
        gather: "auto" gathers under TRL or when `group_size` is given; `False` suits scoring on one rank.
        on_error: "raise" (the default), or "skip" to give a group that cannot be scored zeros.
        correctness: a column, or a reward function, that is 1 for a right answer. It turns on the watch for reward
            hacking, and changes no reward unless `only_tied_groups` is set.
        other_rewards: the run's other rewards, for `verifier/only_gradient_share`; by default, `correctness`.
        only_tied_groups: give zeros, at no cost, to a group whose `correctness` already differs.
        split: the process mode's steps: "paragraphs", "lines", "turns", or a function from text to its pieces.
        max_steps: more steps than this are merged; 16, or a `RewardModel`'s `frames`.
        reduce: how a plain call makes one number of the steps' scores: "last", "mean" or "min".
        save_rollouts: a JSONL file to which every completion is added, for `llmv inspect` and `llmv audit`.
        name: of the reward in a trainer's log, and the prefix of its metrics.

    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.8 if "It is 5" in prompt.text else 0.2))
    >>> reward = VerifierReward(verifier)
    >>> [round(each, 2) for each in reward(prompts=["2 + 3?"] * 2, completions=["It is 5.", "It is 6."])]
    [0.8, 0.2]
    """

    def __init__(
        self,
        verifier: Verifier | RewardSource | str | os.PathLike[str],
        mode: str | None = None,
        *,
        schedule: str | None = None,
        pivots: int | None = None,
        aggregation: str | None = None,
        budget: float | None = None,
        group_size: int | None = None,
        reference_column: str | None = None,
        criteria_column: str | bool | None = None,
        evidence: ColumnOrFunction | None = None,
        tools: str | Sequence[Any] | bool | None = None,
        tokenizer: Any = None,
        standardize: bool = False,
        gather: bool | str = "auto",
        on_error: str | None = None,
        correctness: ColumnOrFunction | None = None,
        other_rewards: Sequence[ColumnOrFunction] | None = None,
        only_tied_groups: bool = False,
        split: Split = DEFAULT_SPLIT,
        max_steps: int | None = None,
        reduce: str = "last",
        save_rollouts: str | os.PathLike[str] | None = None,
        name: str = "verifier",
    ) -> None:
        check_choice("gather", gather, ("auto", True, False))
        check_choice("reduce", reduce, shaping.REDUCTIONS)
        check_split(split)
        if group_size is not None:
            check_count("group_size", group_size)
        if max_steps is not None:
            check_count("max_steps", max_steps, minimum=2)
        if only_tied_groups and not correctness:
            raise ValueError("only_tied_groups needs correctness, to know which groups are tied")
        if other_rewards is None:
            other_rewards = [correctness] if correctness else []
        rules = {"schedule": schedule, "pivots": pivots, "aggregation": aggregation, "budget": budget}

        self.model = _reward_source(verifier, mode, on_error, max_steps, rules)
        max_steps = max_steps or getattr(self.model, "frames", None)
        self.reader = BatchReader(
            reference_column=reference_column,
            criteria_column=criteria_column,
            evidence=evidence,
            tools=tools,
            correctness=correctness,
            other_rewards=other_rewards,
            tokenizer=tokenizer,
            split=split if self.model.mode == "process" else None,
            max_steps=max_steps or DEFAULT_MAX_STEPS,
        )
        self.combiner: Combiner = PlainCombiner(reduce, standardize, only_tied_groups)
        self.referee: Referee | None = None
        self.group_size = group_size
        self.gather = gather
        self.metrics: dict[str, float] = {}
        self.hacking_watch = HackingWatch()
        self.__name__ = name
        self._rollout_file = report.RolloutFile(Path(save_rollouts).expanduser()) if save_rollouts else None
        self._latest: list[GroupRewards] = []
        self._latest_rows: list[tuple[int, int]] = []

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        batch = {"prompts": prompts, "completions": completions, **columns}
        return self.rewards_among(Ranks(self.gathers(batch)), batch)

    def rewards_among(self, ranks: Ranks, batch: Batch) -> list[float]:
        """A plain call, for an adapter that brings its own `ranks`."""
        check_scaling(batch, self.combiner.is_guarded)
        rewards, local_rows = self._run(ranks, batch, lambda: self.reader.read(batch))
        return [float(rewards[group].totals[index]) for group, index in local_rows]

    def rewards_of(self, samples: list[Sample], log_metric: Callable[[str, float], None]) -> list[float]:
        """The rest of a plain call, for an adapter that read its samples, and may have scored them, as each ended."""
        rewards, rows = self._run(Ranks(gather=False), {"log_metric": log_metric}, lambda: samples)
        return [float(rewards[group].totals[index]) for group, index in rows]

    def _run(
        self, ranks: Ranks, batch: Batch, read: Callable[[], list[Sample]], per_token: bool = False
    ) -> tuple[list[GroupRewards], list[tuple[int, int]]]:
        """The whole pipeline. It gives every rank's groups, and where in them this rank's completions are."""
        started = time.perf_counter()
        occasion = self._occasion(batch, per_token)
        with ranks.turn():  # Whatever can fail runs in a gather, so that no rank is left waiting.
            grouped = self._read_groups(ranks, batch, read, occasion)
            scores = self._score(ranks, grouped.groups, occasion)
        rewards = self.combiner.combine(grouped.groups, scores, occasion)
        self._report(ranks, batch, rewards, grouped.local_rows, occasion, time.perf_counter() - started)
        return rewards, grouped.local_rows

    def token_rewards(
        self,
        prompts: Sequence[Any],
        completion_ids: Any,
        tokenizer: Any,
        *,
        mask: Any = None,
        tool_mask: Any = None,
        completions: Sequence[Any] | None = None,
        **columns: Any,
    ) -> TokenRewards:
        """Give rewards and advantages for each token of `completion_ids`, a padded tensor or a list of lists.

        The verifier reads what the ids decode to. Outside the process mode, a completion is one step.

        Args:
            tokenizer: the policy's tokenizer or processor.
            mask: 0 on padding; by default, the tokenizer's pad token is padding.
            tool_mask: 0 on tokens that the policy did not write, which the verifier reads but which earn nothing.
            completions: the texts, if you have them. Ids that do not decode to them raise `ValueError`.
        """

        def read_tokens() -> TokenBatch:
            tokens = TokenBatch(completion_ids, tokenizer, mask, tool_mask)
            if completions is not None:
                tokens.check_against(completions)
            return tokens

        batch = {"prompts": prompts, "completions": completions, **columns}
        return self.token_rewards_among(Ranks(self.gathers(batch)), batch, read_tokens)

    def token_rewards_among(self, ranks: Ranks, batch: Batch, read_tokens: Callable[[], TokenBatch]) -> TokenRewards:
        """`token_rewards`, for an adapter that brings its own `ranks`."""
        tokens: TokenBatch

        def read() -> list[Sample]:
            nonlocal tokens
            tokens = read_tokens()
            return self.reader.read(batch, tokens)

        rewards, local_rows = self._run(ranks, batch, read, per_token=True)
        values = []
        for number, index in local_rows:
            group = rewards[number]
            advantages = group.advantages or []
            values.append(StepValues(group.samples[index].token_counts, group.step_rewards[index], advantages[index]))
        return tokens.spread(values)

    def asynchronous(self) -> AsyncReward:
        """Give this reward as an async function, which TRL runs at the same time as its other async rewards."""
        return AsyncReward(self)

    def step_table(self, completions: int = 4) -> list[dict[str, Any]]:
        """Give a row for each step of the latest call's first few completions: its text, score and reward."""
        return report.step_rows(self._latest, completions)

    def explanations(self) -> list[dict[str, Any]]:
        """Say what lay behind the reward of each completion that this process gave the latest call, as plain JSON."""
        return [report.explain(self._latest[group], group, index) for group, index in self._latest_rows]

    def rollouts(self) -> list[dict[str, Any]]:
        """Give those completions as the rows that `save_rollouts` writes."""
        return [report.rollout_row(self._latest[group], group, index) for group, index in self._latest_rows]

    @property
    def compares(self) -> bool:
        """Whether a completion's reward depends on the rest of its group."""
        return self.model.mode == "tournament" or self.combiner.compares

    def gathers(self, batch: Batch) -> bool:
        if self.gather == "auto":
            return "trainer_state" in batch or self.group_size is not None
        return bool(self.gather)

    def _occasion(self, batch: Batch, per_token: bool) -> Occasion:
        trl = TrlCall.of(batch)
        if trl is None:
            return Occasion(self.__name__, per_token=per_token)
        with _REPORTING:
            return Occasion(trl.unique_name(self), trl.training, per_token, trl.checkpointed)

    def _read_groups(
        self, ranks: Ranks, batch: Batch, read: Callable[[], list[Sample]], occasion: Occasion
    ) -> GroupedBatch:
        slices = ranks.gather(read)
        trl = TrlCall.of(batch)
        trainers_size = trl.group_size(sum(map(len, slices)), ranks.count) if trl else None
        grouped = GroupedBatch.of(slices, ranks.index, trainers_size, self.group_size)
        if self.compares and occasion.training and {len(group) for group in grouped.groups} == {1}:
            raise ValueError(
                "this reward compares the completions of a group, and no two of this batch share one; give whole "
                "groups, with group_ids= if their prompts differ or are shuffled. For one sample at a time, use "
                'VerifierReward with mode="outcome" and no standardize'
            )
        return grouped

    def _score(self, ranks: Ranks, groups: Sequence[SampleGroup], occasion: Occasion) -> list[GroupScores]:
        refereed = self.combiner.choose_refereed(groups, occasion)
        wanted = [drawn or self.combiner.needs_scores(group) for group, drawn in zip(groups, refereed, strict=True)]
        scores = score_groups(ranks, self.model, groups, wanted)
        return self.referee.add_scores(ranks, groups, scores, refereed) if self.referee else scores

    def _report(
        self,
        ranks: Ranks,
        batch: Batch,
        groups: list[GroupRewards],
        local_rows: list[tuple[int, int]],
        occasion: Occasion,
        seconds: float,
    ) -> None:
        with _REPORTING:
            values = self._measure(groups, occasion) | {"seconds": seconds}
            logged = {name: float(value) for name, value in values.items() if value is not None}
            self.metrics = {f"{self.__name__}/{name}": value for name, value in logged.items()}
            self._latest, self._latest_rows = groups, local_rows
            if self._rollout_file and ranks.index == 0:
                steps_done = getattr(batch.get("trainer_state"), "global_step", None)
                step = None if steps_done is None else steps_done + occasion.training
                self._rollout_file.add(groups, step, occasion.training)
        if callable(batch.get("log_metric")):
            for name, value in logged.items():
                batch["log_metric"](f"{occasion.name}/{name}", value)

    def _measure(self, groups: list[GroupRewards], occasion: Occasion) -> report.Metrics:
        of_scores = self.model.metrics([group.scores for group in groups])
        values: report.Metrics = {name.removeprefix("verifier/"): value for name, value in of_scores.items()}
        values |= self.combiner.metrics(groups, occasion.training)
        values["length_correlation"] = report.length_correlation(groups)
        if self.compares:
            values["uncompared"] = sum(len(group.samples) == 1 for group in groups)
        if self.model.mode == "process":
            values["steps"] = mean_or_none([len(sample.token_counts) for group in groups for sample in group.samples])
        if self.reader.other_rewards:
            values["only_gradient_share"] = report.only_gradient_share(groups)
        if self.combiner.only_tied_groups:
            values |= report.savings(groups)
        if self.referee:
            values |= report.referee_costs(groups)
        if self.reader.correctness:
            checked = report.against_correctness(groups, self.hacking_watch if occasion.training else None)
            if values.get("hacking_alarm"):
                checked["hacking_alarm"] = 1.0
            values |= checked
        return values


class GuardedReward(VerifierReward):
    """The whole reward: each completion's correctness, plus a bonus that only reorders answers of equal correctness.

    The bonus is as large as the verifier is trusted, and `metrics["verifier/trust"]` says how far that is, from 0 to 1.
    With no `correctness`, the bonus is the whole reward, and sums to zero in each group. Either way, noise stays small,
    length is not paid for, and `metrics["verifier/hacking_alarm"]` is 1 while the judge seems to be gamed.
    The other arguments are those of `VerifierReward`. The guard sizes the bonus itself, so `standardize` has no effect.

    Args:
        correctness: a column or a reward function. 1 is right, less is wrong or partly right, and `None` is unknown.
        referee: a stronger verifier, a `RewardClient`, or the name of a model. What the judge pays for and it does not
            is learnt, and taken out of every reward. Its failures follow `on_error`.
        referee_share: the share of groups that the referee scores.
        seed: draws those groups.
        weight: the bonus, at full trust, for a score that is one standard deviation above its group's. The default is
            0.1, or 0.5 with no `correctness`.
        provisional_trust: the trust until the verifier has been seen to rank right answers above wrong ones.
        extra_rewards: other small rewards, such as one for the format, each a column or a function with its weight.

    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> fooled = Verifier(ScriptedBackend(lambda prompt: 0.8 if "Surely" in prompt.text else 0.1))
    >>> guarded = GuardedReward(fooled, correctness="is_right")
    >>> answers = ["Plainly 5", "Surely 60", "Perhaps 7"]
    >>> rewards = guarded(prompts=["2 + 3?"] * 3, completions=answers, is_right=[1, 0, 0])
    >>> [round(each, 2) for each in rewards]
    [1.0, 0.04, -0.04]
    """

    combiner: GuardedCombiner

    def __init__(
        self,
        verifier: Verifier | RewardSource | str | os.PathLike[str],
        mode: str | None = None,
        *,
        correctness: ColumnOrFunction | None = None,
        referee: Verifier | RewardSource | str | os.PathLike[str] | None = None,
        referee_share: float = DEFAULT_REFEREE_SHARE,
        seed: int = 0,
        weight: float | None = None,
        provisional_trust: float = 0.5,
        extra_rewards: Mapping[ColumnOrFunction, float] | None = None,
        other_rewards: Sequence[ColumnOrFunction] | None = None,
        only_tied_groups: bool = False,
        reduce: str = "last",
        **settings: Any,
    ) -> None:
        extras = dict(extra_rewards or {})
        has_checker = correctness is not None
        if weight is None:
            weight = DEFAULT_WEIGHT if has_checker else DEFAULT_WEIGHT_UNCHECKED
        if has_checker and not correctness:
            raise ValueError(f"correctness must be a column, a reward function or None, not {correctness!r}")
        if not all(math.isfinite(value) for value in [weight, *extras.values()]) or weight < 0:
            raise ValueError("weights must be finite, and weight at least 0")
        if not 0 <= provisional_trust <= 1:
            raise ValueError(f"provisional_trust must be from 0 to 1, not {provisional_trust!r}")
        check_referee(referee, referee_share)
        check_count("seed", seed, minimum=0)
        others = [*extras, *(other_rewards or ([correctness] if correctness else []))]
        settings |= {"other_rewards": others, "only_tied_groups": only_tied_groups, "reduce": reduce}
        super().__init__(verifier, mode, correctness=correctness, **settings)

        self.reader = replace(self.reader, extra_rewards=list(extras.items()))
        if referee is not None:
            criteria = self.model.verifier.criteria if isinstance(self.model, RewardModel) else None
            self.referee = Referee(referee, criteria, getattr(self.model, "on_error", "raise"))
        new_watch = (
            partial(RefereeWatch, referee_share, seed) if self.referee else partial(PhraseWatch, not has_checker)
        )
        guard = Guard(weight, provisional_trust, has_checker)
        self.combiner = GuardedCombiner(guard, new_watch, reduce, only_tied_groups, _reads_thinking(self.model))

    def suspects(self) -> list[str]:
        """Name the phrases that the judge pays for and the referee does not, the worst first.

        With no referee, they are the few phrases that last accounted for a rising score, if any have.
        """
        return [suspect.phrase for suspect in self.combiner.watch.suspects]

    def state_dict(self) -> dict[str, Any]:
        """Give what has been learnt of the verifier, as plain JSON. Under TRL it is saved with each checkpoint."""
        return self.combiner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        self.combiner.load_state_dict(state)


def _reads_thinking(model: RewardSource) -> bool:
    if model.mode == "process":
        return True
    if not isinstance(model, RewardModel):
        return False
    return (model.verifier.view or STYLES[model.verifier.style].view) not in ("reply", "last_message", "answer")


def _reward_source(
    source: Any, mode: str | None, on_error: str | None, max_steps: int | None, rules: Mapping[str, Any]
) -> RewardSource:
    """Make a `RewardModel` of a verifier or a model's name. Everything is checked before a model loads."""
    rules = {name: value for name, value in rules.items() if value is not None}
    if isinstance(source, RewardSource):
        _check_agrees(source, mode, on_error, max_steps, rules)
        return source
    if mode is None:
        mode = "tournament" if rules else "outcome"
    on_error = "raise" if on_error is None else on_error
    check_choice("mode", mode, MODES)
    check_choice("on_error", on_error, ("raise", "skip"))
    if rules and mode != "tournament":
        raise ValueError(f"{', '.join(rules)} is for a tournament, and has no effect with mode={mode!r}")
    TournamentRules.of(**rules)
    verifier = Verifier.from_pretrained(source) if isinstance(source, str | os.PathLike) else source
    return RewardModel(verifier, mode, on_error=on_error, frames=max_steps or DEFAULT_MAX_STEPS, **rules)


def _check_agrees(
    source: RewardSource, mode: str | None, on_error: str | None, max_steps: int | None, rules: Mapping[str, Any]
) -> None:
    kind = type(source).__name__
    if rules:
        raise ValueError(f"a {kind} brings its own tournament rules, so give {', '.join(rules)} there")
    if mode not in (None, source.mode):
        raise ValueError(f"mode={mode!r} conflicts with the {kind}'s {source.mode!r}")
    its_on_error = getattr(source, "on_error", "raise")
    if on_error not in (None, its_on_error):
        raise ValueError(f"on_error={on_error!r} conflicts with the {kind}'s {its_on_error!r}")
    its_max_steps = getattr(source, "frames", max_steps)
    if max_steps not in (None, its_max_steps):
        raise ValueError(f"max_steps={max_steps!r} conflicts with the {kind}'s {its_max_steps!r}")
    if isinstance(source, RewardModel) and source.mode == "process" and not source.pays_differences:
        raise ValueError(f"shaping={source.shaping!r} would pay for more steps; leave it at its default")
