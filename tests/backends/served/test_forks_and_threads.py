"""Workers that share one verifier get the serial scores."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmv_rl import Verifier
from llmv_rl.backends.served.dispatch import locked_property
from llmv_rl.verifier.cache import ScoreCache
from support.fake_api import FakeApi, chat_api, gemini_reply, hashed_score

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def in_forks(*jobs):
    """`None` for a child that hangs."""
    pipes = [FORK.Pipe(duplex=False) for _ in jobs]
    run = lambda job, end: end.send(job())  # noqa: E731
    children = [FORK.Process(target=run, args=(job, end)) for job, (_, end) in zip(jobs, pipes, strict=True)]
    for child in children:
        child.start()
    try:
        return [pipe.recv() if pipe.poll(90) else None for pipe, _ in pipes]
    finally:
        for child in children:
            child.kill()
            child.join()


def as_gemini(path, body):
    score = hashed_score(body["contents"])
    return gemini_reply({"A": score, "T": 1 - score})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "calls"), [("server", 160), ("gemini", 48)])
def test_four_forks_and_16_threads_give_the_serial_scores(kind, calls):
    with FakeApi(chat_api() if kind == "server" else as_gemini, keep_alive=True) as api:
        settings = {"criteria": "answer", "base_url": api.url, "api_key": "none", "retries": 0, "timeout": 20}
        verifier = getattr(Verifier, f"from_{kind}")(style="paper", **settings)
        attempts = [f"attempt {index}" for index in range(calls)]
        serial = verifier.score("task", attempts).tolist()

        def score(attempt):
            return verifier.score("task", [attempt])[0]

        shares = in_forks(*(lambda first=first: list(map(score, attempts[first::4])) for first in range(4)))
        assert shares == [serial[first::4] for first in range(4)] and len(set(serial)) == calls
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(score, attempts)) == serial


def test_a_child_does_not_wait_for_a_request_that_its_parent_had_open():
    arrived, released = threading.Event(), threading.Event()

    def hold(body):
        if "held" in str(body):
            arrived.set()
            released.wait()

    with FakeApi(chat_api(hold), keep_alive=True) as api, ThreadPoolExecutor(1) as thread:
        verifier = Verifier.from_server(api.url, "judge", "answer", style="paper", concurrency=1)
        expected = verifier.score("task", ["free"]).tolist()
        thread.submit(verifier.score, "task", ["held"])
        arrived.wait()
        found = in_forks(lambda: verifier.score("task", ["free"]).tolist())
        released.set()
    assert found == [expected]


def test_a_child_computes_what_a_thread_of_its_parent_was_computing():
    begun, released = threading.Event(), threading.Event()

    class Slow:
        @locked_property
        def value(self):
            if not begun.is_set():
                begun.set()
                released.wait()
            return 7

    slow = Slow()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: slow.value)
        begun.wait()
        found = in_forks(lambda: slow.value)
        released.set()
    assert found == [7]


def test_a_child_forked_during_a_write_can_use_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("llmv_rl.verifier.cache.LOCK_SECONDS", 2)
    cache, begun = ScoreCache(tmp_path / "db"), threading.Event()

    def write_slowly():
        with cache._transaction("IMMEDIATE"):
            begun.set()
            threading.Event().wait(0.2)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(write_slowly)
        begun.wait()
        assert in_forks(lambda: cache.add({b"key": 1})) == [{b"key": 1}]
