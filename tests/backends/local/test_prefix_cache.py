"""What is kept between calls saves tokens, changes no bit, and goes when the weights change."""

import numpy as np
import pytest
import torch

from llmv_rl import RewardModel, Trajectory, Verifier
from llmv_rl.backends.local import backend as local
from support.independent import IndependentBackend
from support.tiny_models import saved, tiny_text_model, with_random_norms

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

FIRST, SECOND = ([Trajectory(task, answer) for answer in ("42", "It is 32.", "7")] for task in ("17 + 25?", "3 + 4?"))


def judge(model, tokenizer):
    return Verifier.from_model(model, tokenizer, "short_answer", style="paper", min_mass=0)


def scored(verifier, group, mode="outcome"):
    [result] = RewardModel(verifier, mode).evaluate([group])
    return result.scores, result.usage.computed_tokens


def note_tokens(verifier):
    return len(verifier.backend.encoder.tokenizer.encode(verifier.criteria.note))


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_sliding", "qwen3_5_text", "phi3_long"])
def test_a_kept_note_is_computed_once_and_changes_no_bit(name, mode, device):
    model, tokenizer = tiny_text_model(name)
    used, fresh = (judge(model.to(device, torch.bfloat16), tokenizer) for _ in range(2))
    scored(used, FIRST, mode)
    (warm, fewer), (cold, more) = scored(used, SECOND, mode), scored(fresh, SECOND, mode)
    assert np.array_equal(warm, cold) and more - fewer > note_tokens(used)


def test_a_batch_seen_before_costs_nothing_in_any_order_and_lends_nothing_to_another():
    model, tokenizer = tiny_text_model()
    used, fresh = (judge(model.to(torch.bfloat16), tokenizer) for _ in range(2))
    first, _ = scored(used, FIRST)
    again, tokens = scored(used, FIRST[::-1])
    assert np.array_equal(again[::-1], first) and tokens == 0
    assert np.array_equal(scored(used, FIRST[:2])[0], scored(fresh, FIRST[:2])[0])


def through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 4


def in_place(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(-1)


def replaced(model):
    model.load_state_dict(with_random_norms(tiny_text_model(seed=1)[0]).state_dict(), assign=True)


@pytest.mark.parametrize(
    ("change", "own"), [(through_data, False), (in_place, False), (replaced, False), (in_place, True), (replaced, True)]
)
def test_nothing_outlives_a_change_of_the_weights(change, own, tmp_path):
    model, tokenizer = tiny_text_model()
    verifier = judge(model, tokenizer)
    if own:
        verifier = Verifier.from_pretrained(
            saved(tmp_path, model, tokenizer), "short_answer", style="paper", min_mass=0, device="cpu"
        )
        model = verifier.backend.source.model
    tracker = verifier.track("17 + 25?")
    before, _ = scored(verifier, FIRST)[0], tracker.update("Add the tens.")
    change(model)
    exact = Verifier(IndependentBackend(model, tokenizer), "short_answer", style="paper", min_mass=0)
    expected = scored(exact, FIRST)[0]
    assert np.abs(expected - before).max() > 1e-4
    assert scored(verifier, FIRST)[0] == pytest.approx(expected, abs=1e-5)
    assert tracker.update("42") == pytest.approx(exact.progress("17 + 25?", ["Add the tens.", "42"])[1], abs=1e-5)


def test_training_an_adapter_keeps_what_the_base_weights_computed():
    from peft import LoraConfig, get_peft_model

    model, tokenizer = tiny_text_model()
    policy = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    verifier = judge(policy, tokenizer)
    scored(verifier, FIRST)
    policy(torch.arange(20)[None]).logits.sum().backward()
    torch.optim.SGD([each for each in policy.parameters() if each.requires_grad], 0.1).step()
    assert scored(verifier, FIRST)[1] == 0


def test_a_cast_and_an_adapter_that_stays_on_count_as_changes():
    model, tokenizer = tiny_text_model()
    model.model.norm.lora_A = torch.nn.Parameter(torch.zeros(3))
    own = Verifier.from_model(model, tokenizer).backend.source
    before = own.weights_stamp()
    model.model.norm.lora_A.data += 1
    assert own.weights_stamp() != before
    before = own.weights_stamp()
    model.double()
    assert own.weights_stamp() != before


def test_a_note_over_the_budget_is_computed_each_time(monkeypatch):
    monkeypatch.setattr(local, "PREAMBLE_TOKENS", 50)
    verifier = judge(*tiny_text_model())
    assert all(scored(verifier, group)[1] > note_tokens(verifier) for group in (FIRST, SECOND))
