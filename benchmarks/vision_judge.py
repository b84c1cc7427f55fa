"""Whether a real vision model tells a robot's successes from its failures. See docs/evidence.md."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from llmv_envs.libero.installation import prepare_gl
from llmv_rl import Scale, Verifier
from llmv_rl.analysis import read_tasks, statistics
from llmv_rl.rewards.monitor import pair_wins
from llmv_rl.rewards.shaping import sample_steps

FRAMES, FETCH_GOALS, FETCH_STEPS = 3, 12, 20
# Fetch's own camera is so far away that the goal is three pixels wide.
FETCH_CAMERA = {"distance": 1.0, "azimuth": 160.0, "elevation": -20.0, "lookat": np.array([1.34, 0.75, 0.55])}
QUESTIONS: dict[str, tuple[str, Any]] = {
    "yes or no": ("Does the last frame show that the task is done?", "yes_no"),
    "true or false": ("True or false: the robot has completed the task.", Scale(["False", "True"])),
}


class Pair(NamedTuple):
    task: str
    success: list[np.ndarray]
    failure: list[np.ndarray]


def libero_pairs(index: Path) -> Iterator[Pair]:
    """The videos are upright but mirrored, as pi-zero sees them."""
    for task in read_tasks(index):
        attempts: Any = task.attempts(FRAMES, use_reference=False)
        clips = [[frame.pixels[:, ::-1].copy() for (frame,) in each.steps] for each in attempts]
        yield Pair(task.text, *(clips[task.outcomes.index(outcome)] for outcome in (1, 0)))


def fetch_pairs() -> Iterator[Pair]:
    """A direct move to each goal, and random moves that miss it."""
    prepare_gl()
    from llmv_envs import fetch  # MuJoCo chooses its GL when it is imported.

    env = gym.make("FetchReach-v4", render_mode="rgb_array", width=384, height=384, default_camera_config=FETCH_CAMERA)
    rng, shown = np.random.default_rng(0), sample_steps(FETCH_STEPS, FRAMES)

    def play(seed: int, direct: bool) -> list[np.ndarray]:
        (seen, info), frames = env.reset(seed=seed), list[Any]()
        for step in range(FETCH_STEPS):
            frames += [np.array(env.render())] if step in shown else []
            towards = np.append(seen["desired_goal"] - seen["achieved_goal"], 0) * fetch.DECIMETRES_PER_METRE
            seen, _, _, _, info = env.step(towards.clip(-1, 1) if direct else rng.uniform(-1, 1, 4))
        return frames if bool(info["is_success"]) == direct else play(seed, direct)

    for seed in range(FETCH_GOALS):
        yield Pair(fetch.TASK, play(seed, direct=True), play(seed, direct=False))
    env.close()


class OneSession:
    """Lets the second question start from the first one's frames."""

    def __init__(self, backend: Any) -> None:
        self.read = backend.session().read


def scores_of(backend: Any, pair: Pair) -> dict[str, np.ndarray]:
    """Each row's score of the success and of the failure."""
    session, clips, rows = OneSession(backend), [pair.success, pair.failure], dict[str, np.ndarray]()
    for name, (question, scale) in QUESTIONS.items():
        verifier = Verifier(session, {"done": question}, style="plain", scale=scale)
        moving, frozen = verifier.score(pair.task, clips + [clip[:1] * FRAMES for clip in clips]).reshape(2, 2)
        rows |= {name: moving, f"{name}, less a frozen clip": moving - frozen}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollouts", type=Path, help="a labelled file of LIBERO videos")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    args = parser.parse_args()
    backend = Verifier.from_pretrained(args.model, "robot").backend
    for source, pairs in {"libero": libero_pairs(args.rollouts), "fetch": fetch_pairs()}.items():
        found = [scores_of(backend, pair) for pair in pairs]
        for row in found[0]:
            success, failure = np.transpose([each[row] for each in found])
            figures = {
                "same task": statistics.mean([statistics.win_by(margin) for margin in success - failure]),
                "any task": float(pair_wins([*success, *failure], [1] * len(success) + [0] * len(failure)).mean()),
                "means": [success.mean(), failure.mean()],
            }
            print(json.dumps({"source": source, "row": row, "pairs": len(found), **figures}), flush=True)


if __name__ == "__main__":
    main()
