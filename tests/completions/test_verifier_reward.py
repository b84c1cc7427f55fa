import pickle
import sys
import warnings
import zlib

import numpy as np
import pytest

from llmv_rl import RewardModel, VerifierReward
from llmv_rl.errors import RewardHackingWarning
from llmv_rl.rewards import GroupScores
from llmv_rl.rewards.monitor import HackingWatch
from llmv_rl.trainers.async_reward import Remembered
from support.scripted import ScriptedBackend, judged_text, paper_verifier


def reward_of(backend=None, mode="outcome", **settings):
    return VerifierReward(paper_verifier(backend or ScriptedBackend(), "answer"), mode, **settings)


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def seen(completion, prompt="task"):
    backend = ScriptedBackend(lambda prompt: 0.5)
    assert reward_of(backend)(prompts=[prompt], completions=[completion], unused=[1], trainer_state=None) == [0.5]
    return backend.prompts[0]


@pytest.mark.parametrize(
    "completion",
    [
        "<think>\nhmm\n</think>\n\n42",
        "hmm</think>42",
        [assistant("<think>hmm</think>42")],
        [assistant("42", reasoning_content="hmm")],
        [assistant("42", thinking="hmm", tool_calls=None)],
        [assistant([{"type": "text", "text": "42"}], reasoning="hmm")],
    ],
)
def test_thinking_reads_the_same_wherever_it_is(completion):
    assert judged_text(seen(completion)) == "hmm\n\n42"


def test_cut_off_and_empty_completions():
    assert judged_text(seen([assistant("<think>hmm")])) == judged_text(seen([assistant(None, reasoning_content="hmm")]))
    assert judged_text(seen([])) == judged_text(seen([assistant(None)])) == judged_text(seen("")) == ""


def test_tool_calls_their_results_and_the_system_message_are_shown():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    completion = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": 2},
        assistant("2"),
    ]
    prompt = seen(completion, [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}])
    assert judged_text(prompt) == (
        '<turn role="assistant">\n<call name="add">{"a": 1}</call>\n</turn>\n'
        '<turn role="tool" name="add">\n2\n</turn>\n<turn role="assistant">\n2\n</turn>'
    )
    assert '<task>\n<turn role="system">\nBe brief.\n</turn>\n<turn role="user">\n1+1?\n</turn>\n</task>' in prompt.text


@pytest.mark.parametrize("completion", [None, [1, 2], [{"text": "x"}], [assistant([{"type": "image"}])]])
def test_what_cannot_be_shown_is_refused(completion):
    with pytest.raises(ValueError, match="message"):
        seen(completion)


@pytest.mark.parametrize("aggregation", ["least_squares", "wins"])
def test_a_reward_depends_on_neither_order_nor_other_groups_and_equal_completions_tie(aggregation):
    noisy = ScriptedBackend(lambda prompt: zlib.crc32((prompt.text + prompt.prefill).encode()) / 2**32)
    reward = VerifierReward(RewardModel(paper_verifier(noisy, repeats=2), "tournament", aggregation=aggregation))
    rng = np.random.default_rng(0)
    for _ in range(20):
        completions = rng.choice(list("abcdefgh"), 8).tolist()
        alone = dict(zip(completions, reward(["p"] * 8, completions), strict=True))
        shuffled = rng.permutation(completions).tolist()
        assert reward(["o"] * 2 + ["p"] * 8, ["x", "y", *shuffled])[2:] == [alone[each] for each in shuffled]
        assert len(set(alone.values())) > 1


def test_groups_are_runs_of_equal_prompts_cut_at_the_group_size():
    batch = dict(prompts=["a"] * 4 + ["b"] * 2, completions=[f"q={q}" for q in (0.1, 0.2, 0.8, 0.9, 0.5, 0.5)])
    assert reward_of(standardize=True, group_size=2)(**batch) == pytest.approx([-1, 1, -1, 1, 0, 0])
    assert np.sign(reward_of(standardize=True)(**batch)).tolist() == [-1, -1, 1, 1, 0, 0]
    assert reward_of()([], []) == []


def test_a_skipped_group_gets_one_equal_reward_and_is_counted():
    reward = reward_of(on_error="skip")
    assert reward(list("aabb"), ["q=0.9", "q=nan", "q=0.2", "q=0.4"]) == pytest.approx([0, 0, 0.2, 0.4])
    assert (reward.metrics["verifier/failures"], reward.metrics["verifier/mean"]) == pytest.approx((1, 0.3))


def test_the_reference_is_shown_only_when_asked_for():
    backend, batch = ScriptedBackend(), dict(prompts=["p"], completions=["q=1"], answer=[31415])
    reward_of(backend)(**batch)
    reward_of(backend, reference_column="answer")(**batch)
    assert ["31415" in prompt.text for prompt in backend.prompts] == [False, True]
    with pytest.raises(ValueError, match="no column 'gold'"):
        reward_of(reference_column="gold")(**batch)
    with pytest.raises(ValueError, match="one value for each"):
        reward_of()(["p", "p"], ["q=1"])


def test_the_logged_metrics_by_hand():
    logged, qualities = {}, [0.9, 0.1, 0.9, 0.2, 0.4, 0.6, 0.5, 0.5, 0.5]
    reward_of(ScriptedBackend(mass=0.8), correctness="right")(
        prompts=list("aaabbbccc"),
        completions=[f"q={quality}" for quality in qualities],
        completion_ids=[[0] * round(10 * (1 - quality)) for quality in qualities],
        right=[1, 0, 0, 0, 0, 0, 0, 0, None],
        log_metric=logged.__setitem__,
    )
    assert logged.pop("verifier/seconds") > 0
    expected = dict(
        mean=4.6 / 9,
        group_std=(np.std(qualities[:3]) + np.std(qualities[3:6])) / 3,
        mass=0.8,
        failures=0,
        shortened=0,
        prompts=6,
        prompt_tokens=60,
        computed_tokens=24,
        only_gradient_share=1 / 3,
        pairwise_accuracy=0.75,
        length_correlation=-1,
        accuracy=1 / 8,
        hacking_alarm=0,
    )
    expected["cached_tokens"] = expected["prompt_tokens"] - expected["computed_tokens"]
    expected |= dict.fromkeys(("output_tokens", "reasoning_tokens", "cut_off_analyses", "cache_hits", "error_bound"), 0)
    assert logged == pytest.approx({f"verifier/{name}": value for name, value in expected.items()})


def test_a_climbing_score_with_falling_accuracy_warns():
    reward = reward_of(correctness="right")
    with pytest.warns(RewardHackingWarning, match="rose from .* fell from"):
        for score, right in zip(np.linspace(0.78, 0.91, 14), [2, 3, 1, 2, 2, 1, 2, 0, 1, 0, 0, 0, 0, 0], strict=True):
            reward(["p"] * 16, [f"q={score}"] * 16, right=np.arange(16) < right)
    assert reward.metrics["verifier/hacking_alarm"] == 1


@pytest.mark.parametrize("learning, tracking", [(0.0, 0.0), (0.0, 0.3), (0.4, 0.3)])
@pytest.mark.slow
def test_honest_noisy_runs_seldom_warn(learning, tracking):
    rng, alarms = np.random.default_rng(0), 0
    with warnings.catch_warnings(action="ignore"):
        for _ in range(40):
            watch, accuracy = HackingWatch(), rng.binomial(16, 0.15 + np.linspace(0, learning, 100)) / 16
            alarms += any(watch.update(0.6 + tracking * right + rng.normal(0, 0.05), right) for right in accuracy)
    assert alarms <= 2


@pytest.mark.parametrize("settings", [dict(mode="x"), dict(group_size=0), dict(gather="yes"), dict(on_error="x")])
def test_wrong_arguments_raise_before_a_model_loads(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        VerifierReward("/no/such/model", **settings)


def test_a_reward_model_brings_its_own_mode_and_a_reward_pickles():
    model = RewardModel(paper_verifier(ScriptedBackend()), "outcome")
    assert pickle.loads(pickle.dumps(VerifierReward(model)))(["p"], ["q=0.3"]) == pytest.approx([0.3])
    with pytest.raises(ValueError, match="conflicts"):
        VerifierReward(model, "tournament")


def test_any_object_with_the_protocol_can_be_the_reward_model():
    class Remote:
        mode = "outcome"

        def evaluate(self, groups):
            lengths = [np.array([float(len(each.steps[-1].reply)) for each in group]) for group in groups]
            return [GroupScores(each, list(each[:, None]), [None] * len(each), [None] * len(each)) for each in lengths]

        def metrics(self, results):
            return {"verifier/calls": 1}

    reward = VerifierReward(Remote())
    assert reward(prompts=["p", "p"], completions=["a", "bcd"]) == [1, 3]
    assert reward.metrics["verifier/calls"] == 1


def test_an_async_correctness_may_ask_another_and_may_exit():
    @Remembered
    async def graded(completions, **_):
        return [float(each == "q=1") for each in completions] if completions[0] else sys.exit(3)

    async def correct(**batch):
        return graded(**batch)

    reward = VerifierReward(paper_verifier(ScriptedBackend(), "answer"), "outcome", correctness=correct)
    reward(["task"] * 2, ["q=1", "q=0"])
    assert reward.metrics["verifier/accuracy"] == 0.5
    with pytest.raises(SystemExit):
        reward(["task"], [""])
