"""Ways in which an engine's exact read can be another model's, another prompt's or another day's."""

import math
from datetime import datetime, timedelta

import numpy as np
import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.base import Excerpt, Prompt
from llmv_rl.backends.served.server import ServerBackend
from llmv_rl.backends.template import PINNED_DATE, pin_dates
from llmv_rl.errors import VerifierWarning
from llmv_rl.scale import SCALES
from support.fake_api import FakeApi, Reply
from support.fake_engines import FakeEngine
from support.tiny_models import saved, tiny_text_model, tiny_vision_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")

FRAME = np.zeros((32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), *tiny_text_model())


@pytest.fixture
def score(tokenizer):
    def of(engine, attempt="attempt", model="judge", **settings):
        engine.tokenizer = tokenizer
        with FakeApi(engine) as api:
            return Verifier.from_server(api.url, model, "answer", style="paper", retries=0, **settings).score(
                "task", [attempt]
            )[0]

    return of


def test_an_sglang_adapter_is_not_scored_by_its_base_model(score):
    engine = FakeEngine("sglang")
    engine.cards.append({"id": "tuned", "root": "/adapter", "parent": "judge", "owned_by": "sglang"})
    assert score(engine, model="tuned") == score(engine, extra_body={"lora_path": "tuned"}) != score(engine)


@pytest.mark.parametrize("owner", ["sglang", "llamacpp"])
def test_a_prompt_that_an_engine_cut_raises(score, owner):
    engine = FakeEngine(owner, cut_at=1000)
    assert 0 < score(engine) < 1
    with pytest.raises(VerifierError, match=r"cut a prompt.*max_prompt_tokens"):
        score(engine, "word " * 1000)
    assert 0 < score(engine, "word " * 1000, max_prompt_tokens=900) < 1


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp"])
def test_a_reading_says_whether_its_prompt_was_shortened(owner, tokenizer):
    prompts = [Prompt(("Grade ", Excerpt("word " * count)), "") for count in (10, 1000)]
    with FakeApi(FakeEngine(owner, tokenizer=tokenizer)) as api:
        limited, unlimited = ServerBackend(api.url, max_prompt_tokens=200), ServerBackend(api.url)
        assert [each.shortened for each in limited.read(prompts, SCALES["letters"])] == [False, True]
        assert [each.shortened for each in unlimited.read(prompts, SCALES["letters"])] == [False, False]


def test_llama_cpps_image_marker_in_a_text_stays_text():
    with FakeApi(FakeEngine("llamacpp")) as api:
        ServerBackend(api.url).read([Prompt((Excerpt("<__me<__media__>dia__>"),), "")], SCALES["letters"])
    assert "<__me< __media__>dia__>" in api.posts[-1]["prompt"]


@pytest.mark.parametrize(("engines", "expected"), [((0, 1), {"0", "1"}), ((0,), {None}), ((2, 3), {None})])
def test_a_group_keeps_to_one_of_the_data_parallel_engines_behind_an_address(engines, expected):
    metrics = "".join(f'vllm:num_requests_running{{engine="{n}",model_name="judge"}} 0.0\n' for n in engines)
    engine = FakeEngine("vllm", _metrics=lambda body: Reply(metrics.encode()))
    prompts = [Prompt((f"group {group}, attempt {n}",), "", group) for group in range(4) for n in range(3)]
    with FakeApi(engine) as api:
        ServerBackend(api.url, concurrency=1).read(prompts, SCALES["letters"])
    sent = [
        (body["prompt"].partition(",")[0], headers.get("X-data-parallel-rank"))
        for (path, body), headers in zip(api.requests, api.headers, strict=True)
        if path == "/v1/completions"
    ]
    assert len(sent) == 12 and len(set(sent)) == 4
    # The first two requests already keep both engines busy.
    assert {rank for _, rank in sent[:2]} == {rank for _, rank in sent} == expected


def test_vllm_is_never_asked_to_cut_a_prompt(score):
    assert score(FakeEngine("vllm"), extra_body={"truncate_prompt_tokens": 50}) == score(FakeEngine("vllm"))


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_placeholder_logprobs_of_an_exact_read_count_as_unknown(score, owner):
    def with_the_best_at(share):
        return FakeEngine(owner, logprobs=lambda wanted: [-9999.0] * (len(wanted) - 1) + [math.log(share)])

    with pytest.raises(VerifierError, match=r"-9999.*by 0\.450"):
        score(with_the_best_at(0.55))
    assert score(with_the_best_at(0.9999)) == 1


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_an_aborted_analysis_raises(score, owner):
    with pytest.raises(VerifierError, match="broke the reply off"):
        score(FakeEngine(owner, finish="abort"), reasoning_tokens=9)


@pytest.mark.slow
def test_versions_that_are_known_to_fail_are_named(score):
    with pytest.raises(VerifierError, match=r"vLLM 0\.23\.0 .* needs version"):
        score(FakeEngine("vllm", version="0.23.0"))
    assert score(FakeEngine("vllm", version="0.1.dev9+gabc")) == score(FakeEngine("vllm"))
    old = FakeEngine("sglang", version="0.5.20.post1")
    with pytest.warns(VerifierWarning, match=r"0\.5\.23"):
        assert score(old) == score(FakeEngine("sglang", version="0.5.23"))
        with pytest.raises(VerifierError, match=r"update it to 0\.5\.23"):
            score(old, reasoning_tokens=9)


@pytest.mark.parametrize(
    "template",
    [
        "Knowledge Cutoff Date: June 2025\nToday Date: {0:%d %B %Y}\n",
        "Cutting Knowledge Date: December 2023\nToday Date: {0:%d %b %Y}\n",
        "Knowledge Cutoff Date: April 2024.\nToday's Date: {0:%B %d, %Y}.",
        "Last updated on 2023-10-01. The current date is {0:%Y-%m-%d}. Yesterday is {1:%Y-%m-%d}.",
        "Current date: {0:%A, %d %B %Y %H:%M}",
    ],
)
def test_any_day_renders_as_the_pinned_one(template):
    days = [datetime(2027, 1, 1, 23, 59) + timedelta(days=days) for days in range(0, 365, 13)]
    pinned = {pin_dates(template.format(day, day - timedelta(days=1))) for day in days}
    assert pinned == {template.format(PINNED_DATE, PINNED_DATE - timedelta(days=1))}


def test_only_a_clocks_date_is_pinned():
    assert pin_dates(f"It is {datetime.now():%Y-%m-%d}.") == "It is 2026-05-15."
    for constant in ("Today Date: 26 Jul 2024", "Released on 03 March 2025", "Today: 99 Foo 2026"):
        assert pin_dates(constant) == constant


@pytest.mark.parametrize(("owner", "attempt"), [("vllm", "text"), ("llamacpp", "text"), ("vllm", [FRAME])])
@pytest.mark.slow
def test_a_served_score_does_not_change_at_midnight(score, owner, attempt):
    before, after = (FakeEngine(owner, opening=f"Today Date: {day}\n") for day in ("30 Apr 2027", "01 May 2027"))
    assert score(before, attempt) == score(after, attempt) != score(FakeEngine(owner), attempt)


def test_frames_on_vllm_are_refused_if_the_date_cannot_be_pinned(score):
    with pytest.raises(ValueError, match="--chat-template"):
        score(FakeEngine("vllm", opening="The current date is 2027-01-01."), [FRAME])


@pytest.mark.parametrize("build", [tiny_text_model, tiny_vision_model])
@pytest.mark.slow
def test_an_in_process_score_does_not_change_at_midnight(build, tmp_path):
    def loaded(name, opening):
        model, processor = build()
        processor.chat_template = opening + processor.chat_template
        return Verifier.from_pretrained(
            saved(tmp_path / name, model, processor), "answer", style="paper", min_mass=0, device="cpu"
        )

    dated, constant = loaded("dated", "{{ strftime_now('%d %B %Y') }}"), loaded("constant", "15 May 2026")
    assert dated.score("task", ["one"]) == constant.score("task", ["one"])
    # What was cached under a real date must not be served, and everything else must.
    assert ["date pinned" in each.backend.identity for each in (dated, constant)] == [True, False]
