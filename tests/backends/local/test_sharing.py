"""Which models share prefixes is decided by a self-check, which must see every error that sharing could make."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from llmv_rl import Verifier
from llmv_rl.backends.base import Prompt
from llmv_rl.backends.local import decoder, sharing, tree
from llmv_rl.errors import VerifierWarning
from llmv_rl.scale import SCALES
from support.independent import IndependentBackend
from support.tiny_models import LONG_FROM, VISION_MODELS, tiny_text_model, tiny_vision_model, with_random_norms

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

SCALE = SCALES["letters"]
PRECISIONS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def backends(name, dtype=torch.float32, **overrides):
    model, tokenizer = tiny_text_model(name, **overrides)
    model = with_random_norms(model).to(dtype)
    return Verifier.from_model(model, tokenizer, batch_tokens=40).backend, IndependentBackend(model, tokenizer)


def counting(lengths):
    return [Prompt(("Count on: ", "@" * n), "") for n in lengths]


def scores(readings):
    return SCALE.expectation([reading.probabilities for reading in readings])


@pytest.mark.parametrize(("name", "threshold"), [("phi3_long", LONG_FROM), ("phi3", 60), ("mixtral", 60)])
def test_prompts_on_both_sides_of_a_threshold_are_exact_and_shared(name, threshold):
    shared, independent = backends(name)
    bare = independent.read(counting([0]), SCALE)[0].prompt_tokens
    lengths = [threshold + offset for offset in (60, -9, -1, 0, 1, 2, 61, -8)]
    prompts = counting([length - bare for length in lengths])
    found = shared.read(prompts, SCALE)
    assert [reading.prompt_tokens for reading in found] == lengths
    assert scores(found) == pytest.approx(scores(independent.read(prompts, SCALE)), abs=1e-5)
    assert sum(reading.computed_tokens for reading in found) < sum(lengths) / 2


@PRECISIONS
def test_a_window_that_the_tree_gets_wrong_is_caught_where_it_begins(dtype, monkeypatch):
    def windowless(*arguments, sliding_window=None, **others):
        return tree.tree_attention(*arguments, sliding_window=1000 * sliding_window, **others)

    monkeypatch.setitem(AttentionInterface._global_mapping, tree.TREE_ATTENTION, windowless)
    backend, _ = backends("mixtral", dtype)
    assert backend.strategy(60).is_tree and not backend.strategy(61).is_tree


@PRECISIONS
def test_a_rotary_embedding_that_changes_with_the_length_is_caught(dtype, monkeypatch):
    backend, _ = backends("phi3_long", dtype)
    monkeypatch.setattr(sharing, "_rotary_reaching", lambda *_: nullcontext())
    with pytest.warns(VerifierWarning, match=f"prompts of over {LONG_FROM} tokens"):
        assert backend.strategy(LONG_FROM) and not backend.strategy(LONG_FROM + 1)


def test_a_threshold_that_no_prompt_crosses_costs_no_check():
    backend, _ = backends("mistral", sliding_window=4096)
    passes = []
    backend.source.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    backend.read(counting([50]), SCALE)
    assert 0 < sum(passes) < 400


@PRECISIONS
@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_attention_that_the_tree_lacks_gets_the_models_own(name, dtype):
    assert not backends(name, dtype)[0].strategy().is_tree


def test_gemma_2_keeps_the_cap_that_only_eager_attention_applies():
    shared, independent = backends("gemma2", attn_implementation="eager", attn_logit_softcapping=0.05)
    prompts = counting([5, 50])
    assert scores(shared.read(prompts, SCALE)) == pytest.approx(scores(independent.read(prompts, SCALE)), abs=1e-5)


def test_a_model_that_fails_the_check_is_exact_and_warned_of_once(monkeypatch):
    for module in (decoder, sharing):
        monkeypatch.setattr(module, "scale_logits", lambda _, logits: logits)
    shared, independent = backends("granite")
    with pytest.warns(VerifierWarning, match="granite shares no prefixes .* not exact") as caught:
        found = [shared.read(counting([length]), SCALE)[0] for length in (5, 50)]
    assert len(caught) == 1
    assert scores(found) == pytest.approx(scores(independent.read(counting([5, 50]), SCALE)), abs=1e-5)


def test_attention_that_looks_ahead_is_never_shared():
    with pytest.warns(VerifierWarning, match="not causal"):
        assert backends("gemma3_text", use_bidirectional_attention=True)[0].strategy() is None


def test_frames_are_shared_only_in_the_tested_families(monkeypatch):
    assert {*VISION_MODELS, "idefics3", "smolvlm"} == sharing.FRAME_MODELS
    model, processor = tiny_vision_model()
    frames = list(np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8))
    expected = Verifier.from_model(model, processor, min_mass=0).progress("lift", frames)
    monkeypatch.setattr(sharing, "FRAME_MODELS", set())
    with pytest.warns(VerifierWarning, match="prompts with frames"):
        found = Verifier.from_model(model, processor, min_mass=0).progress("lift", frames)
    assert found == pytest.approx(expected, abs=1e-5)
