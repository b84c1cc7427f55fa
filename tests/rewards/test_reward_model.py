import numpy as np
import pytest

from llmv_rl import RewardModel, Trajectory, Verifier, VerifierError
from llmv_rl.errors import VerifierWarning
from llmv_rl.rewards.episodes import potential_rewards
from llmv_rl.rewards.shaping import sample_steps
from support.scripted import ScriptedBackend


def group(*qualities, task="task"):
    return [Trajectory(task, ["thinking", f"q={quality}"]) for quality in qualities]


def model(mode, backend=None, **settings):
    return RewardModel(Verifier(backend or ScriptedBackend(), "answer", style="paper"), mode, **settings)


def episode(length, **outcome):
    return Trajectory("task", [np.full((8, 8, 3), step, np.uint8) for step in range(length)], **outcome)


def brightness(prompt):
    return prompt.frames[-1].pixels.max() / 100


def test_outcomes_are_paid_on_the_last_step():
    assert np.array(model("outcome", weight=2)([group(0.2, 0.7)])) == pytest.approx(np.array([[[0, 0.4], [0, 1.4]]]))


def test_tournament_rewards_are_free_of_slot_bias_which_is_logged():
    rewards = model("tournament", ScriptedBackend(slot_bias=0.1), schedule="pivot")
    results = rewards.evaluate([group(0.2, 0.8, 0.5, 0.1)])
    assert [r[-1] for r in results[0].rewards] == pytest.approx(1 / (1 + np.exp(-np.array([-0.2, 0.4, 0.1, -0.3]))))
    metrics = rewards.metrics(results)
    assert (metrics["verifier/slot_bias"], metrics["verifier/mean"]) == pytest.approx((0.1, 0.45))
    assert metrics["verifier/prompt_tokens"] == 10 * len(rewards.verifier.backend.prompts)


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_a_failure_raises_or_skips_only_its_own_group(mode):
    good, bad = group(0.2, 0.7), group(0.9, "nan", task="other")
    good, bad = ([Trajectory(t.task, t.steps[1:]) for t in each] for each in (good, bad))
    with pytest.raises(VerifierError):
        model(mode)([good, bad])
    results = model(mode, on_error="skip").evaluate([bad, good])
    assert np.array_equal(results[0].rewards, [[0], [0]]) and "unreadable" in results[0].error
    assert np.array_equal(results[1].rewards, model(mode)([good])[0])
    assert RewardModel.metrics(results)["verifier/failures"] == 1


def test_process_rewards_interpolate_sampled_frames():
    backend = ScriptedBackend(brightness)
    [[rewards]] = model("process", backend, frames=4, weight=0.5)([[episode(31)]])
    assert rewards == pytest.approx(0.5 * np.arange(31) / 100)
    assert [[frame.pixels.max() for frame in p.frames] for p in backend.prompts] == [
        [0],
        [0, 10],
        [0, 10, 20],
        [0, 10, 20, 30],
    ]


def test_the_papers_form_shapes_only_successes_unless_asked():
    episodes = [[episode(3, success=False), episode(2, success=True)]]
    backend = ScriptedBackend(brightness)
    assert np.concatenate(model("process", backend, shaping="additive")(episodes)[0]) == pytest.approx(
        [0, 0, 0, 0, 0.01]
    )
    assert len(backend.prompts) == 2
    assert model("process", backend, shaping="additive", successful_only=False)(episodes)[0][0] == pytest.approx(
        [0, 0.01, 0.02]
    )


@pytest.mark.parametrize(
    "outcome, last", [(dict(success=True), -0.01), (dict(success=False), 0.008), (dict(terminated=True), -0.01)]
)
def test_the_potential_is_zero_on_termination_but_not_on_truncation(outcome, last):
    rewards = model("process", ScriptedBackend(brightness), shaping="potential", gamma=0.9)
    assert rewards([[episode(3, **outcome)]])[0][0] == pytest.approx([0, 0.009, last])


def test_potential_rewards_telescope():
    rng = np.random.default_rng(0)
    for length in rng.integers(1, 50, 300):
        progress, gamma = rng.random(length), rng.uniform(0.5, 1)
        discounts = gamma ** np.arange(length)
        assert discounts @ potential_rewards(progress, gamma, True) == pytest.approx(0, abs=1e-12)
        assert discounts @ potential_rewards(progress, gamma, False) == pytest.approx(gamma**length * progress[-1])


def test_sampled_steps_are_distinct_even_and_span_the_episode():
    for length in range(1, 60):
        sampled = sample_steps(length, 10)
        assert (len(set(sampled)), sampled[0], sampled[-1]) == (min(10, length), 0, length - 1)
        assert length == 1 or np.ptp(np.diff(sampled)) <= 1


@pytest.mark.parametrize(
    "settings",
    [dict(mode="best"), dict(on_error="zero"), dict(pivots=0), dict(aggregation="elo"), dict(gamma=2), dict(frames=1)],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        RewardModel(Verifier(ScriptedBackend()), **settings)


@pytest.mark.parametrize(
    "groups", [group(0.1, 0.2), [[]], [[Trajectory("task", [])]], [group(0.1) + group(0.2, task="b")]]
)
def test_wrong_groups_are_refused(groups):
    with pytest.raises(ValueError, match=r"group|step|one task"):
        model("tournament")(groups)


def test_mean_wins_without_both_slot_orders_warns():
    with pytest.warns(VerifierWarning, match="slot B"):
        model("tournament", aggregation="wins")
