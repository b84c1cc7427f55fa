"""A key among the options is sent, and goes nowhere else."""

import json
import logging
import pickle
import traceback

import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.verifier import VerifierConfig
from support.fake_api import FakeApi, Reply, chat_api

KEY = "0123456789abcdefghij"
BODIES = [
    {"api_key": KEY},
    {"litellm_params": {"apiKey": KEY}},
    {"extra_headers": {"Authorization": f"Bearer {KEY}"}},
    {"headers": [["X-Api-Key", KEY]]},
    {"fallbacks": [{"aws_secret_access_key": KEY}]},
    {"hf_token": KEY},
    {"note": f"sk-{KEY}"},
    {"api_base": f"https://me:{KEY}@gateway.invalid"},
    {"config": json.dumps({"password": KEY})},
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: next(iter(body)))
@pytest.mark.parametrize("flag", ["backend_options", "analyst_options"])
def test_a_flag_that_holds_a_key_is_refused_before_it_is_saved(body, flag):
    with pytest.raises(ValueError, match="holds a key") as raised:
        VerifierConfig("judge", url="http://127.0.0.1:1", analyst="writer", **{flag: json.dumps({"extra_body": body})})
    assert KEY not in str(raised.value)


def test_ordinary_fields_are_no_keys():
    body = {"prompt_cache_key": "run", "eos_token": "</s>", "max_tokens": 5, "user": "ann", "stop": ["key", "token"]}
    options = {"extra_body": body, "key_variables": ["MINE"], "tokenizer": "risk-assessment-model"}
    assert (
        VerifierConfig("judge", url="http://127.0.0.1:1", backend_options=json.dumps(options))
        .backend_arguments()
        .items()
        >= options.items()
    )


@pytest.mark.parametrize("body", BODIES[:4], ids=lambda body: next(iter(body)))
def test_a_key_in_extra_body_is_sent_and_in_no_log_error_pickle_or_cache(body, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with FakeApi(chat_api()) as api:
        verifier = Verifier.from_server(api.url, "judge", "answer", extra_body=body, cache=tmp_path / "db")
        verifier.score("task", ["one"])
        assert api.posts[-1].items() >= body.items()
        api.answer = chat_api(lambda sent: Reply({"error": {"message": f"{KEY} is wrong"}}, 400))
        with pytest.raises(VerifierError) as raised:
            verifier.score("task", ["two"])
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text + verifier.backend.identity
    assert KEY.encode() not in pickle.dumps(verifier) + (tmp_path / "db").read_bytes()


def test_a_variables_name_stands_for_the_key_in_a_flag_and_a_pickle(monkeypatch):
    with FakeApi(chat_api()) as api:
        config = VerifierConfig(
            "judge", "answer", url=api.url, backend_options='{"extra_body": {"api_key": "$UPSTREAM"}}'
        )
        with pytest.raises(ValueError, match=r"extra_body\.api_key names a variable that is not set"):
            config.load()
        monkeypatch.setenv("UPSTREAM", KEY)
        stored = pickle.dumps(config.load())
        pickle.loads(stored).score("task", ["one"])
    assert [body["api_key"] for body in api.posts] == [KEY, KEY] and KEY.encode() not in stored
