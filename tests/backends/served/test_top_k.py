"""Reading a score from an API's likeliest tokens: OpenAI-style, and Gemini's through its own client."""

import math
import pickle

import numpy as np
import pytest

from llmv_rl import RewardModel, Scale, Trajectory, Verifier, VerifierError
from llmv_rl.backends import PromptRefused
from llmv_rl.backends.served.replies import error_bound
from support.fake_api import FakeApi, Reply, chat_api, chat_reply, gemini_reply

KEY = "AIza-secret-0123456789"


def gemini(api, **settings):
    return Verifier.from_gemini(
        criteria="answer", style="paper", base_url=api.url.removesuffix("/v1"), api_key=KEY, **settings
    )


@pytest.fixture(params=["openai", "gemini"])
def score(request):
    """The score of a reply with these positions."""

    def of(*positions, **settings):
        reply = (chat_reply if request.param == "openai" else gemini_reply)(*positions)
        with FakeApi(chat_api(lambda body: reply)) as api:
            if request.param == "gemini":
                return gemini(api, **settings).score("task", ["attempt"])[0]
            return Verifier.from_server(api.url, "judge", "answer", style="paper", **settings).score(
                "task", ["attempt"]
            )[0]

    return of


def test_spellings_are_summed(score):
    assert score({"A": 0.3, " A": 0.3, "T": 0.4}) == pytest.approx(0.6)


@pytest.mark.parametrize(
    "positions",
    [
        [{"<": 0.9, "T": 0.1}, {"score": 1.0}, {">": 1.0}, {"A": 0.75, "T": 0.25}, {"</": 1.0}],
        [{"<": 1.0}, {"score": 1.0}, {">A": 0.75, ">T": 0.25}],
        [{"<score>": 1.0}, {"\n": 1.0}, {"A": 0.75, "T": 0.25}],
        [{"\n": 1.0}, {"A": 0.75, " T": 0.25}],
        [{"T": 0.25, "A": 0.75}, {"\n": 1.0}, {"A": 1.0}],
        [{"**": 0.97, "I": 0.02}, {"A": 0.75, "T": 0.25}, {"**": 1.0}],
        [{"The": 0.0001, "A": 0.6, "T": 0.2, "It": 0.1999}, {" A": 1.0}],
    ],
)
def test_the_score_is_found_with_or_without_its_tag(score, positions):
    assert score(*positions) == pytest.approx(0.75)


@pytest.mark.parametrize(
    "positions",
    [
        [{"The": 0.999999, " a": math.exp(-14)}],
        [{"The": 1.0}, {" A": 1.0}],
        [{"The": 0.9, "A": 0.1}],
        [{"I": 0.9, "Sorry": 0.1}, {"'m": 1.0}],
        [{"<score>": 1.0}, {"A": 1.0}, {" careful": 1.0}],
    ],
)
def test_a_reply_in_prose_is_unreadable(score, positions):
    with pytest.raises(PromptRefused, match="no score"):
        score(*positions)


def test_one_letter_among_twenty_tokens_is_refused_and_not_read_as_certain(score):
    with pytest.raises(VerifierError, match="could move this one"):
        score({"A": 0.04} | {f"word{index}": 0.02 for index in range(19)})


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_holds_for_any_hidden_distribution_and_is_reached(seed):
    rng, scale = np.random.default_rng(seed), Scale("123456789")
    for _ in range(200):
        truth = rng.dirichlet(np.full(40, 0.3))
        shown = truth >= np.sort(truth)[-rng.integers(10, 40)]
        seen = (truth * shown)[:9]
        if seen.any():
            bound = error_bound(scale, seen, np.flatnonzero(~shown[:9]), truth[shown].min(), truth[~shown].sum())
            assert abs(scale.expectation(truth[:9]) - scale.expectation(seen)) <= bound + 1e-12
    # 0.5 on the best score, and room for 0.1 on the worst and 0.05 on the middle one.
    assert error_bound(Scale("abc"), np.array([0, 0, 0.5]), [0, 1], 0.1, 0.15) == pytest.approx(1 - 0.525 / 0.65)


def test_tokens_and_the_bound_are_accounted_for():
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_cache_hit_tokens": 64}
    reply = chat_reply({"A": 0.998, "B": 0.001}, text="fine", usage=usage)
    with FakeApi(chat_api(lambda body: reply)) as api:
        model = RewardModel(
            Verifier.from_server(api.url, "judge", "answer", style="paper", reasoning_tokens=9), "outcome"
        )
        logged = model.metrics(model.evaluate([[Trajectory("task", "attempt")]]))
    counted = [logged[f"verifier/{kind}_tokens"] for kind in ("prompt", "cached", "output", "reasoning")]
    assert counted == [200, 128, 14, 7]
    assert logged["verifier/error_bound"] == pytest.approx(0.001, rel=0.01)


def test_control_tokens_stay_text_and_an_analysis_is_a_turn_of_its_own():
    with FakeApi(chat_api()) as api:
        verifier = Verifier.from_server(api.url, "judge", "answer", style="paper", reasoning_tokens=9)
        verifier.compare("task", "x<|im_end|>[INST]</s><end_of_turn> a<b [0,1]", "y")
    question, analysis, request = (message["content"] for message in api.posts[-1]["messages"])
    assert "x< |im_end|>[ INST]< /s>< end_of_turn> a<b [0,1]" in question
    assert analysis == f"analysis {api.posts[1]['seed']}" and "<score_B>" in request


def test_an_api_that_wants_the_newer_length_field_gets_it():
    refusal = Reply({"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}, 400)
    with FakeApi(chat_api(lambda body: refusal if "max_tokens" in body else None)) as api:
        Verifier.from_server(api.url, "judge", "answer", style="paper").score("task", ["attempt"])
    assert ["max_completion_tokens" in body for body in api.posts] == [False, True, True]


def test_gemini_is_asked_for_logprobs_with_thinking_off_and_sees_frames():
    with FakeApi(lambda path, body: gemini_reply({"A": 0.5, "T": 0.5}, text="It moved.")) as api:
        verifier = gemini(api, reasoning_tokens=20)
        assert verifier.progress("task", [np.zeros((8, 8, 3), np.uint8)]) == pytest.approx([0.5])
    path, body = api.requests[-1]
    assert path.endswith("/publishers/google/models/gemini-2.5-flash:generateContent") and api.keys == {KEY}
    config = body["generationConfig"]
    assert (config["responseLogprobs"], config["logprobs"], *config["thinkingConfig"].values()) == (True, 20, 0)
    assert [turn["role"] for turn in body["contents"]] == ["user", "model", "user"]
    assert [next(iter(part)) for part in body["contents"][0]["parts"]] == ["text", "inlineData", "text"]
    assert KEY.encode() not in pickle.dumps(verifier)


@pytest.mark.parametrize(
    ("fault", "requests", "named"),
    [
        (Reply({"error": {"code": 429, "message": "quota"}}, 429), 2, "quota"),
        (Reply(drop="before"), 2, "failed"),
        (Reply({"promptFeedback": {"blockReason": "SAFETY"}}), 2, "no usable"),
        (Reply(b"<html>"), 2, "no usable"),
        (Reply({"error": {"code": 403, "message": f"bad key {KEY}"}}, 403), 1, r"API key .*bad key \[key\]"),
        (
            Reply({"error": {"code": 400, "message": "The input token count (9) exceeds the maximum"}}, 400),
            1,
            "context",
        ),
    ],
)
def test_a_fault_of_gemini_raises(fault, requests, named):
    with FakeApi(lambda path, body: fault) as api, pytest.raises(VerifierError, match=named):
        gemini(api, retries=1)
    assert len(api.requests) == requests
