"""A cache follows the weights that stand behind a served name."""

import time

import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.errors import VerifierWarning
from support.fake_api import FakeApi, chat_reply, hashed_score
from support.fake_engines import FakeEngine

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")


class Hosted:
    def __init__(self, **card):
        self.card, self.weights = {"id": "judge", "owned_by": "library", "created": 1_700_000_000} | card, 1

    def __call__(self, path, body):
        if body is None:
            return {"data": [self.card]}
        score = hashed_score([body["messages"], self.weights])
        return chat_reply({"A": score, "T": 1 - score}, text=f"Weights {self.weights} find it fine.")


def connect(api, **settings):
    return Verifier.from_server(api.url, "judge", "answer", style="paper", **settings)


def score(verifier):
    return verifier.score("task", ["one"])[0]


@pytest.mark.parametrize("reasoning_tokens", [0, 9])
@pytest.mark.parametrize("change", [{"created": 1_700_000_001}, {"digest": "beef"}, {"root": "/two"}])
@pytest.mark.slow
def test_new_weights_get_new_scores_in_the_same_run_and_the_next(tmp_path, change, reasoning_tokens):
    with FakeApi(server := Hosted()) as api:
        settings = {"reasoning_tokens": reasoning_tokens, "cache": tmp_path / "db"}
        running, card = connect(api, **settings), server.card
        old = score(running)
        server.card, server.weights = card | change, 2
        new = score(connect(api, reasoning_tokens=reasoning_tokens))
        with pytest.warns(VerifierWarning, match="other weights"):
            assert score(running) == score(connect(api, **settings)) == new != old
        server.card, server.weights, api.requests = card, 1, []
        assert score(connect(api, **settings)) == old and api.posts == []


def test_scores_of_a_batch_during_which_the_weights_changed_are_not_kept(tmp_path):
    server = Hosted()

    def swapping(path, body):
        if body:
            server.card, server.weights = server.card | {"digest": "beef"}, 2
        return server(path, body)

    with FakeApi(server) as api:
        verifier, old, card = connect(api, cache=tmp_path / "db"), score(connect(api)), server.card
        api.answer = swapping
        with pytest.warns(VerifierWarning), pytest.raises(VerifierError, match="middle of a batch"):
            score(verifier)
        api.answer, server.card, server.weights = server, card, 1
        assert score(connect(api, cache=tmp_path / "db")) == old


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.slow
def test_a_restart_keeps_the_cache_and_other_weights_under_the_same_alias_do_not(tmp_path, owner):
    with FakeApi(engine := FakeEngine(owner)) as api:
        old = score(connect(api, cache=tmp_path / "db"))
        engine.cards[0] |= {"created": 5, "permission": [{"id": "new"}], "max_model_len": 9000}
        api.requests.clear()
        assert score(connect(api, cache=tmp_path / "db")) == old
        assert not any("completion" in path for path, _ in api.requests)
        if owner == "vllm":
            engine.cards[0]["root"] = "/weights/two"
        engine.path = "/weights/two"
        assert score(connect(api, cache=tmp_path / "db")) == score(connect(api)) != old


@pytest.mark.slow
def test_a_gateway_that_stamps_its_list_with_the_time_keeps_the_cache(tmp_path):
    server = Hosted(owned_by="gateway")

    def stamped(path, body):
        server.card["created"] = int(time.time())
        return server(path, body)

    with FakeApi(stamped) as api:
        assert score(connect(api, cache=tmp_path / "db")) == score(connect(api, cache=tmp_path / "db"))
        assert len(api.posts) == 2


def test_an_unchanged_server_keeps_the_name_that_the_first_release_stored(tmp_path):
    with FakeApi(FakeEngine("vllm")) as api:
        verifier = connect(api, cache=tmp_path / "db")
        old = score(verifier)

    class Released:
        identity = (
            '[{"id": "judge", "owned_by": "vllm", "root": "/weights/one"}, "VllmEngine", null, null, '
            '{"extra_body": {}, "max_error": 0.01, "tokenizer": null}]'
        )

        def read(self, prompts, scale):
            pytest.fail("the cache missed")

    assert score(Verifier(Released(), "answer", style="paper", cache=tmp_path / "db")) == old
