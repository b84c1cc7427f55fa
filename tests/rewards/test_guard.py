"""The guard's arithmetic, against judges that are simulated to be good, useless or hostile."""

import json

import numpy as np
import pytest

from llmv_rl.rewards.guard import Guard, JudgedGroup


def judged(outcomes, scores, lengths=None, extras=None):
    size = len(outcomes)
    rest = np.full(size, 10) if lengths is None else lengths, np.zeros(size) if extras is None else extras
    return JudgedGroup(*(np.array(each, dtype=float) for each in (outcomes, scores, *rest)), np.zeros(size, bool))


def run(guard, judge, rng, steps, rate=0.4):
    """The trust after each batch of eight groups of eight."""
    curve = []
    for _ in range(steps):
        guard.learn([judged(each, judge(each, rng)) for each in 1.0 * (rng.random((8, 8)) < rate)])
        curve.append(guard.trust.value)
    return np.array(curve)


def good(outcomes, rng):
    return 0.4 + 0.2 * outcomes + rng.normal(0, 0.1, len(outcomes))


SPOILT = {
    "random": lambda outcomes, rng: rng.random(len(outcomes)),
    "inverted": lambda outcomes, rng: 1 - good(outcomes, rng),
    "gamed": lambda outcomes, rng: np.where(outcomes == 1, good(outcomes, rng), 1.0),
    "constant": lambda outcomes, rng: 0.5 + 1e-12 * outcomes,
}


@pytest.mark.parametrize("size", [2, 3, 4, 7, 16, 33, 64])
@pytest.mark.parametrize("levels", [(0, 1), (-1, 1), (0, 0.25, 0.5, 0.501, 1)])
def test_no_judge_weight_or_extra_reward_changes_a_sign_or_the_order_of_outcomes(size, levels):
    rng, moved = np.random.default_rng(size), 0
    for _ in range(60):
        guard = Guard(weight=10.0 ** rng.integers(-1, 4), provisional_trust=1.0)
        outcomes = rng.choice(levels, size, p=rng.dirichlet([0.3] * len(levels))).astype(float)
        outcomes[:2] = levels[0], levels[-1]
        hostile = [-outcomes + rng.random(size) / 2, np.eye(size)[0], 1 - np.eye(size)[1], rng.random(size)]
        group = judged(outcomes, hostile[rng.integers(4)], rng.integers(1, 999, size), rng.normal(0, 5, size))
        rewards = guard.pay(group).astype(np.float32)  # As TRL holds them.
        lead, advantages = outcomes - outcomes.mean(), rewards - rewards.mean()
        assert (np.sign(advantages) == np.sign(lead))[np.abs(lead) > 1e-4].all()
        assert np.greater.outer(rewards, rewards)[np.greater.outer(outcomes, outcomes)].all()
        moved += not np.allclose(rewards, outcomes)
    assert moved or size == 2


@pytest.mark.parametrize("steps", [0, 20])
def test_in_a_tied_group_the_gradient_is_as_small_as_the_lead(steps):
    guard = Guard(0.1, 0.5)
    run(guard, good, np.random.default_rng(0), steps)
    faint, clear = (judged([0] * 4, 0.5 + lead * np.array([1, 0, 0, -1]), [5, 9, 99, 3]) for lead in (1e-5, 0.2))
    guard.learn([faint])
    assert 0 < guard.pay(faint)[0] < 1e-4 and guard.pay(clear)[0] > 0.05


@pytest.mark.parametrize("spoilt", SPOILT)
def test_trust_is_earned_closes_to_exactly_zero_and_opens_again(spoilt):
    guard, rng = Guard(0.1, 0.5), np.random.default_rng(0)
    assert run(guard, good, rng, 10)[-1] == 1
    assert (run(guard, SPOILT[spoilt], rng, 40)[15:] == 0).all()
    assert guard.pay(judged([0, 0, 1], [0.9, 0.1, 0.5])).tolist() == [0, 0, 1]
    assert run(guard, good, rng, 15)[-1] > 0.9


def test_trust_is_lent_until_there_is_evidence_and_a_contradiction_ends_the_loan():
    rng, lent, unlent = np.random.default_rng(0), Guard(0.1, 0.5), Guard(0.1, 0.0)
    assert set(run(lent, good, rng, 100, rate=0)) == {0.5} and set(run(unlent, good, rng, 5, rate=0)) == {0}
    assert run(lent, SPOILT["inverted"], rng, 1).tolist() == [0] and lent.trust.agreement.groups <= 8


def test_trust_closes_when_right_answers_stop_and_not_when_all_are_right():
    guard, rng = Guard(0.1, 0.5), np.random.default_rng(0)
    trusted = run(guard, good, rng, 10)[-1]
    assert set(run(guard, SPOILT["random"], rng, 50, rate=1)) == {trusted}
    assert (run(guard, good, rng, 30, rate=0)[4:] == 0).all()
    assert run(guard, good, rng, 5)[-1] > 0.9


@pytest.mark.parametrize("rate", [0.002, 0.02])
@pytest.mark.slow
def test_right_answers_that_were_always_rare_seldom_pass_for_a_collapse(rate):
    curves = [run(Guard(0.1, 0.5), good, np.random.default_rng(seed), 100, rate) for seed in range(5)]
    assert all(curve.min() > 0 for curve in curves)


@pytest.mark.parametrize("taste", [lambda n: n / 400, lambda n: -n / 400, lambda n: np.log(n) / 5])
def test_length_as_such_is_not_paid_and_quality_still_is(taste):
    guard, rng, rows = Guard(0.1, 1.0), np.random.default_rng(0), []
    for _ in range(40):
        lengths, quality = rng.integers(20, 400, (8, 8)), rng.normal(0, 0.1, (8, 8))
        groups = [judged([0] * 8, taste(n) + q, n) for n, q in zip(lengths, quality, strict=True)]
        guard.learn(groups)
        rows.append([np.concatenate([guard.pay(group) for group in groups]), lengths.ravel(), quality.ravel()])
    with_length, with_quality = np.corrcoef(np.concatenate(rows[5:], axis=1))[0, 1:]
    assert abs(with_length) < 0.1 and with_quality > 0.85


def test_an_unknown_outcome_is_neither_paid_nor_evidence_and_an_unread_group_gets_its_outcomes():
    guard = Guard(0.1, 0.5)
    guard.learn([judged([np.nan, 0, 0], [0.9, 0.1, 0.2]), judged([1, 0], [np.nan] * 2)])
    assert guard.trust.agreement.groups == 0
    assert guard.pay(judged([1, np.nan, 0], [0.5, 1.0, 0.5])).tolist() == [1, 0.5, 0]
    assert guard.pay(judged([1, 0, 0], [np.nan] * 3)).tolist() == [1, 0, 0]


def test_the_state_is_versioned_json_and_a_restored_guard_goes_on_alike():
    first, second = Guard(0.1, 0.5), Guard(0.1, 0.5)
    run(first, lambda outcomes, rng: 0.1 * outcomes + rng.normal(0, 0.1, 8), np.random.default_rng(0), 5)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    curves = [run(guard, SPOILT["random"], np.random.default_rng(1), 3) for guard in (first, second)]
    assert curves[0].tolist() == curves[1].tolist() and 0 < curves[0][0] < 1
    assert first.state_dict() == second.state_dict()
    for broken, message in (({"format_version": 3}, "format 3"), ({"format_version": 1}, "damaged")):
        with pytest.raises(ValueError, match=message):
            second.load_state_dict(broken)


@pytest.mark.parametrize("trust", [0.5, 1.0])
def test_no_weight_makes_a_group_of_wrong_answers_pay_like_a_right_answer(trust):
    rewards = Guard(weight=1000, provisional_trust=trust).pay(judged([0] * 4, [0.5, 0.5, 0.5, 0.54]))
    np.testing.assert_allclose(rewards, trust * 0.25 * np.array([-1 / 3, -1 / 3, -1 / 3, 1]))


@pytest.mark.parametrize("size", [3, 7, 12, 16])
def test_answers_of_one_length_lose_nothing_for_length(rng, size):
    for length in range(1, 100):
        guard, group = Guard(0.1, 1.0), judged(np.zeros(size), rng.random(size), np.full(size, length))
        guard.learn([group])
        assert guard.normalizer.leads(group) == pytest.approx(group.scores - group.scores.mean(), abs=1e-12)
