import os
import signal

import numpy as np
import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with Ctrl-C ignored.

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        torch.backends.cudnn.allow_tf32 = False  # Or a vision tower's float32 is not float32.
    return request.param


@pytest.fixture(scope="session")
def small_verifier():
    """A real model, downloaded from the Hub."""
    from llmv_rl import Verifier

    return Verifier.from_pretrained(SMALL_MODEL, device="cpu")


@pytest.fixture(scope="session")
def meshes():
    from llmv_envs.libero.installation import SetupError, find_assets, package_folder

    try:
        package_folder()
        return find_assets()
    except SetupError as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture(scope="session")
def shared_ketchup(meshes):
    from llmv_envs.libero import LiberoEnv

    env = LiberoEnv(assets=meshes, image_size=128)
    yield env
    env.close()


@pytest.fixture
def ketchup(shared_ketchup):
    """The default task. Building it takes seconds, so tests share one."""
    shared_ketchup.max_steps = 400
    return shared_ketchup


@pytest.fixture
def draws(monkeypatch):
    """The cameras drawn during the test, in order."""
    from llmv_envs.libero import LiberoEnv

    drawn, draw = [], LiberoEnv._draw

    def counted(self, camera, snapshot):
        drawn.append(camera)
        return draw(self, camera, snapshot)

    monkeypatch.setattr(LiberoEnv, "_draw", counted)
    return drawn


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def tiny_verifier(tmp_path_factory):
    """The folder of a random Qwen3-VL."""
    from support.tiny_models import saved, tiny_vision_model

    return saved(tmp_path_factory.mktemp("qwen-vl"), *tiny_vision_model())
