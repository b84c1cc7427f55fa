"""The service and its client, over real HTTP."""

import http.client
import json
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llmv_rl import GuardedReward, RewardClient, RewardModel, Trajectory, Verifier, VerifierError, VerifierReward
from llmv_rl.backends import PromptRefused
from llmv_rl.cli import main
from llmv_rl.service import batching, client, server
from llmv_rl.service.server import Columns
from support.fake_api import FakeApi, Reply, chat_api
from support.scripted import ScriptedBackend, stated_quality
from support.service import fussy_judge, post, serving

MODES = pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
EPISODE = [
    {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"name": "add", "arguments": {"a": 2}}]},
    {"role": "tool", "name": "add", "content": "5"},
    {"role": "assistant", "content": "So\n\nit is", "cut_off": True},
]
BATCH = {
    "prompts": ["2 + 3?", [{"role": "user", "content": "Été?"}]] * 3,
    "completions": [*(f"<think>hm {number}</think>So\n\nit is {number} \ud800" for number in range(5)), EPISODE],
    "group_ids": ["a", 7] * 3,
    "reference": ["5", None] * 3,
    "rubric": [[{"criterion": "Is rude", "points": -2}, "Is right"], None] * 3,
    "evidence": [f"{number} passed" for number in range(6)],
}
COLUMNS = {"reference_column": "reference", "criteria_column": "rubric", "evidence": "evidence"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.delenv("LLMV_SERVICE_TOKEN", raising=False)


def one(quality):
    return {"prompts": ["task"], "completions": [f"q={quality}"]}


def stating(judge=stated_quality, mode="outcome", identity="a model"):
    """One prompt for each completion."""
    backend = ScriptedBackend(judge)
    backend.identity = identity
    return RewardModel(Verifier(backend, "answer", style="paper"), mode)


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def queued(monkeypatch):
    """For each request that has reached the batcher, the event that says that its caller has left."""
    events, submit = [], batching.Batcher.submit

    def noting(batcher, groups, caller_left):
        futures = submit(batcher, groups, caller_left)
        events.append(caller_left)
        return futures

    monkeypatch.setattr(batching.Batcher, "submit", noting)
    return events


class Gate:
    """A judge that waits until it is let through."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, prompt):
        self.reached.set()
        assert self.opened.wait(60)
        return stated_quality(prompt)


@MODES
def test_the_route_and_the_client_give_the_local_rewards(mode):
    model, picture = RewardModel(fussy_judge(style="plain"), mode), np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    local = VerifierReward(model, **COLUMNS)
    with serving(model) as url:
        assert post(f"{url}/v1/rewards", BATCH) == (200, {"rewards": local(**BATCH)})
        remote = pickle.loads(pickle.dumps(VerifierReward(RewardClient(url), **COLUMNS)))
        assert remote(**BATCH, image=[picture] * 6) == local(**BATCH, image=[picture] * 6) != local(**BATCH)
        assert remote.metrics.keys() == local.metrics.keys()


@MODES
def test_the_guard_runs_in_the_client_and_learns_as_it_would_beside_the_judge(mode):
    model = RewardModel(fussy_judge(), mode)
    with serving(model) as url:
        guards = [GuardedReward(each, correctness="right", **COLUMNS) for each in (model, RewardClient(url))]
        for right in ([0, 1, 0, 0, 1, 0], [0] * 6):
            assert guards[0](**BATCH, right=right) == guards[1](**BATCH, right=right)
    assert guards[0].state_dict() == guards[1].state_dict()


@pytest.mark.parametrize("mode", ["outcome", "process"])
def test_waiting_callers_share_a_batch_as_different_groups_and_a_poisoned_one_costs_the_others_nothing(mode, queued):
    gate = Gate()
    model = stating(gate, mode)
    with serving(model) as url, ThreadPoolExecutor(9) as pool:
        first = pool.submit(post, f"{url}/v1/rewards", one(0.9))
        assert gate.reached.wait(60)
        others = [pool.submit(post, f"{url}/v1/rewards", one(each)) for each in (0.1, 0.2, "nan", 0.4, 0.5)]
        wait_until(lambda: len(queued) == 6)
        gate.opened.set()
        replies = [each.result() for each in (first, *others)]
    assert [reply.get("rewards") for _, reply in replies] == [[0.9], [0.1], [0.2], None, [0.4], [0.5]]
    assert replies[3][0] == 502 and "unreadable" in replies[3][1]["detail"]
    assert {prompt.group for prompt in model.verifier.backend.batches[1]} == set(range(5))


def test_the_work_of_callers_who_have_left_is_dropped(queued):
    gate = Gate()
    model = stating(gate)
    with serving(model) as url, ThreadPoolExecutor(1) as pool:
        first = pool.submit(post, f"{url}/v1/rewards", one(0.9))
        assert gate.reached.wait(60)
        connections = [http.client.HTTPConnection(url.removeprefix("http://"), timeout=60) for _ in range(20)]
        for connection in connections:
            connection.request("POST", "/v1/rewards", json.dumps(one(0.1)))
        wait_until(lambda: len(queued) == 21)
        for connection in connections:
            connection.close()
        wait_until(lambda: sum(caller_left.is_set() for caller_left in queued) == 20)
        gate.opened.set()
        assert (first.result()[0], post(f"{url}/v1/rewards", one(0.5))) == (200, (200, {"rewards": [0.5]}))
    assert len(model.verifier.backend.prompts) == 2


def test_a_prompt_that_the_judge_refuses_is_not_sent_again():
    def judge(prompt):
        if "far too long" in prompt.text:
            raise PromptRefused("past the context")
        return stated_quality(prompt)

    model, completions = stating(judge), [*(f"q=0.{number}" for number in range(15)), "far too long"]
    with serving(model) as url:
        rewards = VerifierReward(RewardClient(url, on_error="skip"))(["a"] * 8 + ["b"] * 8, completions)
        assert rewards == pytest.approx([number / 10 for number in range(8)] + [0] * 8)
        assert len(model.verifier.backend.prompts) == 16 + 8 + 8
        assert post(f"{url}/v1/rewards", {"prompts": ["b"], "completions": ["far too long"]})[0] == 422
        assert post(f"{url}/health", None)[1]["status"] == "ok"


def test_many_callers_each_get_their_own_score():
    with serving(stating()) as url, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda number: post(f"{url}/v1/rewards", one(number / 128)), range(128)))
    assert replies == [(200, {"rewards": [number / 128]}) for number in range(128)]


def test_a_dead_judge_shows_in_the_health_and_is_not_asked_again_by_the_client():
    model, is_alive = stating(), threading.Event()

    def judge(prompt):
        if not is_alive.is_set():
            raise VerifierError("no answer")
        return 0.5

    model.verifier.backend.judge = judge
    with serving(model) as url:
        reward = VerifierReward(RewardClient(url))
        for _ in range(3):
            with pytest.raises(VerifierError, match=r"502.*no answer"):
                reward(**one(1))
        status, health = post(f"{url}/health", None)
        assert (status, health["detail"], len(model.verifier.backend.batches)) == (503, "no answer", 3)
        is_alive.set()
        assert reward(**one(1)) == [0.5] and post(f"{url}/health", None)[0] == 200


def test_the_health_asks_a_served_judge_before_any_caller_has():
    is_alive = threading.Event()
    is_alive.set()
    with FakeApi(chat_api()) as api:
        answer = api.answer
        api.answer = lambda *request: answer(*request) if is_alive.is_set() else Reply(drop="before")
        verifier = Verifier.from_server(api.url, "judge", engine="openai", retries=0, style="paper")
        with serving(RewardModel(verifier)) as url:
            assert post(f"{url}/health", None)[0] == 200
            is_alive.clear()
            assert post(f"{url}/health", None)[0] == 503


@pytest.mark.slow
def test_a_4k_picture_and_a_long_shared_document_are_scored(plain_service):
    picture = np.random.default_rng(0).integers(0, 256, (2160, 3840, 3), dtype=np.uint8)
    reward, qualities = VerifierReward(RewardClient(plain_service)), np.arange(64) / 64
    assert reward(["Look."] * 2, ["q=0.25", "q=0.5"], image=[picture] * 2) == [0.25, 0.5]
    assert reward(["word " * 100_000] * 64, [f"q={each}" for each in qualities]) == qualities.tolist()


@pytest.mark.parametrize("mode", ["outcome", "process"])
def test_the_client_splits_what_is_too_large_for_one_request(mode):
    model = RewardModel(fussy_judge(), mode, frames=2)
    batch = {"prompts": ["a"] * 5 + ["b"] * 3, "completions": [f"{n} so\n\nand so\n\non " * 20 for n in range(8)]}
    with serving(model, max_body_bytes=2000) as url:
        remote, local = VerifierReward(RewardClient(url)), VerifierReward(model)
        assert remote(**batch) == local(**batch)
        assert remote.metrics["verifier/mean"] == pytest.approx(local.metrics["verifier/mean"])
        lenient = VerifierReward(RewardClient(url, on_error="skip"))
        assert lenient(["a"], ["long " * 1000]) == [0] and lenient.metrics["verifier/failures"] == 1


def test_too_many_completions_are_refused_before_any_is_read():
    model = stating()
    with serving(model) as url:
        status, reply = post(f"{url}/v1/rewards", {"prompts": ["a"] * 500_000, "completions": ["q=1"] * 500_000})
    assert status == 413 and "4096" in reply["detail"] and not model.verifier.backend.batches


def test_a_misspelt_key_is_named(plain_service):
    status, reply = post(f"{plain_service}/v1/rewards", one(1) | {"references": ["5"]})
    assert status == 400 and "references" in reply["detail"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\xfe{",
        b"[" * 100_000,
        [],
        {"prompts": ["a"]},
        {"prompts": "a", "completions": "b"},
        {"prompts": ["a", "b"], "completions": ["q=1"]},
        {"prompts": ["a"], "completions": [None]},
        {"prompts": ["a"], "completions": [[{"role": "assistant", "tool_calls": [7]}]]},
        {"prompts": [[{"role": "user", "content": [{"type": "image", "path": "picture.png"}]}]], "completions": ["b"]},
        one(1) | {"group_ids": [None]},
        one(1) | {"group_ids": [[1]]},
        one(1) | {"criteria": ["\ud800 README.md"]},
        one(1) | {"rubric": [[{"criterion": "x", "points": "many"}]]},
    ],
    ids=lambda body: ascii(body)[-40:],
)
def test_a_bad_body_gets_400_and_the_service_goes_on(body, plain_service):
    for route in ("v1/rewards", "v1/group", "openrlhf"):
        status, reply = post(f"{plain_service}/{route}", body)
        assert (status, list(reply)) == (400, ["detail"])
    assert post(f"{plain_service}/v1/rewards", one(0.25)) == (200, {"rewards": [0.25]})


@pytest.fixture(scope="module")
def plain_service():
    with serving(stating()) as url:
        yield url


def test_a_named_column_is_required_and_a_tournament_pays_no_lone_completion():
    with serving(stating(mode="tournament"), columns=Columns(reference="answer")) as url:
        assert "'answer'" in post(f"{url}/v1/rewards", one(1))[1]["detail"]
        with pytest.raises(ValueError, match="got no reference"):
            VerifierReward(RewardClient(url))(["task"] * 2, ["q=1", "q=0"])
        assert "whole groups" in post(f"{url}/v1/rewards", one(1) | {"answer": ["5"]})[1]["detail"]
        assert post(f"{url}/openrlhf", {"query": ["a b"], "prompts": ["a"], "labels": ["5"]})[0] == 400


def test_the_limits_answer_at_once_while_the_judge_is_busy():
    gate = Gate()
    with serving(stating(gate), max_queue=1, max_body_bytes=1000) as url, ThreadPoolExecutor(1) as pool:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
        connection.request("POST", "/v1/rewards", headers={"Content-Length": str(10**12)})
        assert connection.getresponse().status == 413
        connection.close()
        assert post(f"{url}/v1/rewards", iter([b" " * 600] * 2))[0] == 413
        with pytest.raises(ValueError, match="max-body-bytes"):
            RewardClient(url).evaluate([[Trajectory("task", "long " * 300)]])
        held = pool.submit(post, f"{url}/v1/rewards", one(0.5))
        assert gate.reached.wait(60)
        assert post(f"{url}/v1/rewards", one(0.5))[0] == 429 and post(f"{url}/health", None)[0] == 200
        threading.Timer(0.1, gate.opened.set).start()
        assert VerifierReward(RewardClient(url, retries=12))(**one(0.75)) == [0.75]
        assert held.result() == (200, {"rewards": [0.5]})


def test_an_upload_that_stalls_gives_up_its_place_and_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(server, "UPLOAD_SECONDS", 0.1)
    with serving(stating(), max_queue=1) as url:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
        connection.request("POST", "/openrlhf", b"{", {"Content-Length": "100"})
        assert connection.getresponse().status == 408 and "/openrlhf got 408" in caplog.text
        connection.close()
        assert post(f"{url}/v1/rewards", one(1))[0] == 200


def test_a_token_is_needed_and_is_kept_nowhere(monkeypatch):
    with serving(stating(), token="open sesame") as url:
        for given in ({}, {"Authorization": "Bearer open"}, {"Authorization": "Bearer \xe9"}):
            assert post(f"{url}/v1/rewards", one(1), **given)[0] == 401
        with pytest.raises(VerifierError, match="LLMV_SERVICE_TOKEN"):
            RewardClient(url)
        monkeypatch.setenv("LLMV_SERVICE_TOKEN", "open sesame\n")
        reward = VerifierReward(RewardClient(url))
        assert reward(**one(1)) == [1] and b"sesame" not in pickle.dumps(reward)
        monkeypatch.setenv("LLMV_SERVICE_TOKEN", "open\nsesame")
        with pytest.raises(ValueError, match=r"^LLMV_SERVICE_TOKEN may hold only printable ASCII$"):
            reward(**one(1))


def test_a_failure_raises_in_the_client_unless_it_is_to_be_skipped():
    batch = {"prompts": ["a", "b"], "completions": ["q=nan", "q=0.5"]}
    with serving(stating()) as url:
        strict, lenient = (VerifierReward(RewardClient(url, on_error=each, retries=0)) for each in ("raise", "skip"))
        with pytest.raises(VerifierError, match=r"502.*unreadable"):
            strict(**batch)
        assert lenient(**batch) == [0, 0.5] and lenient.metrics["verifier/failures"] == 1
    with pytest.raises(VerifierError, match="cannot be reached"):
        strict(**one(1))


@pytest.mark.parametrize(
    "changed",
    [
        lambda: stating(mode="tournament"),
        lambda: RewardModel(Verifier(ScriptedBackend(), "code", style="paper")),
        lambda: stating(identity="another model"),
    ],
)
def test_a_client_refuses_a_service_that_came_back_changed(changed):
    with serving(stating()) as before:
        reward = VerifierReward(RewardClient(before, on_error="skip"))
    with serving(stating()) as reward.model.url:
        assert reward(**one(0.5)) == [0.5]
    with serving(changed()) as reward.model.url, pytest.raises(ValueError, match="make a new client"):
        reward(**one(0.5))


@pytest.mark.slow
def test_the_client_and_the_adapters_need_no_heavy_package(plain_service):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "fastapi", "pydantic", "uvicorn", "PIL", "scipy"]))
from llmv_rl import GuardedReward, RewardClient
import llmv_rl.trainers.verl, llmv_rl.trainers.openrlhf, llmv_rl.trainers.slime
reward = GuardedReward(RewardClient({plain_service!r}), correctness="right")
first, second = reward(["task"] * 2, ["q=0.9", "q=0.1"], right=[0, 0])
assert first > second
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_open_address_without_a_token_and_a_port_in_use_are_refused_before_the_model_loads(capsys, plain_service):
    assert main(["serve", "--model=none", "--host=0.0.0.0"]) == 2
    assert "needs a token" in capsys.readouterr().err
    assert main(["serve", "--model=none", f"--port={plain_service.rpartition(':')[2]}"]) == 2
    assert "cannot listen" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("hard_limit", "admitted"), [(4096, 1024), (1024, 512)])
def test_the_command_with_a_served_judge_no_torch_few_files_and_a_sigterm(hard_limit, admitted):
    program = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard_limit}))
sys.modules.update(dict.fromkeys(["torch", "transformers", "llmv_rl.analysis", "llmv_rl.cli.audit", "llmv_recipes"]))
from llmv_rl.backends import PromptRefused
from llmv_rl.cli import main
sys.exit(main(sys.argv[1:]))
"""
    is_open = threading.Event()
    is_open.set()
    with FakeApi(chat_api()) as api, ThreadPoolExecutor(1100) as pool:
        answer = api.answer
        api.answer = lambda *request: is_open.wait(60) and answer(*request)
        flags = ["serve", "--model=judge", f"--base-url={api.url}", "--engine=openai", "--style=paper", "--port=0"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", program, *flags], **pipes) as service:
            try:
                url = service.stdout.readline().split()[-1]
                is_open.clear()
                calls = [pool.submit(post, f"{url}/v1/rewards", one(0)) for _ in range(1100)]
                wait_until(lambda: sum(call.done() for call in calls) == 1100 - admitted)
            finally:
                service.send_signal(signal.SIGTERM)
                is_open.set()
            _, errors = service.communicate(timeout=60)
    assert sorted(call.result()[0] for call in calls) == [200] * admitted + [429] * (1100 - admitted)
    assert service.returncode == 0 and "Traceback" not in errors
