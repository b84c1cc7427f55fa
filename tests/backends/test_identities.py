"""Score caches hold each backend's identity, so these texts, which the second release gave, must never change."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.local.backend import TransformersBackend
from llmv_rl.backends.local.loading import ModelSource
from llmv_rl.backends.served.gemini import GeminiBackend
from llmv_rl.backends.served.server import ServerBackend
from support.fake_api import FakeApi
from support.fake_engines import FakeEngine
from support.tiny_models import saved, tiny_text_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")


def saved_with_fixed_dates(folder, seed=0):
    """As an archive or a container's image leaves them."""
    saved(folder, *tiny_text_model(seed=seed))
    for path in folder.iterdir():
        os.utime(path, ns=(7, 7))
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_with_fixed_dates(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("owner", "engine", "weights"),
    [
        ("vllm", '"VllmEngine", null', "null"),
        ("sglang", '"SglangEngine", null', r"[\"/weights/one\", null]"),
        ("llamacpp", '"LlamaCppEngine", null', r"\"/weights/one\""),
        ("someone", '"ChatApiEngine", ["URL"]', "null"),
    ],
)
def test_a_servers_identity_and_version(owner, engine, weights, folder):
    with FakeApi(FakeEngine(owner, tokenizer=folder)) as api:
        backend = ServerBackend(api.url, "judge", max_error=0.02, extra_body={"a": 1, "api_key": "sk-0123456789abcdef"})
        identity, version = backend.identity.replace(api.url, "URL"), backend.weights_version()
    card = f'{{"id": "judge", "owned_by": "{owner}", "root": "/weights/one"}}'
    assert identity == f'[{card}, {engine}, null, {{"extra_body": {{"a": 1}}, "max_error": 0.02, "tokenizer": null}}]'
    assert version == '["[' + card.replace('"', r"\"") + f', {weights}]"]'


def test_geminis_identity():
    assert GeminiBackend().identity == '["gemini", "gemini-2.5-flash", 0, 0.01]'


def test_a_folders_identity_and_limit_need_no_weights(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    names = ["chat_template.jinja", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    files = [(name, Path(folder, name).stat().st_size, 7) for name in names]
    source = ModelSource(str(tmp_path), "cpu")
    assert TransformersBackend(source).identity == f"transformers {files} cpu torch.float32 8192"
    assert [TransformersBackend(source, None, most).prompt_limit for most in (None, 400, 10**6)] == [8192, 400, 8192]


@pytest.mark.slow
def test_new_weights_with_the_old_size_and_date_are_not_served_old_scores(tmp_path):
    def load(**settings):
        return Verifier.from_pretrained(tmp_path / "model", "answer", min_mass=0, device="cpu", **settings)

    def scores(verifier):
        return [*verifier.score("task", ["one"]), *verifier.rank("task", ["one", "two"], pivots=1).comparisons[0][2:]]

    saved_with_fixed_dates(tmp_path / "model")
    first = load(cache=tmp_path / "db")
    old_scores, stored = scores(first), pickle.dumps(first)
    not_yet_loaded = load(cache=tmp_path / "db")
    shutil.rmtree(tmp_path / "model")
    saved_with_fixed_dates(tmp_path / "model", seed=1)
    new_scores = scores(load())
    assert load().backend.identity == first.backend.identity and new_scores != pytest.approx(old_scores)
    assert scores(load(cache=tmp_path / "db")) == pytest.approx(new_scores)
    assert scores(pickle.loads(stored)) == pytest.approx(new_scores)
    with pytest.raises(VerifierError, match="changed after this verifier was built"):
        not_yet_loaded.score("task", ["three"])
