"""Saving evaluation episodes in the format that `llmv audit` reads."""

import json
from collections.abc import Sequence
from pathlib import Path

import imageio.v2 as imageio
import numpy as np


def save_rollout(
    folder: Path, evaluation: str, initial_state: int, task: str, frames: Sequence[np.ndarray], success: bool
) -> None:
    """Episodes from one initial state form a group, so the audit compares them with each other."""
    video, index = f"rollouts/{evaluation}-state-{initial_state}.mp4", folder / "rollouts.jsonl"
    (folder / "rollouts").mkdir(exist_ok=True)
    imageio.mimwrite(folder / video, list(frames), fps=2, quality=9)
    # A resumed run may repeat an evaluation.
    rows = [json.loads(line) for line in index.read_text(encoding="utf-8").splitlines()] if index.exists() else []
    rows = [row for row in rows if row["video"] != video]
    rows.append({"task": task, "group": initial_state, "video": video, "label": bool(success)})
    draft = folder / ".rollouts.jsonl.draft"
    draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    draft.replace(index)
