"""The GRPO recipe and `llmv` with a served verifier."""

import json
import threading

import numpy as np
import pytest

from llmv_recipes import grpo_math
from llmv_rl import RewardModel, Verifier
from llmv_rl.cli import main as llmv
from llmv_rl.verifier import VerifierConfig
from support.fake_api import FakeApi, chat_api
from support.launch import metrics
from support.servers import llama_server, needs_llama_server
from support.tiny_models import saved, tiny_text_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

KEY = "sk-secret-0123456789"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"), *tiny_text_model("qwen3"))


@pytest.fixture
def train(tiny, tmp_path):
    def run(url, *more, folder="run", name="judge"):
        small = "--preset smoke --mode outcome --group-size 2 --max-steps 3 --eval-size 0 --threads 1".split()  # noqa: SIM905
        served = ["--style=paper", "--guard=false", "--verifier", name, "--verifier-url", url]
        grpo_math.main([*small, *served, "--model", tiny, "--output-dir", str(tmp_path / folder), *more])

    return run


@needs_llama_server
def test_a_restart_of_the_server_loses_no_step_and_an_outage_leaves_a_run_that_resumes(train, tmp_path, monkeypatch):
    scores, before_batch, real = [], {}, RewardModel.evaluate

    def evaluate(model, groups):
        before_batch.pop(len(scores), lambda: None)()
        results = real(model, groups)
        scores.append(results[0].scores)
        return results

    def restart():
        server.kill()
        threading.Timer(1, server.start).start()

    monkeypatch.setattr(RewardModel, "evaluate", evaluate)
    with llama_server(context=1024) as server:
        train(server.url, folder="unbroken", name="smol")
        before_batch |= {4: restart, 5: server.kill}
        with pytest.raises(SystemExit, match="2"):
            train(server.url, "--retries", "5", name="smol")
        assert (tmp_path / "run" / "checkpoint-2").is_dir()
        train(server.start().url, name="smol")
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2, 3]
    np.testing.assert_allclose(scores[3:], scores[:3], atol=0.01)
    assert np.ptp(scores[:3]) > 0.02


def test_a_run_saves_and_stops_at_its_budget_and_keeps_no_key(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLMV_API_KEY", KEY)
    with FakeApi(chat_api()) as api:
        for status in (0, 2):  # A step is two prompts of 100 tokens in and 2 out.
            with pytest.raises(SystemExit) as stopped:
                train(api.url, "--token-budget", "400")
            assert stopped.value.code == status and "408 tokens" in "".join(capsys.readouterr())
        assert (tmp_path / "run" / "checkpoint-2").is_dir()
        train(api.url, "--token-budget", "9000")
    rows = metrics(tmp_path / "run")
    assert [(row["step"], row["verifier/cached_tokens"]) for row in rows] == [(1, 120), (2, 120), (3, 120)]
    assert api.keys == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--verifier-url", f"http://me:{KEY}@127.0.0.1:1"], "no password"),
        (["--backend-options", json.dumps({"api_key": KEY})], "LLMV_API_KEY"),
        (["--backend-options", "timeout=3"], "JSON object"),
        (["--backend-options", '{"time_out": 3}'], "time_out"),
        (["--verifier", "self"], "name a model"),
        (["--verifier", "misspelt"], "no model 'misspelt'"),
        (["--analyst", "writer"], "--analyst-url"),
    ],
)
def test_bad_serving_flags_get_one_line_and_save_nothing(train, tmp_path, capsys, flags, named):
    with FakeApi(chat_api()) as api, pytest.raises(SystemExit, match="2"):
        train(api.url, *flags)
    error = capsys.readouterr().err
    assert error.startswith("error:") and named in error and KEY not in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "constructor"),
    [
        (VerifierConfig("Qwen/Qwen3-8B"), "from_pretrained"),
        (VerifierConfig("Qwen/Qwen3-8B", engine="vllm"), "from_vllm"),
        (VerifierConfig("gemini-2.5-flash"), "from_gemini"),
        (VerifierConfig("gemini-2.5-flash", url="http://127.0.0.1:1"), "from_server"),
    ],
)
def test_flags_choose_the_constructor(config, constructor):
    assert config.constructor == constructor


def test_an_audit_of_two_served_stages_and_the_code_that_it_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [{"task": "task", "candidate": text, "label": text == "right"} for text in ("right", "wrong")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with FakeApi(chat_api()) as api, FakeApi(chat_api(model="writer")) as writer:
        audit = f"audit rows.json --model judge --base-url {api.url} --style paper --probe-tasks 0 --json".split()
        llmv([*audit, "--reasoning-tokens", "9", "--analyst", "writer", "--analyst-url", writer.url])
        assert [len(body["messages"]) for body in writer.posts + api.posts[-2:]] == [1, 1, 3, 3]
        capsys.readouterr()
        llmv(audit)
        built = {"Verifier": Verifier}
        exec(json.loads(capsys.readouterr().out)["code"].splitlines()[0], built)
        assert built["verifier"].backend.urls == [api.url]


@pytest.mark.parametrize("flag", ["--backend-options", "--analyst-options"])
def test_a_key_deep_in_a_flag_is_refused_before_anything_is_saved(train, tmp_path, capsys, flag):
    with pytest.raises(SystemExit):
        train("http://127.0.0.1:1", flag, json.dumps({"extra_body": {"headers": {"x-api-key": KEY}}}))
    said = capsys.readouterr().err
    assert "extra_body.headers.x-api-key" in said and KEY not in said and not (tmp_path / "run").exists()


def test_the_analysts_options_may_change_when_a_run_resumes(train, tmp_path):
    with FakeApi(chat_api()) as judge, FakeApi(chat_api()) as writer:
        analyst = ["--analyst", "judge", "--analyst-url", writer.url, "--reasoning-tokens", "9"]
        for steps in (1, 2):
            options = json.dumps({"extra_body": {"user": f"run {steps}"}})
            train(judge.url, *analyst, "--analyst-options", options, "--max-steps", str(steps))
    assert {body["user"] for body in writer.posts} == {"run 1", "run 2"} and "user" not in judge.posts[-1]
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2]
