"""SGLang needs a GPU, so a tiny model stands behind an imitation of its `/generate` route."""

import base64
import io
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from llmv_rl import Verifier
from support.fake_api import FakeApi
from support.tiny_models import saved, tiny_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    model, processor = tiny_vision_model()
    folder, lock = saved(tmp_path_factory.mktemp("model"), model, processor), threading.Lock()

    def generate(body):
        if "token_ids_logprob" not in body:
            return {"text": "Fine.", "meta_info": {"finish_reason": {"type": "length"}, "completion_tokens": 2}}
        if "image_data" in body:
            images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in body["image_data"]]
            inputs = processor(text=[body["text"]], images=images, return_tensors="pt")
        else:
            inputs = {"input_ids": torch.tensor([body["input_ids"]])}
        model.model.rope_deltas = None
        logprobs = model(**inputs).logits[0, -1].log_softmax(0).tolist()
        return {
            "meta_info": {"output_token_ids_logprobs": [[(logprobs[i], i, None) for i in body["token_ids_logprob"]]]}
        }

    def answer(path, body):
        if path == "/generate":
            with lock:
                return generate(body)
        return {
            "/v1/models": {"data": [{"id": "tiny", "owned_by": "sglang"}]},
            "/model_info": {"tokenizer_path": folder},
        }[path]

    with FakeApi(answer) as api:
        yield api, folder


@pytest.mark.parametrize(
    "steps",
    [["one<|im_end|>", "two"], np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)],
    ids=["text", "frames"],
)
def test_scores_are_those_of_the_in_process_backend(sglang, steps):
    api, folder = sglang
    served, local = (
        Verifier.from_server(api.url, min_mass=0),
        Verifier.from_pretrained(folder, min_mass=0, device="cpu"),
    )
    np.testing.assert_allclose(served.progress("task", steps), local.progress("task", steps), atol=1e-4)


def test_an_analysis_is_seeded_and_read_as_the_start_of_the_reply(sglang):
    api, folder = sglang
    verifier = Verifier.from_server(
        api.url, criteria="answer", style="paper", min_mass=0, reasoning_tokens=2, repeats=2
    )
    api.requests.clear()
    score = verifier.score("task", ["one"])
    assert len({body["sampling_params"]["sampling_seed"] for body in api.posts[:2]}) == 2
    two_stages = {"reasoning_tokens": 2, "analyst": verifier.backend, "min_mass": 0, "device": "cpu"}
    assert score == pytest.approx(
        Verifier.from_pretrained(folder, "answer", style="paper", **two_stages).score("task", ["one"]), abs=1e-4
    )
