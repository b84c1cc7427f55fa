"""Needs lerobot, and so Python 3.12: run scripts/check-pi-zero."""

import json
import shutil

import numpy as np
import pytest
import torch

pytest.importorskip("lerobot", reason="needs the pi0 extra; scripts/check-pi-zero runs these")

from lerobot.envs.utils import preprocess_observation
from lerobot.processor.env_processor import LiberoProcessorStep
from safetensors.torch import load_file, save_file
from stable_baselines3.common.save_util import load_from_pkl

from llmv_envs.libero import Scene, SetupError
from llmv_envs.libero.environment import AGENT_CAMERA, WRIST_CAMERA
from llmv_envs.libero.lerobot_policy import LerobotPolicy, observation_batch
from llmv_recipes import dsrl_libero
from support.tiny_policies import STATS, save_policy, shrink_gemma

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0).standard_normal((50, 32), np.float32)


@pytest.fixture(scope="module", params=["pi0", "pi05", "smolvla"])
def original(request, tmp_path_factory):
    """The checkpoint's folder, and the policy that was saved there."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_gemma(patch)
        folder = tmp_path_factory.mktemp(request.param)
        yield folder, *save_policy(folder, request.param)


@pytest.fixture(scope="module")
def policy(original):
    return LerobotPolicy(str(original[0]), "cpu")


@pytest.fixture
def scene(ketchup):
    ketchup.reset(options={"initial_state": 0})
    seen = ketchup.step(np.array([0.5, -0.5, 0, 0.3, -0.6, 0.9, 1]))[0]
    images = {camera: ketchup.camera(camera) for camera in (AGENT_CAMERA, WRIST_CAMERA)}
    return Scene(ketchup.instruction, seen["state"], seen["objects"], images)


def test_observations_equal_those_of_lerobots_own_libero_pipeline(ketchup, scene):
    readings = ketchup._libero._get_observations(force_update=True)
    raw = {
        "pixels": {"image": scene.images[AGENT_CAMERA][::-1].copy(), "image2": scene.images[WRIST_CAMERA][::-1].copy()},
        "robot_state": {
            "eef": {"pos": readings["robot0_eef_pos"][None], "quat": readings["robot0_eef_quat"][None]},
            "gripper": {"qpos": readings["robot0_gripper_qpos"][None]},
        },
    }
    ours = observation_batch(scene)
    assert ours.pop("task") == ["pick up the ketchup and put it in the tray"]
    torch.testing.assert_close(ours, LiberoProcessorStep().observation(preprocess_observation(raw)))


def test_actions_are_the_saved_models_with_its_normalisation(original, policy, scene):
    _, model, preprocess, _ = original
    batch, state, action = preprocess(observation_batch(scene)), STATS["observation.state"], STATS["action"]
    batch["observation.state"] = (torch.from_numpy(scene.state)[None] - state["mean"]) / state["std"]
    expected = (
        model.predict_action_chunk(batch, noise=torch.from_numpy(NOISE)[None])[0] * action["std"] + action["mean"]
    )
    np.testing.assert_allclose(policy.act(scene, NOISE), expected, atol=1e-5)


def test_the_policy_alone_runs_with_tf32_as_in_lerobots_evaluation(policy, scene):
    allowed = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: allowed.append(torch.backends.cuda.matmul.allow_tf32)
    ):
        policy.act(scene, NOISE)
    assert set(allowed) == {True} and not torch.backends.cuda.matmul.allow_tf32


def test_noise_alone_decides_the_actions(policy, scene):
    actions = policy.act(scene, NOISE)
    assert actions.shape == (50, 7)
    np.testing.assert_array_equal(policy.act(scene, NOISE), actions)
    assert np.abs(policy.act(scene, -NOISE) - actions).mean() > 0.1


def test_a_batch_of_scenes_gets_what_each_would_get_alone(policy, scene):
    other = Scene("pick up the basket", -scene.state, scene.objects, {k: 255 - v for k, v in scene.images.items()})
    together = policy.act_batch([scene, other], np.stack([NOISE, -NOISE]))
    np.testing.assert_allclose(together, [policy.act(scene, NOISE), policy.act(other, -NOISE)], atol=1e-5)


@pytest.mark.parametrize("camera", [AGENT_CAMERA, WRIST_CAMERA])
def test_both_cameras_reach_the_model(policy, scene, camera):
    actions = policy.act(scene, NOISE)
    scene.images[camera] = 255 - scene.images[camera]
    assert (policy.act(scene, NOISE) != actions).any()


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.action_out_proj.weight"]
    save_file(weights, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


def rename_a_camera(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("images.image2", "images.wrist"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "weights .* did not load"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"torn"), "weights .* did not load"),
        (drop_a_weight, "did not load.*action_out_proj"),
        (rename_a_camera, "does not read the camera"),
        (lambda folder: save_file({}, next(folder.glob("*_unnormalizer_*"))), "no normalisation statistics"),
        (lambda folder: shutil.rmtree(folder / "tokenizer"), "processors .* did not load"),
        (lambda folder: (folder / "config.json").unlink(), "no lerobot checkpoint"),
    ],
)
def test_a_checkpoint_that_would_act_at_random_is_refused(original, tmp_path, damage, message):
    folder = shutil.copytree(original[0], tmp_path / "pi0")
    damage(folder)
    with pytest.raises(SetupError, match=message) as refused:
        LerobotPolicy(str(folder), "cpu")
    assert "\n" not in str(refused.value)


def test_the_gpu_preset_trains_the_policy_with_a_qwen_scorer(original, tiny_verifier, meshes, tmp_path):
    models = [f"--policy={original[0]}", f"--verifier={tiny_verifier}", f"--assets={meshes}", "--device=cpu"]
    short = ["--max-steps=40", "--episode-steps=20", "--warm-up=1", "--eval-episodes=1", "--video-stride=0"]
    small = ["--batch-size=8", "--buffer-size=50", "--updates-per-transition=1", "--min-mass=0"]
    assert dsrl_libero.main(["--preset=gpu", f"--output-dir={tmp_path}", *models, *short, *small]) == 0

    assert json.loads((tmp_path / "summary.json").read_text())["scored_episodes"] == 2
    assert "train/critic_loss" in (tmp_path / "metrics.jsonl").read_text()
    buffer = load_from_pkl(tmp_path / "checkpoint-40" / "buffer.pkl")
    assert buffer.actions.shape[-1] == 32 and buffer.observations["pixels"][:2].any()
    assert (buffer.rewards[:2] > buffer.env_rewards[:2]).all()
