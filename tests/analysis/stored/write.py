"""Writes the unfinished audits and rankings in this folder. Run it with a release installed: `python write.py NAME`."""

import json
import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from llmv_rl import Verifier
from llmv_rl.backends.base import Reading
from llmv_rl.cli import main

STORED = Path(__file__).resolve().parent
AUDITS = {
    "outcome": "audit rows.jsonl --model m",
    "tournament": "audit rows.jsonl --model m --mode tournament --scale digits --repeats 2 --use-reference",
    "videos": "audit videos.jsonl --model m --frames 3",
}
RANKINGS = {
    "ranked": "rank rows.jsonl --model m --output ranked.jsonl",
    "ranked_videos": "rank videos.jsonl --model m --frames 3 --pivots 1 --seed 4 --output ranked_videos.jsonl",
    "ranked_chats": "rank chats.jsonl --model m --output ranked_chats.jsonl",
}
# These flags came after the first release.
LATER_AUDITS = {"rubrics": "audit rubrics.jsonl --model m --criteria-column own --evidence-column tests --view reply"}
LATER_RANKINGS = {
    "ranked_rubrics": "rank rubrics.jsonl --model m --criteria-column own --evidence-column tests --style plain "
    "--schedule seeded --budget 1 --output ranked_rubrics.jsonl"
}


class HashingBackend:
    """Any change to a prompt changes its score. It interrupts the command at a prompt that has `stop_at`."""

    identity = "hashing"

    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        self.prompts = []

    def read(self, prompts, scale):
        if self.stop_at and any(self.stop_at in prompt.text for prompt in prompts):
            raise KeyboardInterrupt
        self.prompts += prompts
        return [Reading(self._rng(prompt).random(len(scale)) ** 4, 0.9, 10, 4) for prompt in prompts]

    def _rng(self, prompt):
        frames = [frame.digest for frame in prompt.frames]
        return np.random.default_rng(zlib.crc32(ascii((prompt.text, frames, prompt.prefill)).encode()))

    def load(self, model, criteria=None, device=None, dtype=None, **settings):
        return Verifier(self, criteria, **settings)


def write_inputs():
    """Write four files of three tasks each into the current folder."""
    files = {"rows": [], "videos": [], "chats": [], "rubrics": []}
    for video in STORED.glob("*.gif"):  # A ranking's key covers their bytes, so they are not encoded anew.
        shutil.copy(video, video.name)
    for number in range(3):
        for right in (True, False):
            row = {"task": f"task {number}", "label": right, "reference": "7"}
            text = f"\nIt's {7 if right else 8} \u00e9.\n"
            files["rows"].append(row | ({"steps": ["First.", text]} if number == 1 else {"candidate": text}))
            files["videos"].append(row | {"video": "up.gif" if right else "down.gif"})
            files["chats"].append(row | {"candidate": [{"role": "tool", "content": text}]})
            rubric = [{"criterion": "Says 7", "points": 3}, {"criterion": "Says 8", "points": -1}]
            files["rubrics"].append(row | {"candidate": text, "own": rubric, "tests": f"{right:d} passed"})
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    release = sys.argv[1]
    is_first = release == "49526e0"
    (STORED / release).mkdir(exist_ok=True)
    Verifier.from_pretrained = HashingBackend(stop_at="task 2").load
    os.chdir(tempfile.mkdtemp())
    write_inputs()
    for name, command in (AUDITS if is_first else AUDITS | LATER_AUDITS).items():
        assert main(command.split()) == 130
        [journal] = Path("runs").iterdir()
        shutil.move(journal, STORED / release / f"{name}.jsonl")
    for name, command in (RANKINGS if is_first else RANKINGS | LATER_RANKINGS).items():
        assert main(command.split()) == 130
        shutil.move(f"{name}.jsonl", STORED / release)
