"""Needs lerobot, and so Python 3.12: run scripts/check-pi-zero."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("av", reason="needs the lerobot extra; scripts/check-pi-zero runs these")
pytest.importorskip("lerobot", reason="needs the lerobot extra; scripts/check-pi-zero runs these")

import pyarrow.parquet as pq
from lerobot.datasets import LeRobotDataset
from lerobot.rewards import make_frame_scorer, make_reward_model

from llmv_rl import Verifier
from llmv_rl.trainers.lerobot.configuration_llmv import LlmvConfig

pytestmark = pytest.mark.slow

CAMERAS = ("front", "wrist")
TASKS = {"Open the drawer.": 7, "Wipe the table.": 1, "Lift the cup.": 5}
FRAMES = {
    task: np.random.default_rng(length).integers(256, size=(length, 2, 32, 32, 3), dtype=np.uint8)
    for task, length in TASKS.items()
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot") / "dataset"
    picture = {"dtype": "image", "shape": (32, 32, 3), "names": ["height", "width", "channels"]}
    keys = [f"observation.images.{camera}" for camera in CAMERAS]
    dataset = LeRobotDataset.create("local/test", 10, dict.fromkeys(keys, picture), root, use_videos=False)
    for task, frames in FRAMES.items():
        for pair in frames:
            dataset.add_frame({"task": task, **dict(zip(keys, pair, strict=True))})
        dataset.save_episode()
    dataset.finalize()
    return root


def expected(model, task, sampled, cameras=CAMERAS):
    steps = [{camera: FRAMES[task][step, CAMERAS.index(camera)] for camera in cameras} for step in sampled]
    scores = Verifier.from_pretrained(model, scale="letters", device="cpu").progress(task, steps)
    return np.interp(np.arange(TASKS[task]), sampled, scores)


def test_the_real_command_writes_the_verifiers_progress_for_every_frame(root, tiny_verifier, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = {"discover_packages_path": "llmv_rl.trainers.lerobot", "type": "llmv", "verifier": tiny_verifier}
    command = [Path(sys.executable).with_name("lerobot-score"), "--repo_id=local/test", f"--root={root}"]
    flags |= {"frames": 3, "device": "cpu", "scale": "letters"}  # Random weights say neither Yes nor No.
    subprocess.run([*command, *(f"--reward_model.{name}={value}" for name, value in flags.items())], check=True)
    curves = [expected(tiny_verifier, *each) for each in zip(TASKS, ([0, 3, 6], [0], [0, 2, 4]), strict=True)]
    assert np.ptp(curves[0]) > 1e-3
    written = pq.read_table(root / "scores" / "llmv.parquet")["llmv.progress"]
    np.testing.assert_allclose(written, np.concatenate(curves), atol=1e-5)


def test_one_camera_of_one_episode_is_scored_and_an_unknown_camera_is_named(root, tiny_verifier):
    config = LlmvConfig(
        verifier=str(tiny_verifier), scale="letters", device="cpu", frames=2, image_keys=["observation.images.wrist"]
    )
    scorer, dataset = make_frame_scorer(make_reward_model(config)), LeRobotDataset("local/test", root, episodes=[2])
    progress = scorer.score_episode(dataset, 2).signals["llmv.progress"]
    np.testing.assert_allclose(progress, expected(tiny_verifier, "Lift the cup.", [0, 4], ["wrist"]), atol=1e-5)
    config.image_keys = ["wrist"]
    with pytest.raises(ValueError, match=r"observation\.images\.front"):
        scorer.score_episode(dataset, 2)
