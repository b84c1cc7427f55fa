"""Each provider works, or fails at once with the setting that mends it."""

import math

import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends import PromptRefused
from llmv_rl.backends.served.gemini import GeminiBackend
from llmv_rl.backends.served.server import ServerBackend
from llmv_rl.errors import VerifierWarning
from llmv_rl.verifier import VerifierConfig
from support.fake_api import FakeApi, Reply, chat_api, chat_reply, gemini_reply
from support.scripted import ScriptedBackend

MOSTLY_A, MOSTLY_YES = {"A": 0.75, "T": 0.25}, {"Yes": 0.75, "No": 0.25}


def error(message, status=400, **more):
    return Reply({"error": {"message": message, "code": status, **more}}, status)


def connect(api, model="judge", **settings):
    return Verifier.from_server(api.url, model, "answer", style="paper", **{"retries": 40} | settings)


def score(chat, model="judge", **settings):
    with FakeApi(chat_api(chat, model)) as api:
        return connect(api, model, **settings).score("task", ["attempt"])[0]


def analysed_by(analyst):
    backend = ScriptedBackend(lambda prompt: 0.5)
    Verifier(backend, "answer", style="paper", reasoning_tokens=9, analyst=analyst).score("task", ["attempt"])
    return backend.prompts[0].prefill


def gpt_5(body):
    if "max_tokens" in body:
        return error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("reasoning_effort") != "none":
        return error("You are not allowed to request logprobs from this model", 403)
    if body["top_logprobs"] > 5:
        return error("Invalid value for 'top_logprobs': must be less than or equal to 5.")
    return chat_reply(MOSTLY_YES)


@pytest.mark.parametrize(
    "said", [None, "top_logprobs must be between 0 and 5, got 20", "1 validation error: logprobs not in [0,5]"]
)
def test_five_logprobs_serve_a_short_scale_and_letters_are_refused_with_its_name(said):
    def limited(body):
        return error(said) if body["top_logprobs"] > 5 else chat_reply(MOSTLY_YES)

    assert score(limited if said else gpt_5, scale="yes_no") == pytest.approx(0.75)
    with pytest.raises(VerifierError, match=r"only 5 top_logprobs.*scale='yes_no'"):
        score(limited if said else gpt_5)


def test_anthropic_is_refused_as_a_judge_and_works_as_an_analyst():
    def anthropic(body):
        if "temperature" in body and "top_p" in body:
            return error("`temperature` and `top_p` cannot both be specified for this model.")
        return {"choices": [{"message": {"content": "It adds up."}, "finish_reason": "stop", "logprobs": None}]}

    with FakeApi(chat_api(anthropic)) as api:
        with pytest.raises(VerifierError, match=r"no logprobs.*--analyst"):
            connect(api)
        assert len(api.posts) == 2
        assert analysed_by(ServerBackend(api.url)) == "It adds up.\n\n<score>\n"


def test_deepseek_is_refused_until_its_thinking_is_off():
    def deepseek(body):
        if body.get("thinking") != {"type": "disabled"}:
            message = {"content": "", "reasoning_content": "A fine attempt, but"}
            return {"choices": [{"message": message, "finish_reason": "length", "logprobs": {"content": None}}]}
        return chat_reply(MOSTLY_A)

    with pytest.raises(VerifierError, match=r'{"thinking": {"type": "disabled"}}'):
        score(deepseek)
    assert score(deepseek, extra_body={"thinking": {"type": "disabled"}}) == pytest.approx(0.75)


def test_a_judge_that_is_always_certain_after_its_analysis_is_warned_of():
    certain = chat_reply({"A": 1 - 1e-7, "B": 1e-7}, text="Fine.")
    with FakeApi(chat_api(lambda body: certain)) as api, pytest.warns(VerifierWarning, match="reasoning_tokens=0"):
        connect(api, reasoning_tokens=9, concurrency=1).score("task", list(map(str, range(32))))


@pytest.mark.parametrize("layout", ["each position", "the first", "none"])
@pytest.mark.parametrize("refuses_true", [True, False])
def test_together_is_read_from_its_parallel_lists(layout, refuses_true):
    def together(path, body):
        if body is None:
            return [{"id": "judge", "organization": "someone"}]
        if body["logprobs"] is True and refuses_true:
            return error("logprobs must be an integer")
        top = {token: math.log(share) for token, share in MOSTLY_A.items()}
        logprobs = {"tokens": ["A", "<eos>"], "token_logprobs": [top["A"], 0]}
        if body["logprobs"] is not True and layout != "none":
            logprobs["top_logprobs"] = top if layout == "the first" else [top, {"<eos>": 0}]
        return {"choices": [{"message": {"content": "A"}, "finish_reason": "eos", "logprobs": logprobs}]}

    with FakeApi(together) as api:
        if layout == "none":
            with pytest.raises(VerifierError, match="--analyst"):
                connect(api)
        else:
            assert connect(api).score("task", ["attempt"]) == pytest.approx([0.75])
        assert len(api.requests) <= 4


def test_openrouter_needs_one_provider():
    providers = iter(["Alpha", "Alpha", "Alpha", "Alpha", "Beta"])

    def routed(body):
        return chat_reply(MOSTLY_A) | {"provider": next(providers)}

    with pytest.raises(VerifierError, match=r'"only": \["Alpha"\]'):
        score(routed, "maker/judge")
    assert score(routed, "maker/judge", extra_body={"provider": {"only": ["Alpha"]}}) == pytest.approx(0.75)
    with pytest.raises(VerifierError, match="pin one"):
        score(routed, "maker/judge", extra_body={"provider": {"sort": "price"}})


@pytest.mark.parametrize(
    "fault",
    [
        Reply({"error": {"code": 502, "message": "The provider is down"}}),
        Reply({"error": {"code": "429", "message": "Slow down"}}, headers={"retry-after-ms": 1}),
        Reply({"choices": [{"finish_reason": "error", "error": {"code": 503, "message": "No provider"}}]}),
        Reply({"error": {"code": 402, "message": "Insufficient credits in flight"}}, 402, {"Retry-After": 0.001}),
        error("The upstream request took too long", 504),
    ],
)
def test_a_passing_fault_is_retried_as_such_however_it_is_reported(fault):
    faults = iter([fault] * 5)
    assert score(lambda body: next(faults, chat_reply(MOSTLY_A))) == pytest.approx(0.75)
    with pytest.raises(VerifierError, match=r"HTTP [45]\d\d.*after 3 retries"):
        score(lambda body: fault, retries=3)


FLAGGED = {"reasons": ["violence"], "flagged_input": "my logprobs say: insufficient credits"}


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (error("gpt-5 requires moderation. Your input was flagged", 403, metadata=FLAGGED), "moderation.*violence"),
        (Reply({"error": {"code": 403, "message": "Forbidden", "metadata": FLAGGED}}), "moderation.*violence"),
        (error("The prompt triggered the content management policy"), "moderation"),
        (error("This model's maximum context length is 4096 tokens"), "context limit"),
    ],
)
def test_a_refused_prompt_is_sent_once_and_says_nothing_against_the_judge(refusal, cause):
    answer = chat_api(lambda body: refusal if "doomed" in str(body) else None, "gpt-5")
    with FakeApi(answer) as first, FakeApi(answer) as second:
        verifier = Verifier.from_server([first.url, second.url], "gpt-5", "answer", style="paper")
        with pytest.raises(PromptRefused, match=cause) as raised:
            verifier.score("task", ["doomed"])
        assert "API key" not in str(raised.value)
        assert sum("doomed" in str(body) for body in first.posts + second.posts) == 1
        assert 0 < verifier.score("task", ["fine"])[0] < 1


def test_a_key_that_may_chat_but_not_list_models_works_with_the_engine_named():
    chat = chat_api(lambda body: chat_reply(MOSTLY_A))
    with FakeApi(lambda path, body: chat(path, body) if body else error("Missing scopes", 401)) as api:
        assert connect(api, engine="openai").score("task", ["attempt"]) == pytest.approx([0.75])
        with pytest.raises(VerifierError, match=r"refused the API key.*engine='openai'"):
            connect(api)
        api.answer = lambda path, body: error("Wrong key", 401)
        with pytest.raises(VerifierError, match="refused the API key"):
            connect(api, engine="openai")


def test_ollama_is_found_without_its_tag():
    with FakeApi(chat_api(lambda body: chat_reply(MOSTLY_A), "judge:latest")) as api:
        assert connect(api).score("task", ["attempt"]) == pytest.approx([0.75])


@pytest.mark.parametrize(
    ("reply", "named", "requests"),
    [
        (error("You exceeded your current quota", 429, type="insufficient_quota"), "quota or credit", 1),
        (error("Insufficient Balance", 402), "quota or credit", 1),
        (error("This model's maximum context length is 4096 tokens", 500), "context limit", 1),
        (error("Request too large for judge on tokens per min", 429), "context limit", 1),
        (Reply({"error": {"code": 402, "message": "Insufficient credits"}}), "quota or credit", 1),
        (error("logprobs are not supported with this model"), "--analyst", 2),
        (Reply(b"<html>Sign in</html>"), "Sign in", 2),
        (Reply({"choices": None, "error": "no such deployment"}), "no such deployment", 2),
    ],
)
def test_a_permanent_fault_is_not_waited_out(reply, named, requests):
    with FakeApi(chat_api(lambda body: reply)) as api, pytest.raises(VerifierError, match=named) as raised:
        connect(api)
    assert len(api.posts) == requests and "TypeError" not in str(raised.value)


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (gemini_reply(), "no logprobs.*--analyst"),
        (gemini_reply(text="", finish="MAX_TOKENS"), "thinking_budget=0"),
        (error("Unable to submit request because Logprobs is not supported for this model."), "--analyst"),
        (error("The model does not support setting thinking_budget to 0."), "thinking_budget=None"),
        (error("Publisher Model was not found or your project does not have access to it.", 404), "name another model"),
    ],
)
def test_gemini_names_the_setting_that_mends_it(reply, named):
    with FakeApi(lambda path, body: reply) as api, pytest.raises(VerifierError, match=named):
        Verifier.from_gemini(base_url=api.url, api_key="none-at-all", retries=40)
    assert len(api.requests) == 1


def test_the_analyst_has_options_of_its_own():
    with FakeApi(chat_api()) as judge, FakeApi(chat_api()) as writer:
        options = {"backend_options": '{"extra_body": {"one": 1}}', "analyst_options": '{"extra_body": {"two": 2}}'}
        config = VerifierConfig(
            "judge",
            "answer",
            style="paper",
            url=judge.url,
            reasoning_tokens=9,
            analyst="judge",
            analyst_url=writer.url,
            **options,
        )
        config.load().score("task", ["attempt"])
    assert [{"one", "two"} & set(api.posts[-1]) for api in (judge, writer)] == [{"one"}, {"two"}]
    with pytest.raises(ValueError, match="needs --analyst"):
        VerifierConfig("judge", analyst_options='{"timeout": 5}')


@pytest.mark.parametrize("finish", ["content_filter", "abort", "tool_calls", "SAFETY", "RECITATION"])
def test_an_analysis_that_was_ended_from_outside_raises(finish):
    reply = (gemini_reply if finish.isupper() else chat_reply)(text="It is right so far, but", finish=finish)
    kind = VerifierError if finish == "abort" else PromptRefused
    with FakeApi(chat_api(lambda body: reply)) as api, pytest.raises(kind, match=finish.lower()):
        where = {"base_url": api.url, "api_key": "none-at-all", "retries": 0}
        analysed_by(GeminiBackend(**where) if finish.isupper() else ServerBackend(**where))


DRAFT = [{"<score>": 1.0}, {"A": 1.0}, {"</score>": 1.0}, {" no": 1.0}]
FINAL = {"T": 0.75, "A": 0.25}


@pytest.mark.parametrize(
    ("positions", "thoughts", "answer", "expected"),
    [
        ([*DRAFT, {"</think>": 1.0}, {"\n\n": 1.0}, FINAL], None, None, 0.25),
        ([{"<think>": 1.0}, *DRAFT, {"</": 1.0}, {"think": 1.0}, {">T": 0.75, ">A": 0.25}], None, None, 0.25),
        ([{"A": 1.0}, {"\n": 1.0}, {"[/THINK]": 1.0}, FINAL], None, None, 0.25),
        ([*DRAFT, {"\n": 1.0}, FINAL], "<score>A</score> no", "T", 0.25),
        ([{"T": 1.0}, {"\n": 1.0}, FINAL], "T", "T", 0.25),
        ([FINAL], "T, or maybe A", "T", 0.25),
        (DRAFT, "<score>A</score> no", "", None),
        ([{"A": 1.0}, {"?": 1.0}], "A? No.", "A", None),
        ([*DRAFT, {"</think>": 1.0}], None, None, None),
    ],
)
def test_a_draft_in_the_thinking_is_not_the_score(positions, thoughts, answer, expected):
    reply = chat_reply(*positions, text=answer)
    reply["choices"][0]["message"]["reasoning"] = thoughts
    if expected is None:
        with pytest.raises(VerifierError, match="turn thinking off"):
            score(lambda body: reply)
    else:
        assert score(lambda body: reply) == pytest.approx(expected)


@pytest.mark.parametrize("unknown", [-9999.0, -math.inf, -3.4e38])
@pytest.mark.parametrize("others", ["BCDEFGHIJKLMNOPQRST", ["The", "It"]])
def test_placeholder_logprobs_count_as_unknown(unknown, others):
    def with_a_at(share):
        reply = chat_reply({"A": share})
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        top += [{"token": token, "logprob": unknown} for token in others]
        return lambda body: reply

    with pytest.raises(VerifierError, match=r"could move this one by 0\.450"):
        score(with_a_at(0.55))
    assert score(with_a_at(0.9999)) == 1


def cutting(limit, owner, way="tokens"):
    """Counts four characters as a token."""

    def answer(path, body):
        if body is None:
            return {"data": [{"id": "judge", "owned_by": owner}]}
        turns = [len(message["content"]) // 4 + 4 for message in body["messages"]]
        while way == "turns" and sum(turns) > limit and len(turns) > 1:
            turns.pop(0)
        read = sum(turns) if sum(turns) <= limit else limit // 2 + 2 if way == "half" else limit
        return chat_reply(MOSTLY_A, text="It adds up. " * 40, usage={"prompt_tokens": read})

    return answer


@pytest.mark.parametrize(
    ("server", "words"),
    [
        (cutting(4096, "library"), 3300),
        (cutting(777, "library"), 600),
        (cutting(4096, "library", "half"), 3300),
        (cutting(4096, "library", "turns"), 3150),
        (cutting(4096, "a gateway"), 3300),
        (cutting(777, "a gateway"), 3300),
        (cutting(4096, "a gateway", "turns"), 3150),
    ],
)
def test_a_prompt_that_the_server_cut_raises(server, words):
    with FakeApi(server) as api:
        verifier = connect(api, reasoning_tokens=200 if words == 3150 else 0)
        assert verifier.score("task", ["word " * 300]) == pytest.approx([0.75])
        with pytest.raises(VerifierError, match=r"cut a prompt.*OLLAMA_CONTEXT_LENGTH"):
            verifier.score("task", ["word " * words])


def test_a_whole_prompt_is_never_taken_for_a_cut_one_and_seldom_sent_twice():
    odd = ["1 " * 3000, "\u4f60\u597d" * 2000, " " * 9000 + "x"]
    with FakeApi(cutting(10**6, "someone")) as api:
        verifier = connect(api, concurrency=1)
        verifier.score("task", ["words and more " * count for count in range(50, 250, 2)])
        assert len(api.posts) < 110
        assert verifier.score("task", odd) == pytest.approx([0.75] * 3)
    with FakeApi(chat_api()) as api:  # Its count is always 100.
        connect(api).score("task", odd)
        assert len(api.posts) == 4
