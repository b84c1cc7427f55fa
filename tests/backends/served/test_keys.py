"""A key goes to the server that it is for, and nowhere else."""

import json
import logging
import pickle
import traceback

import httpx
import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.served.gemini import GeminiBackend
from llmv_rl.backends.served.server import ServerBackend
from llmv_rl.scale import SCALES
from llmv_rl.verifier import VerifierConfig
from support.fake_api import FakeApi, Reply, chat_api, gemini_reply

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
    config = VerifierConfig("judge", url="http://127.0.0.1:1", backend_options=json.dumps(options))
    assert config.backend_arguments().items() >= options.items()


@pytest.mark.parametrize("body", BODIES[:4], ids=lambda body: next(iter(body)))
def test_a_key_in_extra_body_is_sent_and_in_no_log_error_pickle_or_cache(body, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with FakeApi(chat_api()) as api:
        verifier = Verifier.from_server(
            api.url, "judge", "answer", style="paper", extra_body=body, cache=tmp_path / "db"
        )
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
            "judge", "answer", style="paper", url=api.url, backend_options='{"extra_body": {"api_key": "$UPSTREAM"}}'
        )
        with pytest.raises(ValueError, match=r"extra_body\.api_key names a variable that is not set"):
            config.load()
        monkeypatch.setenv("UPSTREAM", KEY)
        stored = pickle.dumps(config.load())
        pickle.loads(stored).score("task", ["one"])
    assert [body["api_key"] for body in api.posts] == [KEY, KEY] and KEY.encode() not in stored


PROVIDERS_VARIABLES = [
    *("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    *("GOOGLE_API_KEY", "GEMINI_API_KEY", "GOOGLE_CLOUD_QUOTA_PROJECT"),
]
OPENAI = "https://api.openai.com/v1"


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """The variables that a user has set for other programs. Each value has the word "private" in it."""
    monkeypatch.delenv("LLMV_API_KEY", raising=False)
    for name in PROVIDERS_VARIABLES:
        monkeypatch.setenv(name, f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
    # A search for Google's credentials fails at this missing file, and so never goes on to the network.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    return monkeypatch


@pytest.fixture
def headers_sent(environment):
    """Connects a backend, and gives its requests' headers by host. No request leaves the process."""
    seen = {}

    def answer(client, request, **options):
        seen[request.url.host] = request.headers
        return httpx.Response(200, json={"data": [{"id": "judge"}]}, request=request)

    def connect(backend):
        seen.clear()
        backend.connect()
        return dict(seen)

    environment.setattr(httpx.Client, "send", answer)
    return connect


def copy_of(backend):
    return pickle.loads(pickle.dumps(backend))


def test_nothing_of_another_providers_reaches_a_server_its_replica_or_an_analyst(environment):
    with FakeApi(chat_api()) as first, FakeApi(chat_api()) as second, FakeApi(chat_api()) as writer:
        settings = {"style": "paper", "reasoning_tokens": 9, "analyst": ServerBackend(writer.url)}
        verifier = Verifier.from_server([first.url, second.url], "judge", "answer", **settings)
        verifier.score("task", ["one"])
        copy_of(verifier).score("task", ["one"])
    for api in (first, second, writer):
        assert api.keys == {None} and "private" not in "".join(map(str, api.headers))


def test_openais_key_and_account_go_to_its_own_host_even_among_replicas(headers_sent):
    backend = ServerBackend([OPENAI, "https://gateway.invalid/v1"])
    for sent in (headers_sent(backend), headers_sent(copy_of(backend))):
        assert sent["api.openai.com"]["Authorization"] == "Bearer private-OPENAI_API_KEY"
        assert sent["api.openai.com"]["OpenAI-Project"] == "private-OPENAI_PROJECT_ID"
        assert "private" not in str(dict(sent["gateway.invalid"]))


@pytest.mark.parametrize(
    "url",
    [
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.openai.com.gateway.invalid/v1",
        "https://gateway.invalid/api.openai.com/v1",
        "https://gateway.invalid\\.api.openai.com/v1",
        "https://my-api.openai.com/v1",
        "https://team.openai.azure.com/openai/v1",
    ],
)
def test_an_address_that_only_resembles_openais_gets_no_key(url, headers_sent):
    [sent] = headers_sent(ServerBackend(url)).values()
    assert "private" not in str(dict(sent))
    with pytest.raises(ValueError, match="own host"):
        ServerBackend(url, key_variables=["OPENAI_API_KEY"])


@pytest.mark.parametrize("url", [OPENAI, "https://gateway.invalid/v1"])
def test_a_copy_never_takes_a_key_that_was_meant_for_another_server(url, headers_sent, environment):
    environment.setenv("LLMV_API_KEY", "the-judges")
    [own] = headers_sent(ServerBackend(url, api_key="other")).values()
    [copied] = headers_sent(copy_of(ServerBackend(url, api_key="other"))).values()
    [found_again] = headers_sent(copy_of(ServerBackend(url, api_key="the-judges"))).values()
    assert [sent.get("Authorization") for sent in (own, copied, found_again)] == [
        "Bearer other",
        None,
        "Bearer the-judges",
    ]


@pytest.mark.parametrize("place", [{}, {"project": "mine", "location": "us-central1"}])
@pytest.mark.parametrize("through_a_variable", [False, True])
def test_a_gateway_for_gemini_gets_its_own_key_and_none_of_googles(place, through_a_variable, environment):
    with FakeApi(lambda path, body: gemini_reply({"A": 1.0})) as api:
        settings = place | {"retries": 0, "base_url": api.url}
        if through_a_variable:
            environment.setenv("GOOGLE_VERTEX_BASE_URL", settings.pop("base_url"))
        GeminiBackend(**settings).check_scale(SCALES["letters"])
        copy_of(GeminiBackend(api_key="other", **settings)).check_scale(SCALES["letters"])
        environment.setenv("LLMV_API_KEY", "its-own")
        GeminiBackend(**settings).check_scale(SCALES["letters"])
    assert api.keys == {"no-api-key", "its-own"} and "private" not in "".join(map(str, api.headers))


@pytest.mark.parametrize("backend", [ServerBackend, GeminiBackend])
def test_a_redirect_is_named_and_not_followed(backend):
    with FakeApi(chat_api()) as elsewhere:
        moved = Reply({}, 307, {"Location": f"{elsewhere.url}/models?token=private"})
        with FakeApi(lambda path, body: moved) as api, pytest.raises(VerifierError, match="redirects to") as raised:
            backend(base_url=api.url, api_key=KEY).check_scale(SCALES["letters"])
    assert elsewhere.requests == [] and len(api.requests) == 1 and "private" not in str(raised.value)
