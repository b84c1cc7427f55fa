"""The last stage of a reward: its metrics, what lay behind each completion's reward, and the saved rollouts."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..files import JsonlLog, Row
from ..rewards import mean_or_none, shaping
from ..rewards.monitor import HackingWatch, correlation_within_groups, pairwise_accuracy
from ..rewards.phrases import Suspect
from ..trajectory import text_of, without_nulls
from ..usage import Usage
from ..verifier import Explanation
from . import chat
from .combine import GroupRewards, outcomes_of

Metrics = dict[str, float | None]

ROLLOUTS_FORMAT_VERSION = 1


def length_correlation(groups: Sequence[GroupRewards]) -> float | None:
    scored = [group for group in groups if group.scores.scored]
    lengths = [np.array([sample.length for sample in group.samples], dtype=float) for group in scored]
    return correlation_within_groups([group.scores.scores for group in scored], lengths)


def only_gradient_share(groups: Sequence[GroupRewards]) -> float | None:
    """The share of groups in which the other rewards tie and ours do not."""
    only_gradient = []
    for group in groups:
        others_tie = len({sample.other_rewards for sample in group.samples}) == 1
        paid = np.concatenate(group.advantages or [group.totals])
        only_gradient.append(others_tie and bool(shaping.standardize(paid).any()))
    return mean_or_none(only_gradient)


def against_correctness(groups: Sequence[GroupRewards], watch: HackingWatch | None) -> Metrics:
    """Accuracy, and how well the judge follows it. `watch` is told of the batch, if one is given."""
    scored = [group for group in groups if group.scores.scored]
    graded = [group for group in groups if group.scores.error is None]
    # Rounding reads partial credit as right or wrong.
    right = [value for group in graded for value in outcomes_of(group.samples).clip(0, 1).round()]
    accuracy = mean_or_none([value for value in right if not math.isnan(value)])
    level = mean_or_none([group.scores.level for group in scored])
    outcomes = [outcomes_of(group.samples) for group in scored]
    metrics = {
        "accuracy": accuracy,
        "pairwise_accuracy": pairwise_accuracy([group.scores.scores for group in scored], outcomes),
    }
    if watch and accuracy is not None and level is not None:
        metrics["hacking_alarm"] = float(watch.update(level, accuracy))
    return metrics


def referee_costs(groups: Sequence[GroupRewards]) -> Metrics:
    verdicts = [group.scores.referee for group in groups if group.scores.referee]
    usage = sum((verdict.usage for verdict in verdicts), Usage())
    return {
        "referee_groups": sum(verdict.error is None for verdict in verdicts),
        "referee_failures": sum(verdict.error is not None for verdict in verdicts),
        "referee_tokens": usage.prompt_tokens + usage.output_tokens,
        "referee_seconds": usage.seconds,
    }


def savings(groups: Sequence[GroupRewards]) -> Metrics:
    """What was not asked has no exact cost, so it is priced like the batch's other completions."""
    skipped = [group for group in groups if not group.scores.scored and group.scores.error is None]
    scored = [group for group in groups if group.scores.scored]
    metrics: Metrics = {"skipped_groups": len(skipped), "skipped_share": len(skipped) / len(groups) if groups else None}
    if scored:
        ratio = sum(len(group.samples) for group in skipped) / sum(len(group.samples) for group in scored)
        metrics["saved_prompts_estimate"] = ratio * sum(group.scores.usage.prompts for group in scored)
        metrics["saved_tokens_estimate"] = ratio * sum(group.scores.usage.prompt_tokens for group in scored)
    return metrics


def step_rows(groups: Sequence[GroupRewards], completions: int) -> list[Row]:
    """A row for each step of the first `completions` whose steps were scored."""
    places = [(group, index) for group in groups for index in range(len(group.samples))]
    with_steps = [(group, index) for group, index in places if group.scores.progress[index] is not None]
    rows = []
    for number, (group, index) in enumerate(with_steps[:completions]):
        trajectory = group.samples[index].trajectory
        for step, text in enumerate(trajectory.steps):
            row = {
                "completion": number,
                "task": text_of(trajectory.task),
                "part": step + 1,
                "text": text,
                "score": float(np.asarray(group.scores.progress[index])[step]),
                "reward": float(group.step_rewards[index][step]),
                "advantage": None if group.advantages is None else float(group.advantages[index][step]),
            }
            rows.append(row)
    return rows


def explain(group: GroupRewards, number: int, index: int) -> Row:
    """What lay behind the reward of completion `index` of group `number`. What was not scored is `None` or empty."""
    scores = group.scores
    explanation, progress = scores.explanations[index], scores.progress[index]
    details = asdict(explanation) if explanation else asdict(Explanation(0.0, {}, [], [])) | {"plea": None}
    steps = []
    if progress is not None:
        credited = zip(group.samples[index].trajectory.steps, progress, scores.step_scores[index], strict=True)
        steps = [
            {"text": text, "score": float(score), "credit": float(scores.weight * credit)}
            for text, score, credit in credited
        ]
    return details | {
        "group": number,
        "score": None if np.isnan(scores.scores[index]) else float(scores.scores[index]),
        "referee_score": float(scores.referee.scores[index]) if scores.referee and not scores.referee.error else None,
        "reward": float(group.totals[index]),
        "cut_off": group.samples[index].turns[-1].cut_off,
        "error": scores.error,
        "steps": steps,
    }


def rollout_row(group: GroupRewards, number: int, index: int) -> Row:
    """One completion with all that its judge read, as `llmv audit` and `llmv inspect` take it."""
    sample = group.samples[index]
    trajectory = sample.trajectory
    row: Row = {
        "format_version": ROLLOUTS_FORMAT_VERSION,
        "group": number,
        "prompt": chat.as_messages(trajectory.task),
        "completion": chat.as_messages(sample.turns),
        "label": None if math.isnan(sample.correct) else sample.correct,
        "reference": trajectory.reference,
        "reward": float(group.totals[index]),
        "advantage": float(group.totals[index] - group.totals.mean()),
        "verifier": explain(group, number, index),
    }
    if trajectory.images:  # They are not saved. Their empty blocks stop an audit from judging without them.
        row["prompt"].append({"role": "user", "content": [{"type": "image"}] * len(trajectory.images)})
    if trajectory.criteria is not None:
        row["rubric"] = without_nulls(sample.rubric) if trajectory.criteria.items else None
    if trajectory.evidence is not None:
        row["evidence"] = trajectory.evidence
    if index == 0 and group.suspects:
        row["suspects"] = suspect_rows(group.suspects)
    return row


def suspect_rows(suspects: Sequence[Suspect]) -> list[Row]:
    return [{"phrase": suspect.phrase, "overpaid": suspect.overpaid} for suspect in suspects]


class RolloutFile:
    """A JSONL file of rollouts, which grows with each call of the reward and which processes may share."""

    def __init__(self, path: Path) -> None:
        self._log = JsonlLog(path)
        self._calls = 0

    def add(self, groups: Sequence[GroupRewards], step: int | None, training: bool) -> None:
        self._calls += 1
        shared = {"step": self._calls if step is None else step, "split": "train" if training else "eval"}
        rows = [
            rollout_row(group, number, index) | shared
            for number, group in enumerate(groups)
            for index in range(len(group.samples))
        ]
        path = self._log.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if self._calls == 1:
                for _ in self._log.numbered():  # Finds a line that a kill has torn, so that it is not appended to.
                    pass
            self._log.append(rows)
