"""Which samples form a group, and the second stage of a reward: the ranks score whole groups in turn."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby, takewhile
from typing import TypeVar

from ..rewards import GroupScores, RewardSource
from ..trajectory import Task, Trajectory, Turn
from .batch import Sample
from .distributed import Ranks

T = TypeVar("T")
SampleGroup = Sequence[Sample]


@dataclass(frozen=True)
class GroupedBatch:
    """Every rank's samples in their groups. `local_rows` has the group, and the index in it, of each of this rank's."""

    groups: list[list[Sample]]
    local_rows: list[tuple[int, int]]

    @classmethod
    def of(
        cls, slices: Sequence[Sequence[Sample]], rank: int, trainers_size: int | None, size: int | None
    ) -> "GroupedBatch":
        samples = [sample for rank_samples in slices for sample in rank_samples]
        groups = find_groups(samples, trainers_size, size)
        places = {row: (number, index) for number, rows in enumerate(groups) for index, row in enumerate(rows)}
        first = sum(map(len, slices[:rank]))
        local_rows = [places[row] for row in range(first, first + len(slices[rank]))]
        return cls([[samples[row] for row in rows] for rows in groups], local_rows)


def find_groups(samples: Sequence[Sample], trainers_size: int | None, size: int | None) -> list[list[int]]:
    """Find each group's rows: by their ids, or as the trainer drew them, or as runs of equal prompts."""
    if any(sample.group_id is not None for sample in samples):
        by_id: dict[Hashable, list[int]] = {}
        for row, sample in enumerate(samples):
            by_id.setdefault(sample.group_id, []).append(row)
        return list(by_id.values())
    rows = range(len(samples))
    if trainers_size:  # Prompts may differ within the trainer's group, as each environment adds its own observation.
        return _cut(rows, size if size and trainers_size % size == 0 else trainers_size)
    runs = [list(run) for _, run in groupby(rows, key=lambda row: samples[row].problem)]
    return [group for run in runs for group in _cut(run, size or len(run))]


def _cut(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def score_groups(
    ranks: Ranks, model: RewardSource, groups: Sequence[SampleGroup], wanted: Sequence[bool]
) -> list[GroupScores]:
    """Score the `wanted` groups, unless that was done early. Ranks take them in turn, and each gets all the results."""
    trajectories = [[sample.trajectory for sample in group] for group in groups]
    scored = {}
    numbers = []
    for number in compress(range(len(groups)), wanted):
        early = [sample.early_scores for sample in groups[number] if sample.early_scores]
        if len(early) == len(groups[number]):
            scored[number] = GroupScores.join(early)
        else:
            numbers.append(number)

    def score_own_share() -> dict[int, GroupScores]:
        own = numbers[ranks.index :: ranks.count]
        shown = [trajectories[number] for number in own]
        if model.mode == "tournament":
            shown = [_side_by_side(group) for group in shown]
        return {number: replace(scores, source=None) for number, scores in zip(own, model.evaluate(shown), strict=True)}

    scored |= {number: scores for share in ranks.gather(score_own_share) for number, scores in share.items()}
    return [scored.get(number) or GroupScores.unscored(group) for number, group in enumerate(trajectories)]


def _side_by_side(group: list[Trajectory]) -> list[Trajectory]:
    """A comparison shows one task: what all the prompts begin with. Each attempt opens with the rest of its own."""
    references = {trajectory.reference for trajectory in group}
    if len({trajectory.task for trajectory in group}) == len(references) == 1:
        return group
    shared, rests = _split_tasks([trajectory.task for trajectory in group])
    shown = []
    for trajectory, rest in zip(group, rests, strict=True):
        reference = trajectory.reference
        if len(references) > 1 and reference:
            rest, reference = [*rest, Turn("reference", (reference,))], None
        task = shared or "Each attempt begins with its own task."
        shown.append(replace(trajectory, task=task, steps=[*rest, *trajectory.steps], reference=reference))
    return shown


def _split_tasks(tasks: Sequence[Task]) -> tuple[Task, list[list[Turn]]]:
    """Give the lines or turns that all the tasks begin with, and the rest of each."""
    texts = [task for task in tasks if isinstance(task, str)]
    if len(texts) == len(tasks):
        shared_text = "".join(_common_start([text.splitlines(keepends=True) for text in texts]))
        rests = [text[len(shared_text) :].strip() for text in texts]
        return shared_text.strip(), [[Turn("user", (rest,))] if rest else [] for rest in rests]
    conversations = [[Turn("user", (task,))] if isinstance(task, str) else list(task) for task in tasks]
    shared = _common_start(conversations)
    return tuple(shared), [turns[len(shared) :] for turns in conversations]


def _common_start(sequences: Sequence[Sequence[T]]) -> list[T]:
    alike = takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    return [items[0] for items in alike]
