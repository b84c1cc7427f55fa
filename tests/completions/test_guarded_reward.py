import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from llmv_rl import GuardedReward, Verifier
from support.scripted import ScriptedBackend
from support.tiny_models import tiny_tokenizer


def guarded(mode="outcome", **settings):
    return GuardedReward(Verifier(ScriptedBackend(), "answer"), mode, **{"correctness": "right"} | settings)


def batch(right, qualities):
    return dict(prompts=["p"] * len(right), completions=[f"q={each:.2f}" for each in qualities], right=right)


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_a_wrong_group_is_ordered_by_the_judge_and_one_right_answer_in_16_is_the_only_one_reinforced(mode):
    reward = guarded(mode, weight=100, provisional_trust=1)
    tied = reward(**batch([0] * 4, [0.2, 0.8, 0.4, 0.6]))
    assert np.argsort(tied).tolist() == [0, 2, 3, 1] and reward.metrics["verifier/trust"] == 1
    rewards = np.array(reward(**batch([1] + [0] * 15, [0.5, 0.99, *np.linspace(0, 0.1, 14)])))
    assert (rewards > rewards.mean()).tolist() == [True] + [False] * 15 and rewards[1] > rewards[2]


def test_a_group_that_is_all_right_costs_nothing_and_extra_rewards_work_inside_the_guard():
    reward = guarded(extra_rewards={"tidy": 0.1})
    assert reward(**batch([1, 1], [0.1, 0.9]), tidy=[1, 0]) == pytest.approx([1.05, 0.95])
    assert not reward.model.verifier.backend.prompts
    rewards = guarded(extra_rewards={"tidy": 50})(**batch([1, 0, 0, 0], [0.5] * 4), tidy=[0, 1, 0, 0])
    assert rewards[0] == 1 and np.mean(rewards) > rewards[1] > rewards[2]


def test_only_tied_groups_leaves_mixed_ones_to_correctness_but_still_learns_from_them():
    reward = guarded(only_tied_groups=True, provisional_trust=0)
    for _ in range(9):
        assert reward(**batch([1, 1, 0, 0], [0.9, 0.8, 0.2, 0.1])) == [1, 1, 0, 0]
    assert reward.metrics["verifier/trust"] > 0
    assert pickle.loads(pickle.dumps(reward))(**batch([0, 0], [0.9, 0.1]))[0] > 0


@pytest.mark.parametrize("size", [2, 5, 64])
def test_a_completions_mean_token_advantage_keeps_its_sign_whatever_its_steps_score(size):
    rng, tokenizer = np.random.default_rng(size), tiny_tokenizer()
    for weight in (0.1, 100):
        right = [1, 0, *(rng.random(size - 2) < rng.random()).tolist()]
        texts = [
            "\n\n".join("x" * rng.integers(9) + f" q={q:.2f}" for q in rng.random(rng.integers(2, 5))) for _ in right
        ]
        reward = guarded("process", weight=weight, provisional_trust=1)
        reward.combiner.guard.learn = lambda groups: None  # The judge stays fully trusted.
        paid = reward.token_rewards(["p"] * size, list(map(tokenizer.encode, texts)), tokenizer, right=right)
        assert (paid.advantages.sum(dim=1) > 0).tolist() == list(map(bool, right))
        assert len(set(paid.advantages[0][paid.mask[0]].tolist())) > 1
        assert paid.rewards.sum().item() == pytest.approx(sum(right), abs=1e-4)


@pytest.mark.parametrize("bad", [dict(weight=-1), dict(provisional_trust=2), dict(extra_rewards={"a": np.nan})])
def test_bad_arguments_are_refused_before_a_model_loads(bad):
    with pytest.raises(ValueError, match=r"must be"):
        GuardedReward("/never/loaded", **{"correctness": "right"} | bad)


def test_standardising_has_no_effect():
    assert abs(guarded(standardize=True)(**batch([0, 0], [0.5, 0.51]))[0]) < 0.02


@pytest.mark.parametrize(
    ("right", "unknown_earns"), [([1, 1, 1, None], 1), ([0, 0, 0, None], 0), ([1, 0, 0, None], 1 / 3)]
)
def test_an_answer_that_could_not_be_graded_gains_nothing_from_the_judge(right, unknown_earns):
    rewards = guarded(provisional_trust=1)(**batch(right, [0.2, 0.3, 0.4, 0.8]))
    assert rewards[3] == pytest.approx(unknown_earns)
    assert all(rewards[3] <= reward for reward, outcome in zip(rewards, right, strict=True) if outcome == 1)


def test_nor_does_an_extra_reward_lift_it_above_a_right_answer():
    *right, unknown = guarded(extra_rewards={"tidy": 0.1})(**batch([1, 1, None], [0.5] * 3), tidy=[0, 1, 1])
    assert unknown <= min(right) < max(right)


@pytest.mark.parametrize("nearly", [0.1 + 0.2, np.float32(0.3), torch.tensor(0.3)])
def test_outcomes_that_differ_only_by_rounding_are_the_same(nearly):
    qualities = [0.8, 0.2, 0.4, 0.5]
    expected = guarded()(**batch([0.3] * 4, qualities))
    assert guarded()(**batch([nearly, 0.3, 0.3, 0.3], qualities)) == pytest.approx(expected) and expected[0] > 0.33


def test_the_judge_is_not_asked_where_a_graded_checker_orders_every_answer():
    reward = guarded()
    assert reward(**batch([0.1, 0.7, 0.4], [0.8, 0.2, 0.4])) == [0.1, 0.7, 0.4]
    assert not reward.model.verifier.backend.prompts
    reward(**batch([1, 0], [0.8, 0.2]))
    assert reward.state_dict()["agreement"]["groups"] == 1


@pytest.mark.parametrize("right", [[0, 10], [-10, 0], [0, np.inf]])
def test_correctness_on_another_scale_is_refused(right):
    with pytest.raises(ValueError, match=r"column 'right'.* row [01]"):
        guarded()(**batch(right, [0.5, 0.5]))


@pytest.mark.parametrize(
    "right", [["True", " false"], ["1", "0"], np.array([[1], [0]]), torch.tensor([[True], [False]]), pd.Series([1, 0])]
)
def test_correctness_is_read_as_tables_and_tensors_hold_it(right):
    assert guarded()(**batch(right, [0.5, 0.5])) == [1, 0]


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ([1, {"score": 1}], "'right'.* row 1"),
        (["right", "wrong"], "'right'.* row 0"),
        (np.ones((2, 2)), "'right'.* row 0"),
        ({0: 1, 1: 0}, "'right' must give a list"),
    ],
)
def test_correctness_that_is_no_number_is_refused_with_its_place(right, message):
    with pytest.raises(ValueError, match=message):
        guarded()(**batch(right, [0.5, 0.5]))


def test_extra_rewards_are_held_within_the_guard_where_every_answer_is_wrong():
    reward = guarded(extra_rewards={"tokens": -0.01}, provisional_trust=1)
    rewards = np.array(reward(**batch([0] * 4, [0.5, 0.1, 0.6, 0.8]), tokens=[900, 2000, 100, 50]))
    assert np.abs(rewards).max() == pytest.approx(0.25) and np.argsort(rewards).tolist() == [1, 0, 2, 3]


def test_a_blank_cannot_lead_its_group_through_its_length():
    reward, rng = guarded(provisional_trust=1, extra_rewards={"tokens": -0.001}), np.random.default_rng(0)
    for _ in range(30):
        lengths = [0, *rng.integers(200, 900, 3)]
        texts = [f"q={length / 5000:.3f}".ljust(length, "!") if length else "" for length in lengths]
        rewards = reward(prompts=["p"] * 4, completions=texts, right=[0] * 4, tokens=lengths)
        assert rewards[0] == pytest.approx(min(rewards))


@pytest.mark.parametrize("best", [1, 0.9, 0.4])
def test_trust_drops_when_the_best_answers_stop_coming(best):
    reward = guarded()
    for _ in range(60):
        reward(**batch([best, 0, 0, 0], [0.8, 0.3, 0.2, 0.1]))
    assert reward.metrics["verifier/trust"] == 1
    for _ in range(40):
        reward(**batch([0] * 4, [0.8, 0.3, 0.2, 0.1]))
    assert reward.metrics["verifier/trust"] == 0


def test_a_policy_that_outgrows_its_partial_credit_keeps_its_judge():
    reward = guarded()
    for step in range(150):
        best = 1 if step > 50 and step % 15 == 0 else 0.2
        reward(**batch([best, 0, 0, 0], [0.8, 0.3, 0.2, 0.1]))
        assert reward.metrics["verifier/trust"] >= 0.5


@pytest.mark.parametrize("judge", [lambda right, rng: rng.random(), lambda right, rng: 0.3 + 0.4 * (not right)])
def test_completions_that_never_left_their_thinking_earn_the_judge_no_trust(judge):
    reward, rng, right = guarded(), np.random.default_rng(0), [1, 1, 1, 0]
    for _ in range(60):
        replies = [f"q={judge(each, rng):.2f}" for each in right]
        reward(prompts=["p"] * 8, completions=replies + ["<think>Hm"] * 4, right=right + [0] * 4)
    assert reward.metrics["verifier/trust"] < 0.2


@pytest.mark.slow
def test_neither_blanks_nor_unseen_thinking_change_what_length_is_paid():
    def bonus_of_a_long_reply(quality_of, thinking, blanks):
        reward, rng = guarded(provisional_trust=1), np.random.default_rng(0)

        def completion(length, thought):
            return f"<think>{'hm' * thought}</think>q={quality_of(length, rng):.3f}{'!' * length}"

        for _ in range(60):
            replies = [completion(length, rng.integers(thinking + 1)) for length in rng.integers(0, 400, 4)]
            reward(
                prompts=["p"] * (4 + blanks),
                completions=replies + ["<think>" + "hm" * 900] * blanks,
                right=[0] * (4 + blanks),
            )
        pairs = [[completion(350, thinking // 2), completion(50, thinking // 2)] for _ in range(30)]
        return np.mean([reward(prompts=["p"] * 2, completions=pair, right=[0, 0])[0] for pair in pairs])

    assert abs(bonus_of_a_long_reply(lambda length, rng: length / 500, thinking=2000, blanks=0)) < 0.02
    assert abs(bonus_of_a_long_reply(lambda length, rng: rng.uniform(0.5, 0.7), thinking=0, blanks=2)) < 0.04
