"""What was paid for is kept, and one fault does not cost more than it must."""

import os
import signal
import threading
import time

import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier, VerifierError
from llmv_rl.backends.served import retrying
from llmv_rl.backends.served.server import ServerBackend
from llmv_rl.errors import VerifierWarning
from support.fake_api import FakeApi, Reply, chat_api, chat_reply

ATTEMPTS = [f"attempt {index}" for index in range(100)]
GROUPS = [[Trajectory(f"task {number}", "attempt")] for number in range(6)]


def connect(url, **settings):
    return Verifier.from_server(url, "judge", "answer", style="paper", **settings)


@pytest.mark.parametrize("reasoning_tokens", [0, 9])
@pytest.mark.parametrize("stop", ["quota", "interrupt"])
@pytest.mark.slow
def test_90_paid_answers_are_cached_when_the_91st_fails(tmp_path, stop, reasoning_tokens):
    paid, lock, stopped = [], threading.Lock(), threading.Event()

    def running_out(body):
        with lock:
            paid.append(body)
            number = len(paid)
        if number <= 90:
            if number > 85:  # Still open when the failure comes.
                stopped.wait()
                time.sleep(0.05)
            return None
        if stop == "interrupt" and number == 91:
            os.kill(os.getpid(), signal.SIGINT)
        stopped.set()
        return Reply({"error": {"type": "insufficient_quota"}}, 429, delay=0.3 * (stop == "interrupt"))

    with FakeApi(chat_api()) as api:
        verifier = connect(api.url, cache=tmp_path / "db", reasoning_tokens=reasoning_tokens, concurrency=8)
        api.answer = chat_api(running_out)
        with pytest.raises(VerifierError if stop == "quota" else KeyboardInterrupt):
            verifier.score("task", ATTEMPTS)
        api.answer, api.requests = chat_api(), []
        verifier.score("task", ATTEMPTS)
    assert len(api.posts) == 10 + 100 * bool(reasoning_tokens) and not any(body in paid[:90] for body in api.posts)


def test_one_unreadable_score_does_not_lose_the_others(tmp_path):
    with FakeApi(chat_api(lambda body: chat_reply({"A": 0.6, "It": 0.4}) if "bad" in str(body) else None)) as api:
        verifier = connect(api.url, cache=tmp_path / "db", min_mass=0.9)
        with pytest.raises(VerifierError, match="min_mass"):
            verifier.score("task", ["one", "bad", "two"])
        api.requests.clear()
        verifier.score("task", ["one", "two"])
        assert api.posts == []


def test_a_subclass_that_changes_its_readings_never_has_the_raw_ones_cached(tmp_path):
    class Failing(ServerBackend):
        def read(self, prompts, scale):
            super().read(prompts, scale)
            raise VerifierError("cannot calibrate")

    with FakeApi(chat_api()) as api:
        verifier = Verifier(Failing(api.url), "answer", style="paper", cache=tmp_path / "db")
        for _ in range(2):
            with pytest.raises(VerifierError, match="calibrate"):
                verifier.score("task", ["one"])


@pytest.mark.parametrize("status", [401, 403, 404])
def test_one_replicas_refusal_does_not_stop_scoring(status):
    with FakeApi(chat_api()) as first, FakeApi(chat_api()) as second:
        model = RewardModel(connect([first.url, second.url]))
        expected = model(GROUPS)
        first.answer = lambda path, body: Reply({}, status)
        np.testing.assert_array_equal(model(GROUPS), expected)
        with pytest.warns(VerifierWarning, match="left out"):
            np.testing.assert_array_equal(RewardModel(connect([first.url, second.url]))(GROUPS), expected)
        second.answer = first.answer
        with pytest.raises(VerifierError, match=f"HTTP {status}"):
            model(GROUPS)


def test_an_outage_pays_its_retries_once_and_scoring_goes_on_after_it():
    down = Reply({}, 503, {"retry-after-ms": 1})
    with FakeApi(chat_api()) as api:
        model = RewardModel(connect(api.url, retries=5, concurrency=1), on_error="skip")
        expected = model(GROUPS)
        api.answer, api.requests = chat_api(lambda body: down), []
        assert not np.any(model(GROUPS)) and len(api.posts) == 6 + len(GROUPS)
        replies = iter([None, down, down])
        api.answer = chat_api(lambda body: next(replies, None))
        np.testing.assert_array_equal(model(GROUPS), expected)


def test_a_server_that_hangs_is_not_waited_for_in_every_group(monkeypatch):
    now, sent = [0.0], []
    monkeypatch.setattr(retrying, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def timing_out():
        sent.append(now[0])
        now[0] += 120
        raise VerifierError("timed out")

    retrier = retrying.Retrier(0)
    for _ in range(64):
        now[0] += 0.001
        with pytest.raises(VerifierError):
            retrier(timing_out)
    now[0] += 60
    assert len(sent) == 3 and retrier(lambda: "back") == "back"
