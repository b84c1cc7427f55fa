"""A served verifier gives the fault-free score, or raises."""

import logging
import pickle
import random
import threading
import time
import traceback
from collections import Counter
from itertools import cycle

import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier, VerifierError
from llmv_rl.backends.served import retrying
from llmv_rl.errors import VerifierWarning
from llmv_rl.verifier import VerifierConfig
from support.fake_api import FakeApi, Reply, chat_api, chat_reply
from support.servers import free_port

KEY = "sk-secret-0123456789"
SOON = {"retry-after-ms": 1}


def with_logprobs(logprobs):
    return {"choices": [{"message": {"content": "A"}, "logprobs": logprobs}]}


def with_top(*logprobs):
    top = [{"token": token, "logprob": logprob} for token, logprob in zip("AT", logprobs, strict=False)]
    return with_logprobs({"content": [{"token": "A", "top_logprobs": top}]})


FAULTS = {
    "429": Reply({"error": {"message": "slow down"}}, 429, SOON),
    "500": Reply({"error": {"message": "oops"}}, 500, SOON),
    "502 in HTML": Reply(b"<html>Bad Gateway</html>", 502, SOON | {"Content-Type": "text/html"}),
    "503": Reply(b"", 503, SOON),
    "time-out": Reply(chat_reply({"A": 1.0}), delay=3),
    "dropped": Reply(drop="before"),
    "torn": Reply(chat_reply({"A": 1.0}), drop="within"),
    "empty": Reply(b""),
    "HTML": Reply(b"<html>Sign in</html>", headers={"Content-Type": "text/html"}),
    "not UTF-8": Reply(b"\xff\xfe\xfd"),
    "null": Reply(None),
    "a list": Reply([]),
    "an error with 200": Reply({"error": {"message": "overloaded"}}),
    "no choices": Reply({"choices": []}),
    "no logprobs": Reply(with_logprobs(None)),
    "no content": Reply(with_logprobs({"content": None})),
    "no positions": Reply(with_logprobs({"content": []})),
    "no alternatives": Reply(with_top()),
    "NaN": Reply(with_top(-1.0, float("nan"))),
    "null logprob": Reply(with_top(-1.0, None)),
    "text logprob": Reply(with_top(-1.0, "-1")),
    "logits": Reply(with_top(12.0, 3.0)),
    "sum over one": Reply(with_top(0.0, 0.0)),
}


def connect(url, **settings):
    return Verifier.from_server(url, **{"model": "judge", "criteria": "answer", "style": "paper"} | settings)


@pytest.mark.slow
def test_600_requests_with_a_fifth_of_them_faulty_give_exactly_the_fault_free_scores():
    quick = [name for name in FAULTS if name != "time-out"]
    candidates = [f"attempt {index}" for index in range(600)]
    rng, met, names = random.Random(0), Counter(), cycle(quick)

    def sometimes(body):
        if rng.random() < 0.2:
            met[name := next(names)] += 1
            return FAULTS[name]

    with FakeApi(chat_api()) as api:
        verifier = connect(api.url)
        clean = verifier.score("task", candidates)
        api.answer = chat_api(sometimes)
        np.testing.assert_array_equal(verifier.score("task", candidates), clean)
    assert len(set(clean)) == 600 and set(met) == set(quick) and met.total() > 120


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n == "time-out" else n for n in FAULTS])
def test_a_permanent_fault_raises_after_the_stated_retries(name):
    with FakeApi(chat_api()) as api:
        verifier = connect(api.url, retries=1, timeout=0.5 if name == "time-out" else 30)
        api.answer, api.requests = chat_api(lambda body: FAULTS[name]), []
        with pytest.raises(VerifierError, match="after 1 retries"):
            verifier.score("task", ["attempt"])
        assert len(api.requests) == 2


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_retry_after_is_waited_for(replicas):
    arrivals = []

    def limited(body):
        arrivals.append(time.monotonic())
        return Reply({}, 429, {"Retry-After": 1}) if len(arrivals) <= replicas else None

    with FakeApi(chat_api(limited)) as first, FakeApi(chat_api(limited)) as second:
        connect([first.url, second.url][:replicas])
    assert arrivals[-1] - arrivals[0] >= 1


def test_retrying_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(retrying, "LONGEST_RETRYING_SECONDS", 60)
    busy = Reply({}, 503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with FakeApi(chat_api(lambda body: busy)) as api, pytest.raises(VerifierError, match="after 0 retries"):
        connect(api.url)


def test_a_refusal_ends_the_retries_of_the_other_requests():
    both = threading.Barrier(2)

    def answer(body):
        both.wait()
        return Reply({}, 400) if "doomed" in str(body) else Reply({}, 503, {"Retry-After": 100})

    with FakeApi(chat_api()) as api:
        verifier, before = connect(api.url), set(threading.enumerate())
        api.answer = chat_api(answer)
        with pytest.raises(VerifierError, match="HTTP 400"):
            verifier.score("task", ["waiting", "doomed"])
        for thread in set(threading.enumerate()) - before:
            thread.join(50)
            assert not thread.is_alive()


def test_an_analyst_is_never_sent_the_verifiers_key(monkeypatch):
    monkeypatch.setenv("LLMV_API_KEY", KEY)
    with FakeApi(chat_api()) as api:
        analyst = VerifierConfig("any", reasoning_tokens=9, analyst="judge", analyst_url=api.url).load_analyst()
        analyst.connect()
        monkeypatch.setenv("LLMV_ANALYST_API_KEY", "its-own")
        pickle.loads(pickle.dumps(analyst)).connect()
    assert api.keys == {None, "Bearer its-own"}


@pytest.mark.parametrize(
    ("status", "message", "named"),
    [
        (401, f"Incorrect API key provided: {KEY}", "refused the API key"),
        (404, "The model `judge` does not exist", "no such model"),
        (400, "This model's maximum context length is 4096 tokens", "context limit"),
        (400, "The input (9000 tokens) is longer than the model's context length", "context limit"),
        (400, "At most 4 image(s) may be provided in one prompt.", "image limit"),
        (400, "Image count 12 exceeds limit 8 per request.", "image limit"),
    ],
)
def test_a_refusal_is_named_at_once_and_without_the_key(status, message, named, caplog):
    caplog.set_level(logging.DEBUG)
    with FakeApi(chat_api(lambda body: Reply({"error": {"message": message}}, status))) as api:
        with pytest.raises(VerifierError, match=named) as raised:
            connect(api.url, api_key=KEY)
        assert len(api.posts) == 1 and api.keys == {f"Bearer {KEY}"}
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_a_wrong_model_name_is_refused_with_the_right_one():
    with FakeApi(chat_api()) as api:
        with pytest.raises(VerifierError, match=r"no model 'jduge'; it has \['judge'\]"):
            connect(api.url, model="jduge")
        assert api.posts == []
        assert 0 < connect(api.url.removesuffix("v1"), model=None).score("task", ["attempt"])[0] < 1


def test_an_api_that_lists_no_models_is_still_read():
    inner = chat_api()
    with FakeApi(lambda path, body: Reply({}, 404) if body is None else inner(path, body)) as api:
        assert 0 < connect(api.url).score("task", ["attempt"])[0] < 1


@pytest.mark.parametrize("owner", ["vllm", "llamacpp", "sglang"])
def test_an_engine_that_does_not_offer_its_exact_read_is_refused_at_the_start(owner):
    def answer(path, body):
        return {"data": [{"id": "judge", "owned_by": owner}]} if path.endswith("/models") else Reply({}, 404)

    with FakeApi(answer) as api, pytest.raises(VerifierError, match="engine='openai'"):
        connect(api.url)


def test_the_key_is_in_no_pickle_or_cache_and_comes_back_from_the_environment(tmp_path, monkeypatch):
    with FakeApi(chat_api()) as api:
        verifier = connect(api.url, api_key=KEY, cache=tmp_path / "cache")
        before = verifier.score("task", ["one"])
        stored = pickle.dumps(verifier)
        assert KEY.encode() not in stored + (tmp_path / "cache").read_bytes()
        monkeypatch.setenv("LLMV_API_KEY", "another-key\n")
        assert pickle.loads(stored).score("task", ["one", "two"])[0] == before[0]
        assert api.keys == {f"Bearer {KEY}", "Bearer another-key"}


@pytest.mark.parametrize(
    "settings",
    [
        {"url": f"http://me:{KEY}@127.0.0.1:1/v1"},
        {"url": f"http://127.0.0.1:1/v1?key={KEY}"},
        {"url": "127.0.0.1:1"},
        {"url": []},
        {"api_key": f"{KEY}\nmore"},
        {"engine": "tgi"},
        {"retries": -1},
        {"timeout": 0},
        {"concurrency": 0},
        {"max_error": 2},
    ],
)
def test_bad_arguments_are_refused_before_any_request(settings):
    with pytest.raises(ValueError) as raised:
        connect(**{"url": "http://127.0.0.1:1/v1"} | settings)
    assert KEY not in str(raised.value)


def test_no_more_requests_are_open_than_allowed_and_a_shared_stem_goes_in_turn():
    open_now, most, lock = [], [0], threading.Lock()

    def slow(body):
        stem = body["messages"][0]["content"].partition("</attempt>")[0]
        with lock:
            clash = stem in open_now
            open_now.append(stem)
            most[0] = max(most[0], len(open_now))
        time.sleep(0.05)
        open_now.remove(stem)
        return Reply({}, 400) if clash else None

    with FakeApi(chat_api(slow)) as api, FakeApi(chat_api()) as idle:
        connect([api.url, idle.url], criteria="math", concurrency=3).score("task", list("abcdefgh"))
    assert most[0] == 3


def test_a_group_keeps_to_one_replica_and_moves_when_that_dies():
    groups = [[Trajectory(f"task {number}", f"attempt {index}") for index in range(4)] for number in range(4)]
    with FakeApi(chat_api()) as first, FakeApi(chat_api()) as second:
        model = RewardModel(connect(f"{first.url}, {second.url}"), "tournament", schedule="pivot")
        before = model(groups)
        tasks = [{n for n in range(4) if f"task {n}" in str(api.posts)} for api in (first, second)]
        assert tasks == [{0, 2}, {1, 3}]
        first.answer = lambda path, body: Reply(drop="before")
        np.testing.assert_array_equal(model(groups), before)


def test_replicas_must_agree_and_one_that_is_down_is_left_out():
    with FakeApi(chat_api()) as first, FakeApi(chat_api(model="other")) as second:
        with pytest.raises(VerifierError, match="replicas differ"):
            connect([first.url, second.url], model=None)
        with pytest.warns(VerifierWarning, match="left out"):
            verifier = connect([f"http://127.0.0.1:{free_port()}/v1", first.url], retries=0)
        assert 0 < verifier.score("task", ["attempt"])[0] < 1
