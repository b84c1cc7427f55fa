"""Against a real llama-server with a real small model."""

import threading

import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier, VerifierError
from support.agreement import LETTERS, largest_gaps, text_prompts
from support.servers import llama_server, needs_llama_server

pytestmark = [pytest.mark.slow, needs_llama_server, pytest.mark.filterwarnings("ignore:only .* is on the scale")]


@pytest.fixture(scope="module")
def server():
    with llama_server("--api-key", "right", context=1024) as server:
        yield server


def connect(url, **settings):
    return Verifier.from_server(
        url, **{"model": "smol", "criteria": "answer", "style": "paper", "api_key": "right"} | settings
    )


def test_scores_and_mass_are_those_of_the_in_process_backend(server, small_verifier):
    prompts = text_prompts()
    readings, exact = (each.backend.read(prompts, LETTERS) for each in (connect(server.url), small_verifier))
    assert len(prompts) == 50 and max(largest_gaps(readings, exact)) < 0.01
    assert [each.prompt_tokens for each in readings] == [each.prompt_tokens for each in exact]
    assert sum(each.computed_tokens for each in readings) < 0.5 * sum(each.prompt_tokens for each in readings)


def test_analyses_differ_by_repeat_and_follow_from_the_seed(server):
    def score(**settings):
        return connect(server.url, reasoning_tokens=8, min_mass=0, **settings).score("What is 2 + 2?", ["4"])[0]

    once = score()
    assert score() == pytest.approx(once, abs=0.002) and abs(score(repeats=3) - once) > 0.002


def test_a_prompt_past_the_context_is_named_or_shortened_as_in_process(server, small_verifier):
    long = "Add one more. " * 400 + "\\boxed{4}"
    with pytest.raises(VerifierError, match="context limit"):
        connect(server.url).score("task", [long])
    local = Verifier.from_pretrained(
        small_verifier.backend.source.name, "answer", style="paper", max_prompt_tokens=200, device="cpu"
    )
    model = RewardModel(connect(server.url, max_prompt_tokens=200), "outcome")
    [result] = model.evaluate([[Trajectory("task", long)]])
    assert result.usage.shortened == 1
    assert result.scores == pytest.approx(local.score("task", [long]), abs=0.01)


def test_what_the_server_cannot_serve_is_refused(server):
    with pytest.raises(VerifierError, match="refused the API key"):
        connect(server.url, api_key="wrong")
    with pytest.raises(VerifierError, match="no model 'other'"):
        connect(server.url, model="other")
    with pytest.raises(ValueError, match="text only"):
        connect(server.url).progress("task", [np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(VerifierError, match="could move this one"):
        connect(server.url, engine="openai")


def test_killing_one_of_two_replicas_loses_no_score(server):
    groups = [[Trajectory(f"What is {n} + 1?", str(answer)) for answer in range(3)] for n in range(4)]
    expected = RewardModel(connect(server.url), "outcome")(groups)
    with llama_server(context=1024) as doomed:
        verifier = connect([doomed.url, server.url])
        read, calls, lock = verifier.backend.engine.read, [], threading.Lock()

        def kill_in_mid_batch(prompt, scale):
            reading = read(prompt, scale)
            with lock:
                calls.append(prompt)
                if len(calls) == 2:
                    doomed.kill()
            return reading

        verifier.backend.engine.read = kill_in_mid_batch
        np.testing.assert_allclose(RewardModel(verifier, "outcome")(groups), expected, atol=0.01)
        assert doomed.process.poll() is not None and len(calls) == 12
