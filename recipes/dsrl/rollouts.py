"""Saving evaluation episodes in the format that `llmv audit` reads."""

from collections.abc import Sequence
from pathlib import Path

import imageio.v2 as imageio
import numpy as np

from llmv_rl.files import JsonlLog


def save_rollout(
    folder: Path, evaluation: str, initial_state: int, task: str, frames: Sequence[np.ndarray], success: bool
) -> None:
    """Episodes from one initial state form a group, so the audit compares them with each other."""
    video, index = f"rollouts/{evaluation}-state-{initial_state}.mp4", JsonlLog(folder / "rollouts.jsonl")
    (folder / "rollouts").mkdir(exist_ok=True)
    imageio.mimwrite(folder / video, list(frames), fps=2, quality=9)
    # A resumed run may repeat an evaluation.
    others = [row for _, row in index.numbered() if row and row["video"] != video]
    index.rewrite([*others, {"task": task, "group": initial_state, "video": video, "label": bool(success)}])
