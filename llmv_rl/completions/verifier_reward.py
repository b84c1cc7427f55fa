"""`VerifierReward`: a reward function in TRL's convention, for TRL or any other trainer."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from ..errors import check_choice, check_count
from ..rewards import MODES, GroupResult, RewardModel, RewardSource, mean_or_none, shaping, steps
from ..rewards.hacking import HackingWatch
from ..verifier import Verifier
from . import diagnostics
from .async_reward import AsyncReward
from .briefing import Briefing
from .groups import PaidGroup, count_uncompared, find_groups, is_tied, score_among
from .ranks import Ranks
from .samples import Batch, Sample, SampleReader, Signal
from .token_batch import TokenBatch, TokenRewards
from .trl_call import TrlCall

DEFAULT_MAX_STEPS = 16
# Shared by all rewards, since a lock of their own would not pickle.
_REPORTING = threading.Lock()


@runtime_checkable
class PaysTokens(Protocol):
    """What `ProcessGRPOTrainer` needs of a `VerifierReward`."""

    model: RewardSource
    gather: bool | str
    group_size: int | None

    def token_rewards_among(
        self, ranks: Ranks, batch: Batch, read_tokens: Callable[[], TokenBatch], every: int | None = None
    ) -> TokenRewards: ...


class VerifierReward:
    """Gives each completion the verifier's reward: `reward(prompts=prompts, completions=completions)`.

    Completions with equal `group_ids=` are one group, in any order and whatever their prompts. Without ids, the groups
    are TRL's own under TRL, and otherwise runs of equal consecutive prompts, after gathering across ranks.

    Args:
        verifier: a `Verifier`, a `RewardModel`, or a model name to load with the "math" criteria.
        mode: "tournament" (the default), "outcome" or "process". A `RewardModel` brings its own, and its own
            `on_error`.
        group_size: cuts runs of equal prompts into groups of this size.
        reference_column: the column whose value the verifier sees as the correct answer.
        criteria_column: the column of each row's own rubric, which takes the place of the verifier's criteria.
        evidence: a column, or a function like a reward function, with text that only the verifier sees.
        tools: the functions or JSON schemas that the policy may call, or a column of them, to show the verifier.
        standardize: give each group's rewards a mean of 0 and a deviation of 1.
        gather: "auto" gathers under TRL or when `group_size` is given; `False` suits scoring on one rank.
        on_error: "raise" (the default), or "skip" to give a group that cannot be scored zeros.
        correctness: a column, or a reward function, that is 1 for a right answer. It turns on the watch for reward
            hacking, and changes no reward unless `only_tied_groups` is set.
        other_rewards: the run's other rewards, for `verifier/only_gradient_share`; by default, `correctness`.
        only_tied_groups: give zeros, at no cost, to a group whose `correctness` already differs.
        split: the process mode's steps: "paragraphs", "lines", "turns", or a function from text to its pieces.
        max_steps: more steps than this are merged; 16, or a `RewardModel`'s `frames`.
        reduce: how a plain call makes one number of the steps' scores: "last", "mean" or "min".
        name: of the reward in a trainer's log, and the prefix of its metrics.

    After each call `metrics` holds what was logged under `verifier/`.

    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.9 if "It is 5" in prompt.text else 0.2))
    >>> reward = VerifierReward(verifier, mode="outcome")
    >>> [round(each, 2) for each in reward(prompts=["2 + 3?"] * 2, completions=["It is 5.", "It is 6."])]
    [0.9, 0.2]
    """

    briefing = Briefing()  # For one that the first release pickled.

    def __init__(
        self,
        verifier: Verifier | RewardSource | str | os.PathLike[str],
        mode: str | None = None,
        *,
        group_size: int | None = None,
        reference_column: str | None = None,
        criteria_column: str | None = None,
        evidence: Signal | None = None,
        tools: str | Sequence[Any] | None = None,
        standardize: bool = False,
        gather: bool | str = "auto",
        on_error: str | None = None,
        correctness: Signal | None = None,
        other_rewards: Sequence[Signal] | None = None,
        only_tied_groups: bool = False,
        split: steps.Split = "paragraphs",
        max_steps: int | None = None,
        reduce: str = "last",
        name: str = "verifier",
    ) -> None:
        check_choice("gather", gather, ("auto", True, False))
        check_choice("reduce", reduce, shaping.REDUCTIONS)
        steps.check_split(split)
        if group_size is not None:
            check_count("group_size", group_size)
        if max_steps is not None:
            check_count("max_steps", max_steps, minimum=2)
        if only_tied_groups and not correctness:
            raise ValueError("only_tied_groups needs correctness, to know which groups are tied")
        self.group_size = group_size
        self.reference_column = reference_column
        self.briefing = Briefing(criteria_column, evidence, tools)
        self.standardize = standardize
        self.gather = gather
        self.correctness = correctness
        self.other_rewards = [correctness] if other_rewards is None and correctness else other_rewards
        self.only_tied_groups = only_tied_groups
        self.split = split
        self.reduce = reduce
        self.model = _reward_model(verifier, mode, on_error, max_steps)
        self.max_steps = max_steps or getattr(self.model, "frames", DEFAULT_MAX_STEPS)
        self.metrics: dict[str, float] = {}
        self.__name__ = name
        self.hacking_watch = HackingWatch()
        self._latest: list[PaidGroup] = []
        self._mine: list[tuple[int, PaidGroup, int]] = []

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        batch = {"prompts": prompts, "completions": completions, **columns}
        return self.rewards_among(Ranks(self.gathers(batch)), batch)

    def asynchronous(self) -> AsyncReward:
        """This reward as an async function, which TRL runs at the same time as its other async rewards."""
        return AsyncReward(self)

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
        """Rewards and advantages for each token of `completion_ids`, a padded tensor or a list of lists.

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

    def step_table(self, completions: int = 4) -> list[dict[str, Any]]:
        """A row for each step of the latest call's first few completions: its text, score and reward."""
        return diagnostics.step_rows(self._latest, completions)

    def explanations(self) -> list[dict[str, Any]]:
        """What lay behind the reward of each completion that this process gave the latest call, as plain JSON."""
        return [diagnostics.explained(*each) for each in self._mine]

    def gathers(self, batch: Batch) -> bool:
        auto = "trainer_state" in batch or self.group_size is not None
        return auto if self.gather == "auto" else bool(self.gather)

    def rewards_among(self, ranks: Ranks, batch: Batch) -> list[float]:
        """A plain call, for an adapter that brings its own `ranks`."""
        groups, mine = self._pay(ranks, batch, lambda: self._reader().from_texts(batch))
        return [float(groups[number].rewards[seat]) for number, seat in mine]

    def token_rewards_among(
        self, ranks: Ranks, batch: Batch, read_tokens: Callable[[], TokenBatch], every: int | None = None
    ) -> TokenRewards:
        """`token_rewards`, for an adapter that brings its own `ranks`, and may start a group at `every` so many."""
        tokens: TokenBatch

        def read() -> list[Sample]:
            nonlocal tokens
            tokens = read_tokens()
            return self._reader().from_tokens(batch, tokens)

        groups, mine = self._pay(ranks, batch, read, every, per_token=True)
        paid = [groups[number].by_step(seat) for number, seat in mine]
        return tokens.spread(*([each[field] for each in paid] for field in range(3)))

    def _reader(self) -> SampleReader:
        signals = self.reference_column, self.correctness, self.other_rewards or ()
        split = self.split if self.model.mode == "process" else None
        return SampleReader(
            *signals, split, self.max_steps, getattr(self.model, "reads_thinking", False), self.briefing
        )

    def _pay(
        self,
        ranks: Ranks,
        batch: Batch,
        read: Callable[[], list[Sample]],
        every: int | None = None,
        per_token: bool = False,
    ) -> tuple[list[PaidGroup], list[tuple[int, int]]]:
        """Read, group, score, pay and report. Gives every rank's groups, and where this rank's samples sit in them."""
        started, trl = time.perf_counter(), TrlCall.of(batch)
        with ranks.turn():  # Whatever can fail runs in a gather, so that no rank is left waiting.
            slices = ranks.gather(read)
            samples = [sample for each in slices for sample in each]
            every = every or (trl.group_size(len(samples), ranks.count) if trl else None)
            places = find_groups(samples, every, self.group_size)
            groups = [[samples[place] for place in group] for group in places]
            results = score_among(ranks, self.model, groups, self._needs_scores)
        paid, logged = self._paid(groups, results, batch, per_token)
        if self._compares:
            logged["uncompared"] = count_uncompared(groups)
        self._report(paid, logged | {"seconds": time.perf_counter() - started}, batch.get("log_metric"))
        seats = {place: (number, seat) for number, group in enumerate(places) for seat, place in enumerate(group)}
        offset = sum(map(len, slices[: ranks.index]))
        mine = [seats[offset + row] for row in range(len(slices[ranks.index]))]
        self._mine = [(number, paid[number], seat) for number, seat in mine]
        return paid, mine

    @property
    def _compares(self) -> bool:
        return self.model.mode == "tournament" or self.standardize

    def _needs_scores(self, group: Sequence[Sample]) -> bool:
        return not self.only_tied_groups or is_tied(group)

    def _paid(
        self, groups: Sequence[Sequence[Sample]], results: Sequence[GroupResult], batch: Batch, per_token: bool
    ) -> tuple[list[PaidGroup], diagnostics.Metrics]:
        pairs = zip(groups, results, strict=True)
        return [PaidGroup.of(*pair, self.reduce, self.standardize, per_token) for pair in pairs], {}

    def _report(self, groups: list[PaidGroup], logged: diagnostics.Metrics, log_metric: Any) -> None:
        costs = self.model.metrics([group.result for group in groups])
        values: diagnostics.Metrics = {name.removeprefix("verifier/"): value for name, value in costs.items()}
        values |= logged | {"length_correlation": diagnostics.length_correlation(groups)}
        if self.model.mode == "process":
            values["steps"] = mean_or_none([len(sample.sizes) for group in groups for sample in group.samples])
        if self.other_rewards is not None:
            values["only_gradient_share"] = diagnostics.only_gradient_share(groups)
        if self.only_tied_groups:
            values |= diagnostics.savings(groups)
        with _REPORTING:
            if self.correctness:
                values |= diagnostics.against_correctness(groups, self.hacking_watch)
            metrics = {f"{self.__name__}/{name}": float(value) for name, value in values.items() if value is not None}
            self.metrics, self._latest = metrics, groups
        if callable(log_metric):
            for name, value in metrics.items():
                log_metric(name, value)


def _reward_model(source: Any, mode: str | None, on_error: str | None, max_steps: int | None) -> RewardSource:
    if isinstance(source, RewardSource):
        given = ("mode", "mode", mode), ("on_error", "on_error", on_error), ("max_steps", "frames", max_steps)
        for name, attribute, value in given:
            if value not in (None, its_own := getattr(source, attribute, value)):
                raise ValueError(f"{name}={value!r} conflicts with the RewardModel's {its_own!r}")
        if source.mode == "process" and (paid := getattr(source, "text_shaping", "difference")) != "difference":
            raise ValueError(f"shaping={paid!r} would pay for more steps; leave it at its default")
        return source
    mode, on_error = "outcome" if mode is None else mode, "raise" if on_error is None else on_error
    check_choice("mode", mode, MODES)
    check_choice("on_error", on_error, ("raise", "skip"))
    verifier = Verifier.from_pretrained(source) if isinstance(source, str | os.PathLike) else source
    return RewardModel(verifier, mode, on_error=on_error, frames=max_steps or DEFAULT_MAX_STEPS)
