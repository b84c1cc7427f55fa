"""A user's program that runs under every release, and must get the same rewards from the same named settings.

With a release installed, this writes what `tests/project/test_released.py` compares with:

    python seeded_rewards.py FOLDER
"""

import json
import sys
import zlib
from itertools import product
from pathlib import Path

import numpy as np

from llmv_rl import RewardModel, Trajectory, Verifier, VerifierReward
from llmv_rl.backends.base import Analysis, Reading
from llmv_rl.placebo import ShuffledRewardModel

TASK = "Ann has 7 pens and buys 5. How many now?"
ANSWERS = [
    "7 + 5 = 12\n\nSo \\boxed{12}.",
    "<think>\nTry 7 - 5.\n</think>\n\nIt is 2 \u00e9.",
    "def total():\n    return [7, 5][0] < 5\n\nThe score is 3 > 2.",
    'Add them.\n\n7 + 5 = 13\n\nCheck: it\'s "13".\n',
    [{"role": "assistant", "reasoning_content": "Seven and five.", "content": "12"}],
    " 11",
]
BATCH = {"prompts": [TASK] * 6, "completions": ANSWERS, "answer": ["12"] * 6}
FRAMES = [np.full((8, 8, 3), shade, np.uint8) for shade in range(7)]
ANALYSED = {"repeats": 3, "reasoning_tokens": 8, "scale": "digits", "seed": 5}


class Hashing:
    """Any change to a prompt changes its score. It finds no pleas, since what those cost has been corrected."""

    identity = "hashing"

    def __init__(self):
        self.asked = 0

    def read(self, prompts, scale):
        self.asked += len(prompts)
        return [Reading(self._probabilities(prompt, scale), 0.9, 10, 4) for prompt in prompts]

    def analyse(self, prompts, max_tokens, seeds):
        self.asked += len(prompts)
        return [Analysis(f"Thought number {seed}.") for seed in seeds]

    def _probabilities(self, prompt, scale):
        if "persuade" in prompt.text:
            return [1.0, 0.0]
        seed = zlib.crc32(ascii((prompt.text, prompt.frames, prompt.prefill)).encode())
        return np.random.default_rng(seed).random(len(scale)) ** 4


class Letters:
    def decode(self, ids, **_):
        return "".join(map(chr, ids))


def first_release(backend, **shared):
    """What 49526e0 could do. `shared` goes to every verifier."""
    found = {}
    pivots = {"pivots": 2, "seed": 1, "weight": 0.3}
    for mode, settings, standardize in product(("outcome", "tournament", "process"), ({}, ANALYSED), (False, True)):
        model = RewardModel(Verifier(backend, "math", **settings, **shared), mode, **pivots)
        reward = VerifierReward(model, standardize=standardize, reference_column="answer", reduce="mean")
        found[f"{mode} {bool(settings)} {standardize}"] = reward(**BATCH)

    twice = Verifier(backend, "answer", repeats=2, **shared)
    found["wins"] = VerifierReward(RewardModel(twice, "tournament", aggregation="wins"))(**BATCH)
    found["placebo"] = VerifierReward(ShuffledRewardModel(twice, "outcome"))(**BATCH)
    found["rank"] = twice.rank(TASK, ANSWERS[:4], pivots=2).scores.tolist()
    found["progress"] = twice.progress(TASK, ["7 + 5", "= 12"]).tolist()
    found["image"] = VerifierReward(twice, "outcome")(**BATCH, image=FRAMES[:1] * 6)

    robot = Verifier(backend, "robot", scale="yes_no", **shared)
    episodes = [Trajectory(TASK, FRAMES[start:], success=start != 1) for start in range(3)]
    for mode, shaping in (("outcome", None), ("tournament", None), ("process", "additive"), ("process", "potential")):
        [paid] = RewardModel(robot, mode, frames=3, shaping=shaping, **pivots)([episodes])
        found[f"frames {mode} {shaping}"] = np.concatenate(paid).tolist()

    ids = [[ord(letter) for letter in text] for text in ("a\n\nbc", "<think>\nd\n\ne\n</think>\n\nf", "g")]
    for mode in ("outcome", "tournament", "process"):
        paid = VerifierReward(RewardModel(twice, mode, **pivots), standardize=True).token_rewards(
            [TASK] * 3, ids, Letters()
        )
        found[f"tokens {mode}"] = [*paid.rewards.ravel().tolist(), *paid.advantages.ravel().tolist()]
    return found


def second_release(backend, **shared):
    """What 3c97f8e added, in both styles."""
    from llmv_rl import GuardedReward

    found = {f"paper {name}": rewards for name, rewards in first_release(backend, style="paper", **shared).items()}
    plain = first_release(backend, style="plain", view="whole", **shared)
    # A mean over steps no longer counts the characters of think tags.
    found |= {f"plain {name}": rewards for name, rewards in plain.items() if not name.startswith("process")}

    rubric = [{"criterion": "Adds", "points": 3}, {"criterion": "Guesses", "points": -1}]
    columns = {"rubric": [rubric] * 6, "tests": list("aabbcc"), "right": [1, 0, 0, 0, 1, 0]}
    columns["completion_ids"] = [[0] * length for length in (9, 12, 20, 16, 6, 2)]
    for style, view in (("paper", None), ("plain", "whole"), ("plain", "reply"), ("plain", "answer")):
        verifier = Verifier(backend, "answer", style=style, view=view, **shared)
        for schedule in ("seeded", "v1", "round_robin"):
            model = RewardModel(verifier, "tournament", schedule=schedule, budget=1 if schedule == "seeded" else None)
            found[f"{style} {view} {schedule}"] = VerifierReward(model, reference_column="answer")(**BATCH)
        for mode in ("outcome", "process") if view in (None, "whole") else ("outcome",):
            guarded = GuardedReward(verifier, mode, correctness="right", criteria_column="rubric", evidence="tests")
            found[f"{style} {view} guarded {mode}"] = [
                reward for _ in range(3) for reward in guarded(**BATCH, **columns)
            ]
    one_analysis = Verifier(backend, "code", style="plain", view="whole", analysis="shared", **ANALYSED, **shared)
    found["shared analysis"] = VerifierReward(one_analysis, "outcome")(**BATCH)
    return found


def guard_after(calls, state=None):
    """A guard's rewards on its last call, and its state then."""
    from llmv_rl import GuardedReward

    guarded = GuardedReward(Verifier(Hashing(), "answer", style="paper"), "outcome", correctness="right")
    if state:
        guarded.load_state_dict(state)
    for call in calls:
        completions = [f"Answer {call}{'!' * index}" for index in range(4)]
        rewards = guarded(prompts=[TASK] * 4, completions=completions, right=[call % 2, 0, 0, 0])
    return rewards, guarded.state_dict()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if hasattr(sys.modules["llmv_rl"], "GuardedReward"):
        stored = {"rewards": second_release(Hashing(), cache=folder / "scores.db")}
        stored |= {"guard": guard_after(range(6))[1], "guard_goes_on": guard_after(range(8))[0]}
    else:
        stored = {"rewards": first_release(Hashing(), cache=folder / "scores.db")}
    (folder / "rewards.json").write_text(json.dumps(stored))
