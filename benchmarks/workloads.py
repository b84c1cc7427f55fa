"""What `scoring.py` scores."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmv_envs.math.problems import COLUMNS, generated_problems
from llmv_rl import RewardModel, Trajectory, Verifier
from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.scale import SCALES, Scale
from llmv_rl.tables import read_rows

Groups = list[list[Trajectory]]
Rounds = list[list[tuple[Prompt, Reading]]]

_VIRTUES = "correct complete clear brief polite orderly rigorous honest relevant original consistent readable"
SHORT_CRITERIA = {each: f"Is the attempt {each}?" for each in _VIRTUES.split()}


@dataclass(frozen=True)
class Workload:
    mode: str
    criteria: str | dict[str, str] | None
    groups: Groups
    style: str = "paper"
    schedule: str = "pivot"

    @property
    def scale(self) -> Scale:
        return SCALES["letters" if self.style == "paper" else "yes_no"]

    def run(self, backend: Any) -> list[Any]:
        """Score the groups from cold: the backend first forgets what it kept of earlier runs."""
        backend.forget()
        verifier = Verifier(backend, self.criteria, style=self.style, min_mass=0)
        return RewardModel(verifier, self.mode, schedule=self.schedule).evaluate(self.groups)

    def warm_up(self) -> "Workload":
        """Give a workload of two steps of two trajectories."""
        return replace(self, groups=[[Trajectory(each.task, each.steps[:2]) for each in self.groups[0][:2]]])


class Texts:
    """Cuts text of a wanted length from a MATH file's solutions or, without one, from generated sums."""

    def __init__(self, tokenizer: Any, path: Any = None) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(0)
        if path:
            self._pool = [row.values["solution"] for row in read_rows(path, COLUMNS, [("solution",)]) if not row.fault]
        else:
            self._pool = [f"{each.problem} It is {each.answer}." for each in generated_problems("train").problems]

    def cut(self, tokens: int) -> str:
        ids: list[int] = []
        while len(ids) < tokens:
            ids += self._tokenizer.encode(self._rng.choice(self._pool) + "\n", add_special_tokens=False)
        return self._tokenizer.decode(ids[:tokens])

    def groups(self, count: int, size: int, tokens: int, task_tokens: int = 80) -> Groups:
        tasks = [self.cut(task_tokens) for _ in range(count)]
        return [[Trajectory(task, self.cut(tokens)) for _ in range(size)] for task in tasks]

    def in_steps(self, count: int, steps: int, tokens: int) -> Groups:
        return [[Trajectory(self.cut(80), [self.cut(tokens // steps) for _ in range(steps)])] for _ in range(count)]


def episodes(count: int) -> Groups:
    rng = np.random.default_rng(0)
    videos = (list(rng.integers(0, 256, (10, 256, 256, 3), dtype=np.uint8)) for _ in range(count))
    return [[Trajectory("pick up the ketchup and put it in the tray", video)] for video in videos]


TEXT_WORKLOADS: dict[str, Callable[[Texts, int], Workload]] = {
    "default": lambda texts, groups: Workload("outcome", None, texts.groups(64 * groups, 8, 300), "plain"),
    "short": lambda texts, groups: Workload("outcome", None, texts.groups(256 * groups, 2, 8, 20), "plain"),
    "tournament": lambda texts, groups: Workload("tournament", "math", texts.groups(groups, 8, 300)),
    "short_tournament": lambda texts, groups: Workload(
        "tournament", None, texts.groups(32 * groups, 8, 8, 20), "plain", "seeded"
    ),
    "tournament_16": lambda texts, groups: Workload("tournament", "math", texts.groups(groups, 16, 512)),
    "seeded_16": lambda texts, groups: Workload("tournament", "math", texts.groups(groups, 16, 512), "plain", "seeded"),
    "rubric": lambda texts, groups: Workload("outcome", SHORT_CRITERIA, texts.groups(groups, 16, 300)),
    "outcome": lambda texts, groups: Workload("outcome", "math", texts.groups(8 * groups, 8, 300)),
    "steps": lambda texts, groups: Workload("process", "math", texts.in_steps(groups, 10, 300)),
}


class Recorder:
    """Passes prompts to a backend and keeps them with their readings, for a peer to repeat.

    A session's second call depends on its first, so it goes in the next of the `rounds`.
    """

    def __init__(self, backend: Any, rounds: Rounds | None = None) -> None:
        self._backend, self._calls = backend, 0
        self.rounds = [] if rounds is None else rounds
        if hasattr(backend, "session"):
            self.session = lambda: Recorder(backend.session(), self.rounds)

    @property
    def session_characters(self) -> int:
        return getattr(self._backend, "session_characters", 0)

    def forget(self) -> None:
        self._backend.forget()

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        readings = self._backend.read(prompts, scale)
        if self._calls == len(self.rounds):
            self.rounds.append([])
        self.rounds[self._calls] += zip(prompts, readings, strict=True)
        self._calls += 1
        return readings


class OneGroupAtATime:
    """Passes each group's prompts to a backend in a call of their own, so that no forward pass holds two groups."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def session(self) -> Any:
        return self._backend.session()  # Without `session_characters`, each group gets a session to itself.

    def forget(self) -> None:
        self._backend.forget()

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        groups: dict[int, list[Prompt]] = {}
        for prompt in prompts:
            groups.setdefault(prompt.group, []).append(prompt)
        readings: dict[Prompt, Reading] = {}
        for group in groups.values():
            readings.update(zip(group, self._backend.read(group, scale), strict=True))
        return [readings[prompt] for prompt in prompts]


class PassCounter:
    """Counts the in-process backend's forward passes and their tokens, where the model embeds them."""

    def __init__(self, backend: Any) -> None:
        self._embeddings = backend.source.model.get_input_embeddings()
        self.passes = 0
        self.tokens = 0

    def __enter__(self) -> "PassCounter":
        self._hook = self._embeddings.register_forward_pre_hook(self._count)
        return self

    def __exit__(self, *error: object) -> None:
        self._hook.remove()

    def _count(self, module: object, inputs: Sequence[Any]) -> None:
        self.passes += 1
        self.tokens += inputs[0].numel()
