"""`VerifierReward`: a reward function in TRL's convention, for TRL or any other trainer."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from .. import chat, shaping
from ..errors import VerifierWarning, check_choice, check_count
from ..rewards import GroupResult, RewardModel, mean_or_none
from ..trajectory import Trajectory
from ..verifier import Verifier
from .hacking import HackingWatch, correlation_within_groups, pairwise_accuracy
from .ranks import Ranks

Signal = str | Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class _Sample:
    trajectory: Trajectory
    length: int
    correct: float
    other_rewards: tuple[float, ...]


class VerifierReward:
    """Gives each completion the verifier's reward: `reward(prompts=prompts, completions=completions)`.

    A group is a run of equal consecutive prompts, after gathering across ranks.

    Args:
        verifier: a `Verifier`, a `RewardModel`, or a model name to load with the "math" criteria.
        mode: "tournament" (the default) or "outcome". A `RewardModel` brings its own, and its own `on_error`.
        group_size: cuts runs of equal prompts into groups of this size; TRL's `num_generations`.
        reference_column: the column whose value the verifier sees as the correct answer.
        standardize: give each group's rewards a mean of 0 and a deviation of 1.
        gather: "auto" gathers under TRL or when `group_size` is given; `False` suits scoring on one rank.
        on_error: "raise" (the default), or "skip" to give a group that cannot be scored zeros.
        correctness: a column, or a reward function, that is 1 for a right answer. It never changes a reward; it
            turns on the watch for reward hacking.
        other_rewards: the run's other rewards, for `verifier/only_gradient_share`; by default, `correctness`.

    After each call `metrics` holds what was logged under `verifier/`.
    """

    def __init__(
        self,
        verifier: Verifier | RewardModel | str | os.PathLike[str],
        mode: str | None = None,
        *,
        group_size: int | None = None,
        reference_column: str | None = None,
        standardize: bool = False,
        gather: bool | str = "auto",
        on_error: str | None = None,
        correctness: Signal | None = None,
        other_rewards: Sequence[Signal] | None = None,
    ) -> None:
        check_choice("gather", gather, ("auto", True, False))
        if group_size is not None:
            check_count("group_size", group_size)
        self.group_size = group_size
        self.reference_column = reference_column
        self.standardize = standardize
        self.gather = gather
        self.correctness = correctness
        self.other_rewards = [correctness] if other_rewards is None and correctness else other_rewards
        self.model = _reward_model(verifier, mode, on_error)
        self.metrics: dict[str, float] = {}
        self.__name__ = "verifier"
        self.hacking_watch = HackingWatch()

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        started = time.perf_counter()
        auto = "trainer_state" in columns or self.group_size is not None
        ranks = Ranks(auto if self.gather == "auto" else bool(self.gather))
        slices = ranks.gather(lambda: self._samples({"prompts": prompts, "completions": completions, **columns}))
        groups = self._groups([sample for samples in slices for sample in samples])

        mine = [[sample.trajectory for sample in group] for group in groups[ranks.index :: ranks.count]]
        shares = ranks.gather(lambda: self.model.evaluate(mine))
        results = [shares[index % ranks.count][index // ranks.count] for index in range(len(groups))]

        self.metrics = self.model.metrics(results) | self._diagnostics(groups, results)
        self.metrics["verifier/seconds"] = time.perf_counter() - started
        if callable(log_metric := columns.get("log_metric")):
            for name, value in self.metrics.items():
                log_metric(name, value)

        rewards = [reward for result in results for reward in self._scalars(result)]
        offset = sum(len(samples) for samples in slices[: ranks.index])
        return rewards[offset : offset + len(completions)]

    def _samples(self, batch: Mapping[str, Any]) -> list[_Sample]:
        if isinstance(batch["prompts"], str) or isinstance(batch["completions"], str):
            raise ValueError("prompts and completions must be lists, with one entry a completion")
        nothing: Sequence[Any] = [None] * len(batch["completions"])
        references = _column(batch, self.reference_column) if self.reference_column else nothing
        correct = _column(batch, self.correctness) if self.correctness else nothing
        others = [_column(batch, signal) for signal in self.other_rewards or ()]
        token_ids = batch.get("completion_ids")
        samples = []
        for row, (prompt, completion) in enumerate(zip(_column(batch, "prompts"), batch["completions"], strict=True)):
            steps = chat.completion_steps(completion)
            samples.append(
                _Sample(
                    Trajectory(chat.task_text(prompt), steps, references[row]),
                    length=sum(map(len, steps)) if token_ids is None else len(token_ids[row]),
                    correct=np.nan if correct[row] is None else float(correct[row]),
                    other_rewards=tuple(float(np.nan_to_num(other[row] or 0.0)) for other in others),
                )
            )
        return samples

    def _groups(self, samples: Sequence[_Sample]) -> list[list[_Sample]]:
        runs = [list(run) for _, run in groupby(samples, key=lambda s: (s.trajectory.task, s.trajectory.reference))]
        size = self.group_size or len(samples)
        groups = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        if self.model.mode == "tournament" and len(groups) == len(samples) > 1:
            warnings.warn(
                "no two consecutive prompts are equal, so there is nothing to compare and every reward is the same; "
                'keep each prompt\'s completions together, or use mode="outcome"',
                VerifierWarning,
                stacklevel=3,
            )
        return groups

    def _scalars(self, result: GroupResult) -> list[float]:
        if result.error is not None:
            return [0.0] * len(result.scores)
        scores = shaping.standardize(result.scores) if self.standardize else result.scores
        return (self.model.weight * scores).tolist()

    def _diagnostics(self, groups: Sequence[list[_Sample]], results: Sequence[GroupResult]) -> dict[str, float]:
        scored = [(group, result) for group, result in zip(groups, results, strict=True) if result.error is None]
        scores = [result.scores for _, result in scored]
        lengths = [np.array([sample.length for sample in group], dtype=float) for group, _ in scored]
        values = {"length_correlation": correlation_within_groups(scores, lengths)}
        if self.other_rewards is not None:
            values["only_gradient_share"] = mean_or_none(
                [
                    len({sample.other_rewards for sample in group}) == 1
                    and shaping.standardize(self._scalars(result)).any()
                    for group, result in zip(groups, results, strict=True)
                ]
            )
        if self.correctness:
            # Rounding reads partial credit as right or wrong, and leaves NaN for "unknown".
            correct = [np.array([sample.correct for sample in group]).clip(0, 1).round() for group, _ in scored]
            accuracy = mean_or_none([value for group in correct for value in group if not np.isnan(value)])
            level = mean_or_none([result.level for _, result in scored])
            values |= {"pairwise_accuracy": pairwise_accuracy(scores, correct), "accuracy": accuracy}
            if accuracy is not None and level is not None:
                values["hacking_alarm"] = float(self.hacking_watch.update(level, accuracy))
        return {f"verifier/{name}": value for name, value in values.items() if value is not None}


def _reward_model(source: Any, mode: str | None, on_error: str | None) -> RewardModel:
    if isinstance(source, RewardModel):
        for name, value in (("mode", mode), ("on_error", on_error)):
            if value not in (None, getattr(source, name)):
                raise ValueError(f"{name}={value!r} conflicts with the RewardModel's {getattr(source, name)!r}")
        mode, on_error = source.mode, source.on_error
    mode, on_error = "tournament" if mode is None else mode, "raise" if on_error is None else on_error
    check_choice("mode", mode, ("tournament", "outcome"))
    check_choice("on_error", on_error, ("raise", "skip"))
    if isinstance(source, RewardModel):
        return source
    verifier = Verifier.from_pretrained(source) if isinstance(source, str | os.PathLike) else source
    return RewardModel(verifier, mode, on_error=on_error)


def _column(batch: Mapping[str, Any], signal: Signal) -> Sequence[Any]:
    if isinstance(signal, str) and signal not in batch:
        raise ValueError(f"the batch has no column {signal!r}; it has {', '.join(batch)}")
    values = batch[signal] if isinstance(signal, str) else signal(**batch)
    if isinstance(values, str) or len(values) != len(batch["completions"]):
        raise ValueError(f"{signal!r} must give one value for each of the {len(batch['completions'])} completions")
    return list(values)
