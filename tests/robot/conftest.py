import numpy as np
import pytest

from llmv_envs.libero import LiberoEnv, SetupError
from llmv_envs.libero.installation import find_assets, package_folder
from support.tiny_models import saved, tiny_vision_model


@pytest.fixture(scope="session")
def meshes():
    try:
        package_folder()
        return find_assets()
    except SetupError as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture(scope="session")
def shared_ketchup(meshes):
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
    return saved(tmp_path_factory.mktemp("qwen-vl"), *tiny_vision_model())
