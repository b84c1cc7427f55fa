"""An analysis before the score."""

import numpy as np
import pytest
import torch

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.base import Analysis
from llmv_rl.backends.served.server import ServerBackend
from support.fake_api import FakeApi, chat_api, chat_reply
from support.independent import IndependentBackend
from support.scripted import ScriptedBackend, paper_verifier
from support.tiny_models import tiny_text_model, tiny_vision_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")


class ScriptedAnalyst:
    def __init__(self, write=str):
        self.write, self.asked = write, []

    def analyse(self, prompts, max_tokens, seeds):
        self.asked += prompts
        return [Analysis(self.write(seed)) for seed in seeds]


def reasoning(model, processor, **settings):
    return Verifier.from_model(
        model, processor, "answer", **{"style": "paper", "min_mass": 0, "reasoning_tokens": 6} | settings
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text"])
@pytest.mark.slow
def test_repeats_differ_and_follow_from_the_seed_whatever_else_is_in_the_batch(name, device):
    model, tokenizer = tiny_text_model(name)
    model.to(device)
    state = torch.get_rng_state()
    once, thrice, reseeded = (
        reasoning(model, tokenizer, **settings).score("task", ["one"])[0]
        for settings in ({}, {"repeats": 3}, {"seed": 1})
    )
    assert min(abs(once - thrice), abs(once - reseeded)) > 1e-4
    assert reasoning(model, tokenizer).score("task", ["a longer one", "one"])[1] == pytest.approx(once, abs=1e-4)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("step", ["text", np.full((32, 32, 3), 7, np.uint8)], ids=["text", "frames"])
def test_the_score_after_an_analysis_is_that_of_an_independent_pass(step, device):
    model, processor = tiny_vision_model()
    verifier = reasoning(model.to(device), processor)
    independent = IndependentBackend(model, processor)
    plain = paper_verifier(independent, "answer", min_mass=0, reasoning_tokens=6, analyst=verifier.backend)
    scores = verifier.progress("task", [step, step])
    np.testing.assert_allclose(scores, plain.progress("task", [step, step]), atol=1e-4)
    assert np.abs(scores - reasoning(model, processor, reasoning_tokens=0).progress("task", [step, step])).max() > 1e-3


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("<think>Adds up.</think> Right. <score>T</score>", "Adds up. Right.\n\n"),
        ("<think>\nCut off in mid", "Cut off in mid\n\n"),
        ("<SCORE>A", ""),
        ("Wrong. <score_A> T </sco", "Wrong.\n\n"),
        ("<think>Use <score></score>. It adds up.</think> Right.", "Use [tag][tag]. It adds up. Right.\n\n"),
    ],
)
def test_thoughts_count_as_analysis_and_the_writers_own_score_does_not(written, kept):
    backend = ScriptedBackend(lambda prompt: 0.5)
    paper_verifier(backend, "answer", reasoning_tokens=9, analyst=ScriptedAnalyst(lambda _: written)).score(
        "task", ["x"]
    )
    assert [prompt.prefill for prompt in backend.prompts] == [f"{kept}<score>\n"]


def test_the_two_scores_of_a_pair_share_an_analysis_and_every_repeat_has_its_own():
    backend, analyst = ScriptedBackend(lambda prompt: 0.5), ScriptedAnalyst()
    paper_verifier(backend, "math", repeats=4, reasoning_tokens=9, analyst=analyst).compare("task", "x", "y")
    assert (len(analyst.asked), len(backend.prompts)) == (12, 24)
    assert len({prompt.prefill.split()[0] for prompt in backend.prompts}) == 12


def test_an_api_without_logprobs_writes_the_analysis_for_an_open_model():
    message = {"reasoning_content": "2 + 2 is 4.", "content": None}
    replies = [{"choices": [{"message": message, "finish_reason": "length"}]}, chat_reply(text="", finish="length")]
    backend = ScriptedBackend(lambda prompt: 0.5)
    with FakeApi(chat_api(lambda body: replies.pop(0))) as api:
        verifier = paper_verifier(backend, "answer", reasoning_tokens=9, analyst=ServerBackend(api.url))
        verifier.score("task", ["4"])
        with pytest.raises(VerifierError, match="raise reasoning_tokens"):
            verifier.score("task", ["5"])
    assert [prompt.prefill for prompt in backend.prompts] == ["2 + 2 is 4.\n\n<score>\n"]


def test_a_backend_that_cannot_write_is_refused():
    with pytest.raises(ValueError, match="analyse"):
        paper_verifier(ScriptedBackend(), reasoning_tokens=9)


@pytest.mark.parametrize("style", ["paper", "plain"])
def test_a_shared_analysis_is_written_once_and_each_criterion_is_still_scored_by_itself(style):
    criteria = {"kind": "Is it kind?", "true": "Is it true?", "brief": "Is it brief?"}
    worth = dict(zip(criteria.values(), (0.9, 0.3, 0.0), strict=True))
    backend = ScriptedBackend(lambda prompt: sum(value for each, value in worth.items() if each in prompt.prefill))
    analyst = ScriptedAnalyst(lambda seed: f"thought {seed}")
    verifier = paper_verifier(
        backend, criteria, style=style, reasoning_tokens=9, analyst=analyst, analysis="shared", repeats=2
    )
    assert verifier.score("task", ["one", "two"]) == pytest.approx([0.4, 0.4])
    assert len(analyst.asked) == 4 and all(each in prompt.text for prompt in analyst.asked for each in worth)
    starts = [(prompt.parts, prompt.prefill.partition("Criterion")[0]) for prompt in backend.prompts if prompt.prefill]
    assert len(starts) == 12 and len(set(starts)) == 4


def test_a_shared_analysis_cuts_a_tournaments_analyses_by_the_number_of_criteria():
    counts = []
    for analysis in ("separate", "shared"):
        analyst = ScriptedAnalyst()
        paper_verifier(ScriptedBackend(), "math", reasoning_tokens=9, analyst=analyst, analysis=analysis).rank(
            "task", [f"q={index / 10}" for index in range(6)]
        )
        counts.append(len(analyst.asked))
    assert counts[0] == 3 * counts[1] > 0


def test_a_shared_analysis_needs_an_analysis():
    with pytest.raises(ValueError, match="needs reasoning_tokens"):
        paper_verifier(ScriptedBackend(), analysis="shared")
