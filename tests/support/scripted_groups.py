"""The same problems and replies for every trainer, and the advantages that `GRPOTrainer` gives them.

tests/other_trainers/test_trl.py holds the real `GRPOTrainer` to `expected_advantages`. The other trainers cannot share
an environment with it, so they are held to that function.
"""

import asyncio
import re
import time
from collections import Counter

import numpy as np

GROUP_SIZE = 4
RUBRIC = ["Shows its work", "Is right"]


def question(problem):
    return f"What is {problem} + 1?"


def reply(problem, attempt):
    """Of four problems, the first is never solved, the next two are at times, and the last always is."""
    is_right = attempt % GROUP_SIZE < (0, 1, 2, GROUP_SIZE)[problem % 4]
    return f"Try {attempt} at {problem}{', with care' * (attempt % 3)}.\n\nIt is \\boxed{{{problem + is_right}}}"


def row(problem):
    prompt = [{"role": "user", "content": question(problem)}]
    return {"prompt": prompt, "answer": str(problem + 1), "rubric": RUBRIC if problem % 2 else ["Is polite"]}


def is_right(completions, answer, **_):
    return [float(f"{{{gold}}}" in messages[-1]["content"]) for messages, gold in zip(completions, answer, strict=True)]


def expected_advantages(reward, problems, tokenizer, stop=None):
    """By reply, after one plain call of `reward` on the problems' groups."""
    rows = [row(problem) for problem in problems for _ in range(GROUP_SIZE)]
    replies = [reply(problem, attempt) for problem in problems for attempt in range(GROUP_SIZE)]
    columns = {name: [each[name] for each in rows] for name in ("answer", "rubric")}
    columns["completion_ids"] = [tokenizer.encode(text + (stop or tokenizer.eos_token)) for text in replies]
    completions = [[{"role": "assistant", "content": text}] for text in replies]
    rewards = np.reshape(reward([each["prompt"] for each in rows], completions, **columns), (-1, GROUP_SIZE))
    return dict(zip(replies, (rewards - rewards.mean(axis=1, keepdims=True)).ravel().tolist(), strict=True))


class Engine:
    """Stands in for the generation engine. It finishes one rollout every `seconds_each`, in the order of asking."""

    def __init__(self, tokenizer, seconds_each=0.0, write=None):
        self.tokenizer, self.seconds_each = tokenizer, seconds_each
        self._write = write or (lambda problem, attempt, context: reply(problem, attempt))
        self._attempts, self._free_at = Counter(), 0.0

    async def tokens(self, prompt_ids):
        context = self.tokenizer.decode(prompt_ids)
        problem = int(re.search(r"What is (\d+)", context)[1])
        attempt = self._attempts[context] % GROUP_SIZE
        self._attempts[context] += 1
        self._free_at = max(self._free_at, time.monotonic()) + self.seconds_each
        await asyncio.sleep(self._free_at - time.monotonic())
        return self.tokenizer.encode(self._write(problem, attempt, context) + self.tokenizer.eos_token)
