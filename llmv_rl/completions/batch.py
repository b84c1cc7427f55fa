"""The first stage of a reward: a trainer's batch of columns becomes one checked `Sample` a completion."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..criteria import Criteria
from ..errors import needs_extra
from ..rewards import GroupScores
from ..rubrics import USUAL_COLUMNS, evidence_of, rubric_of
from ..tables import parse_cell
from ..trajectory import Frame, SplitText, Task, Trajectory, Turn, count_characters, is_missing, without_nulls
from . import chat
from .columns import Batch, ColumnOrFunction, column, name_of, numbers
from .decoding import Decoded, read_generated
from .steps import DEFAULT_MAX_STEPS, DEFAULT_SPLIT, Layout, Split, Steps
from .template import ChatTemplate
from .tokens import TokenBatch
from .trl import Policy, TrlCall

# Outcomes that differ by less, as a float32 does from its float64, are the same outcome.
OUTCOME_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Sample:
    """One completion, with all that the later stages need of its row.

    Attributes:
        token_counts: for each step, how many tokens the policy wrote, or else how many characters it has.
        length: in tokens if the batch has them, and else in characters.
        correct: its outcome, or NaN if that is unknown.
        extra_reward: the weighted sum of the guard's other small rewards.
        other_rewards: the run's other rewards, for the metrics.
        rubric: the row's rubric as it was given, to be saved.
        early_scores: its scores as a group of one, if it was scored before the rest of its group had ended.
    """

    trajectory: Trajectory
    token_counts: Sequence[int]
    length: int
    correct: float = math.nan
    extra_reward: float = 0.0
    other_rewards: tuple[float, ...] = ()
    group_id: Hashable = None
    rubric: Any = None
    early_scores: GroupScores | None = None

    @property
    def problem(self) -> tuple[Any, ...]:
        """What the completions of one group have in common."""
        return self.trajectory.task, self.trajectory.reference, self.trajectory.images, self.trajectory.criteria

    @property
    def turns(self) -> Sequence[Turn]:
        return self.trajectory.prefixes[-1] if isinstance(self.trajectory, SplitText) else self.trajectory.steps


class Completion(NamedTuple):
    """A completion's turns, its steps if it was cut into some, and the size of each step."""

    turns: Sequence[Turn]
    steps: Steps | None
    token_counts: Sequence[int]


@dataclass(frozen=True)
class BatchReader:
    """Where in a batch each thing is to be found. The fields are those of `VerifierReward`.

    With a `split`, each completion is cut into steps.
    """

    reference_column: str | None = None
    criteria_column: str | bool | None = None
    evidence: ColumnOrFunction | None = None
    tools: str | Sequence[Any] | bool | None = None
    correctness: ColumnOrFunction | None = None
    other_rewards: Sequence[ColumnOrFunction] = ()
    extra_rewards: Sequence[tuple[ColumnOrFunction, float]] = ()
    tokenizer: Any = None
    split: Split | None = None
    max_steps: int = DEFAULT_MAX_STEPS

    def read(self, batch: Batch, tokens: TokenBatch | None = None) -> list[Sample]:
        """Read each row. With `tokens`, the judge reads what they decode to, and steps are counted in tokens."""
        if tokens is None:
            completions = [self._from_turns(turns) for turns in read_turns(batch, self.tokenizer)]
        else:
            texts = tokens.texts() if batch["completions"] is None else batch["completions"]
            batch = {**batch, "completions": texts, "completion_ids": tokens.ids}
            completions = self._from_tokens(batch, tokens)

        nothing: Sequence[Any] = [None] * len(completions)
        problems, tools = _read_problems(batch), self._read_tools(batch)
        references = column(batch, self.reference_column) if self.reference_column else nothing
        evidence = column(batch, self.evidence) if self.evidence else nothing
        rubric_column = self._rubric_column(batch)
        rubrics = column(batch, rubric_column) if rubric_column else nothing
        group_ids = nothing if batch.get("group_ids") is None else [_group_id(v) for v in column(batch, "group_ids")]
        correct, extra_rewards, other_rewards = self._read_rewards(batch)
        token_ids = batch.get("completion_ids")

        samples = []
        for row, completion in enumerate(completions):
            trajectory = Trajectory(
                _with_tools(problems[row].task, tools[row]),
                completion.turns,
                references[row],
                criteria=_read_rubric(rubrics[row], row) if rubric_column else None,
                evidence=evidence_of(without_nulls(evidence[row])) if self.evidence else None,
                images=problems[row].images,
            )
            sample = Sample(
                _with_steps(trajectory, completion.steps) if completion.steps else trajectory,
                completion.token_counts,
                length=sum(completion.token_counts) if token_ids is None else len(token_ids[row]),
                correct=correct[row],
                extra_reward=extra_rewards[row],
                other_rewards=tuple(other_rewards[row]),
                group_id=group_ids[row],
                rubric=rubrics[row],
            )
            samples.append(sample)
        return samples

    def _from_turns(self, turns: Sequence[Turn]) -> Completion:
        if self.split is None:
            return Completion(turns, None, [count_characters(turns)])
        layout = Layout.of(turns)
        steps = layout.cut(layout.find_cuts(self.split, self.max_steps))
        return Completion(turns, steps, [len(text) for text in steps.texts])

    def _from_tokens(self, batch: Batch, tokens: TokenBatch) -> list[Completion]:
        policy = Policy.of(batch)
        template = policy.template if policy else tokens.template
        completions = []
        for ids, own, opened in zip(tokens.ids, tokens.own, _opens_thinking(batch, template), strict=True):
            decoded = Decoded(ids, own.tolist(), template, opened)
            turns = chat.with_cut_off(decoded.turns) if _is_cut_off(ids, template, policy) else decoded.turns
            if self.split is None:
                completions.append(Completion(turns, None, [int(own.sum())]))
                continue
            token_cuts, cuts = decoded.find_cuts(self.split, self.max_steps)
            steps = decoded.layout.cut(cuts)
            steps.prefixes[-1] = tuple(turns)
            completions.append(Completion(turns, steps, [int(step.sum()) for step in np.split(own, token_cuts)]))
        return completions

    def _rubric_column(self, batch: Batch) -> str | None:
        if isinstance(self.criteria_column, str) or self.criteria_column is False:
            return self.criteria_column or None
        found = [name for name in USUAL_COLUMNS if batch.get(name) is not None]
        if len(found) > 1:
            raise ValueError(f"the batch has the columns {' and '.join(found)}; name the rubric with criteria_column=")
        return found[0] if found else None

    def _read_tools(self, batch: Batch) -> list[str]:
        if isinstance(self.tools, str):
            return [_list_tools(cell) for cell in column(batch, self.tools)]
        tools = self.tools
        if tools is True:
            trl = TrlCall.of(batch)
            tools = getattr(trl.trainer, "tools", None) if trl else None
        return [_list_tools(None if tools is False else tools)] * len(batch["completions"])

    def _read_rewards(self, batch: Batch) -> tuple[list[float], list[float], list[list[float]]]:
        """Each row's correctness, the sum of its extra rewards, and its other rewards. A function is called once."""
        count = len(batch["completions"])
        read: dict[int, list[float]] = {}
        for source in [self.correctness, *self.other_rewards, *(source for source, _ in self.extra_rewards)]:
            if source and id(source) not in read:
                read[id(source)] = numbers(batch, source)

        correct = [math.nan] * count
        if self.correctness:
            correct = [_outcome(value, row, self.correctness) for row, value in enumerate(read[id(self.correctness)])]
        extras = np.zeros(count)
        for source, weight in self.extra_rewards:
            extras += weight * np.nan_to_num(read[id(source)])
        others = [read[id(source)] for source in self.other_rewards]
        return correct, extras.tolist(), np.nan_to_num(others).reshape(len(others), count).T.tolist()


def read_turns(batch: Batch, tokenizer: Any = None) -> list[list[Turn]]:
    """Read each completion's turns. The policy's template, TRL's or else `tokenizer`'s, says where its thinking is."""
    completions = column(batch, "completions")
    policy = Policy.of(batch)
    template = policy.template if policy else ChatTemplate.of(tokenizer)
    token_ids = batch.get("completion_ids") if policy or tokenizer is not None else None
    if token_ids is None or len(token_ids) != len(completions):
        token_ids = [None] * len(completions)

    read = []
    for completion, ids, opened in zip(completions, token_ids, _opens_thinking(batch, template), strict=True):
        turns = read_generated(completion, ids, template, opened)
        read.append(chat.with_cut_off(turns) if ids is not None and _is_cut_off(ids, template, policy) else turns)
    return read


def replies(batch: Batch, tokenizer: Any = None) -> list[str]:
    """Give what the policy said in each completion, without its thinking or its tools' output, for a checker to grade.

    `batch` is all that a reward function is called with. Under TRL it tells of the policy's template; elsewhere, give
    the policy's `tokenizer`.

    >>> replies({"prompts": ["2 + 3?"], "completions": ["<think>Perhaps 6.</think>It is 5."]})
    ['It is 5.']
    """
    return [chat.reply_text(turns) for turns in read_turns(batch, tokenizer)]


def split_into_steps(
    trajectory: Trajectory, split: Split = DEFAULT_SPLIT, max_steps: int = DEFAULT_MAX_STEPS
) -> SplitText:
    """Cut a trajectory of turns into the steps that the process mode scores."""
    layout = Layout.of(trajectory.steps)
    return _with_steps(trajectory, layout.cut(layout.find_cuts(split, max_steps)))


def _with_steps(trajectory: Trajectory, steps: Steps) -> SplitText:
    fields: dict[str, Any] = vars(trajectory) | {"steps": steps.texts}
    return SplitText(**fields, prefixes=steps.prefixes)


def _opens_thinking(batch: Batch, template: ChatTemplate) -> list[bool]:
    """For each prompt, whether its completion starts inside its thinking. A group's prompt is rendered once."""
    opened: list[bool] = []
    previous = None
    for prompt in column(batch, "prompts"):
        is_repeat = bool(opened) and (prompt is previous or repr(prompt) == repr(previous))
        opened.append(opened[-1] if is_repeat else template.opens_thinking(prompt))
        previous = prompt
    return opened


def _is_cut_off(ids: Sequence[int], template: ChatTemplate, policy: Policy | None) -> bool:
    if policy is None or not policy.max_length or len(ids) < policy.max_length:
        return False
    return ids[-1] != getattr(template.tokenizer, "eos_token_id", None) and not template.is_control(ids[-1])


def _read_problems(batch: Batch) -> list[chat.Problem]:
    prompts = column(batch, "prompts")
    images: Sequence[Any] = [None] * len(prompts)
    if "images" in batch:
        images = column(batch, "images")
    elif "image" in batch:
        images = [None if image is None else [image] for image in column(batch, "image")]

    copies: dict[Frame, Frame] = {}  # A group's equal images are kept, and sent to other ranks, once.
    problems = []
    for prompt, given in zip(prompts, images, strict=True):
        task, frames = chat.read_prompt(prompt, () if given is None else given)
        problems.append(chat.Problem(task, tuple(copies.setdefault(frame, frame) for frame in frames)))
    return problems


def _read_rubric(cell: Any, row: int) -> Criteria:
    try:
        return rubric_of(cell)
    except ValueError as error:
        raise ValueError(f"the criteria of row {row}: {error}") from None


def _outcome(value: float, row: int, source: ColumnOrFunction) -> float:
    if abs(value) > 1 + OUTCOME_TOLERANCE:
        raise ValueError(
            f"correctness must be 1 for a right answer and no less than -1 for a wrong one, but {name_of(source)} "
            f"gives row {row} {value:g}; divide it by its largest value"
        )
    return 1.0 if value > 1 - OUTCOME_TOLERANCE else float(value)


def _group_id(value: Any) -> Hashable:
    value = value.tolist() if hasattr(value, "tolist") else value  # A tensor hashes by its address.
    if is_missing(value) or not isinstance(value, Hashable):
        raise ValueError(f"each of group_ids must be a number, a string or a tuple, not {value!r:.40}")
    return value


def _with_tools(task: Task, tools: str) -> Task:
    if not tools:
        return task
    return f"{task}\n\n{tools}" if isinstance(task, str) else (*task, Turn("system", (tools,)))


def _list_tools(cell: Any) -> str:
    tools = without_nulls(parse_cell(without_nulls(cell)))
    if not isinstance(tools, list):
        tools = [tools] if evidence_of(tools).strip() else []
    schemas = [evidence_of(_schema(tool) if callable(tool) else tool) for tool in tools]
    return "\n".join(["These tools may be called:", *schemas]) if schemas else ""


def _schema(function: Any) -> Any:
    """The definition that a chat template shows the policy."""
    with needs_extra("local"):
        from transformers.utils import get_json_schema
    return get_json_schema(function)
