"""The service and its client, over real HTTP."""

import http.client
import json
import os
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
from llmv_rl.cli import main
from llmv_rl.service import app, client
from llmv_rl.service.routes import Columns
from support.scripted import ScriptedBackend, stated_quality
from support.service import fussy_judge, post, serving

MODES = pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
BATCH = {
    "prompts": ["2 + 3?", [{"role": "user", "content": "Été?"}]] * 3,
    "completions": [f"<think>hm {number}</think>So\n\nit is {number}" for number in range(6)],
    "group_ids": ["a", 7] * 3,
    "reference": ["5", None] * 3,
    "rubric": [[{"criterion": "Is rude", "points": -2}, "Is right"], "code"] * 3,
    "evidence": [f"{number} passed" for number in range(6)],
}
COLUMNS = {"reference_column": "reference", "criteria_column": "rubric", "evidence": "evidence"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.delenv("LLMV_SERVICE_TOKEN", raising=False)


def one(quality):
    return {"prompts": ["task"], "completions": [f"q={quality}"]}


def stating(judge=stated_quality, mode="outcome"):
    return RewardModel(Verifier(ScriptedBackend(judge), "answer"), mode)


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
def test_waiting_callers_are_scored_as_one_group_and_a_poisoned_one_costs_the_others_nothing(mode):
    gate = Gate()
    model = stating(gate, mode)
    with serving(model) as url, ThreadPoolExecutor(9) as pool:
        first = pool.submit(post, f"{url}/v1/rewards", one(0.9))
        assert gate.reached.wait(60)
        others = [pool.submit(post, f"{url}/v1/rewards", one(each)) for each in (0.1, 0.2, "nan", 0.4, 0.5)]
        while sum(each.name.startswith("llmv-request") for each in threading.enumerate()) < 6:
            time.sleep(0.01)
        time.sleep(0.3)
        gate.opened.set()
        replies = [each.result() for each in (first, *others)]
    assert [reply.get("rewards") for _, reply in replies] == [[0.9], [0.1], [0.2], None, [0.4], [0.5]]
    assert replies[3][0] == 502 and "unreadable" in replies[3][1]["detail"]
    together = model.verifier.backend.batches[1]
    assert len(together) >= 5 and {prompt.group for prompt in together} == {0}


def test_many_callers_each_get_their_own_score_while_a_fifth_of_the_judges_calls_fail():
    model, calls = stating(), []
    read = model.verifier.backend.read

    def failing(prompts, scale):
        calls.append(len(prompts))
        if len(calls) % 5 == 0:
            raise OSError("the judge is away")
        return read(prompts, scale)

    model.verifier.backend.read = failing
    with serving(model) as url, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda number: post(f"{url}/v1/rewards", one(number / 256)), range(256)))
    assert replies == [(200, {"rewards": [number / 256]}) for number in range(256)] and len(calls) >= 5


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
        with pytest.raises(ValueError, match="413"):
            RewardClient(url).evaluate([[Trajectory("task", "long " * 300)]])
        held = pool.submit(post, f"{url}/v1/rewards", one(0.5))
        assert gate.reached.wait(60)
        assert post(f"{url}/v1/rewards", one(0.5))[0] == 429 and post(f"{url}/health", None)[0] == 200
        threading.Timer(0.1, gate.opened.set).start()
        assert VerifierReward(RewardClient(url, retries=12))(**one(0.75)) == [0.75]
        assert held.result() == (200, {"rewards": [0.5]})


def test_an_upload_that_stalls_gives_up_its_place_and_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(app, "UPLOAD_SECONDS", 0.1)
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


def test_a_client_notices_a_service_that_came_back_in_another_mode():
    with serving(stating()) as before, serving(stating(mode="tournament")) as after:
        moved = RewardClient(before)
        moved.url = after
        with pytest.raises(ValueError, match="make a new client"):
            VerifierReward(moved)(**one(1))


def test_the_client_runs_on_numpy_alone(plain_service):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "fastapi", "uvicorn", "openai", "PIL", "scipy"]))
from llmv_rl import GuardedReward, RewardClient
import llmv_rl.trainers.verl, llmv_rl.trainers.openrlhf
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
def test_the_command_finishes_an_open_request_on_sigterm():
    program = """
import sys
from llmv_rl import Verifier
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.cli import main
from llmv_rl.verifier import VerifierConfig

def judge(prompt):
    print("judging", flush=True)
    return float(input())

VerifierConfig.load = lambda *_: Verifier(ScriptedBackend(judge), "answer")
sys.exit(main(["serve", "--model=scripted", "--port=0"]))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": dict(os.environ)}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as service, ThreadPoolExecutor(1) as pool:
        url = service.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        held = pool.submit(post, f"{url}/v1/rewards", json.dumps(one(0)).encode())
        assert service.stdout.readline() == "judging\n"
        service.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        service.communicate("0.75\n", timeout=60)
        assert held.result() == (200, {"rewards": [0.75]}) and service.returncode == 0
