"""Who is compared with whom, and a refusal where no one is."""

import numpy as np
import pytest
import torch

from llmv_rl import GuardedReward, RewardModel, Trajectory, Verifier, VerifierReward
from support.scripted import ScriptedBackend, judged_text
from support.tiny_models import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::llmv_rl.errors.VerifierWarning")


def reward_of(mode, backend=None, **settings):
    return VerifierReward(Verifier(backend or ScriptedBackend(), "answer"), mode, **settings)


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
@pytest.mark.parametrize("as_ids", [list, np.array, torch.tensor, lambda ids: [f"id {each}" for each in ids]])
def test_shuffled_rows_with_ids_get_the_rewards_of_ordered_ones(mode, as_ids):
    rng, reward = np.random.default_rng(0), reward_of(mode, standardize=True)
    ids, completions = np.repeat(range(6), 4), np.array([f"q={each:.3f}" for each in rng.random(24)])
    prompts, order = np.array([f"task {each // 2}" for each in ids]), rng.permutation(24)
    expected = np.array(reward_of(mode, standardize=True, group_size=4)(prompts.tolist(), completions.tolist()))
    shuffled = reward(prompts[order].tolist(), completions[order].tolist(), group_ids=as_ids(ids[order].tolist()))
    assert shuffled == pytest.approx(expected[order]) and reward.metrics["verifier/uncompared"] == 0


def test_ids_group_token_rewards_too():
    tokenizer, reward = tiny_tokenizer(), reward_of("outcome")
    ids = [tokenizer.encode(text) for text in ("q=0.9", "q=0.5", "q=0.1", "q=0.7")]
    paid = reward.token_rewards(["p"] * 4, ids, tokenizer, group_ids="a b a b".split())  # noqa: SIM905
    assert paid.advantages[:, 0].tolist() == pytest.approx([0.4, -0.1, -0.4, 0.1])


def test_a_tournament_shows_each_attempt_what_is_its_own_of_the_prompt_and_the_reference():
    backend, prompts = ScriptedBackend(), ["Find the key.\nYou are in the hall.", "Find the key.\nYou are in the shed."]
    reward = reward_of("tournament", backend, reference_column="answer")
    low, high = reward(prompts, ["q=0.1", "q=0.9"], group_ids=[7, 7], answer=["mat", "pot"])
    assert low < 0.5 < high
    assert all("<task>\nFind the key.\n</task>" in prompt.text for prompt in backend.prompts)
    assert set(map(judged_text, backend.prompts)) == {
        f'<turn role="user">\nYou are in the {room}.\n</turn>\n<turn role="reference">\n{place}\n</turn>\n'
        f'<turn role="assistant">\nq={quality}\n</turn>'
        for room, place, quality in (("hall", "mat", 0.1), ("shed", "pot", 0.9))
    }


COMPARING = {
    "tournament": lambda **more: reward_of("tournament", **more),
    "standardize": lambda **more: reward_of("outcome", standardize=True, **more),
    "guard": lambda **more: GuardedReward(Verifier(ScriptedBackend()), correctness="right", **more),
}


@pytest.mark.parametrize("kind", COMPARING)
@pytest.mark.parametrize(
    ("prompts", "size", "ids", "alone"),
    [("abaab", None, None, 3), ("aaaabbbb", 3, None, 2), ("aaa", None, [1, 2, 1], 1)],
)
def test_samples_with_nothing_to_compare_are_counted(kind, prompts, size, ids, alone):
    reward, count = COMPARING[kind](group_size=size), len(prompts)
    rewards = reward(list(prompts), [f"q=0.{n}" for n in range(count)], group_ids=ids, right=[0] * count)
    assert (len(rewards), reward.metrics["verifier/uncompared"]) == (count, alone)


@pytest.mark.parametrize("kind", COMPARING)
@pytest.mark.parametrize(("prompts", "ids"), [("a", None), ("abab", None), ("aa", [1, 2])])
def test_a_batch_in_which_no_two_samples_share_a_group_is_refused(kind, prompts, ids):
    with pytest.raises(ValueError, match="no two of this batch share one"):
        COMPARING[kind]()(list(prompts), ["q=0.5"] * len(prompts), group_ids=ids, right=[0] * len(prompts))


def test_a_reward_model_refuses_a_tournament_of_one():
    with pytest.raises(ValueError, match="nothing to compare"):
        RewardModel(Verifier(ScriptedBackend()), "tournament")([[Trajectory("a", "q=0.3")]])


@pytest.mark.parametrize("ids", [[1], [1, None], [1, float("nan")], [[1], [2]], "ab"])
def test_bad_ids_are_refused(ids):
    with pytest.raises(ValueError, match="group_ids"):
        reward_of("outcome")(["a", "a"], ["q=0.1", "q=0.2"], group_ids=ids)
