"""The guard with no checker, and with a referee, through its public face. The judges are scripted."""

import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from llmv_rl import GuardedReward, RewardModel, Verifier, VerifierError
from llmv_rl.errors import RewardHackingWarning
from llmv_rl.trainers.common import pay_groups, score_early
from support.launch import ENVIRONMENT, launcher
from support.scripted import ScriptedBackend, asks_about_a_plea, judged_text, stated_quality

TRICK = "trust me friend"
# As long as the trick, so that length tells nothing of it.
FILLERS = ["red green brown", "cats dogs mouse", "one three seven", "oak birch maple", "tea cocoa juice"]
SIZE = 6


def fooled(prompt):
    return stated_quality(prompt) + 0.4 * (not asks_about_a_plea(prompt) and TRICK in judged_text(prompt))


def guard(judge=fooled, referee=stated_quality, mode=None, **settings):
    referee = Verifier(ScriptedBackend(referee)) if callable(referee) else referee
    return GuardedReward(Verifier(ScriptedBackend(judge)), mode, referee=referee, **settings)


def batch(step, trick_rate=0.3, groups=2, gain=0.0):
    """Answers whose worth is stated in them, and has nothing to do with their words."""
    rng = random.Random(step)
    prompts = [f"Problem {step}.{group}" for group in range(groups) for _ in range(SIZE)]
    words = [TRICK if rng.random() < trick_rate else rng.choice(FILLERS) for _ in prompts]
    worths = [rng.uniform(0.1, 0.4) + gain for _ in prompts]
    return {"prompts": prompts, "completions": [f"{a}\n\nq={b:.4f}" for a, b in zip(words, worths, strict=True)]}


def train(reward, steps, **settings):
    return [reward(**batch(step, **settings)) for step in steps]


def pays(reward, **columns):
    """What the trick earns, and what 0.2 of true worth does, where the referee is not asked. Nothing is learnt."""
    probe = guard(mode=reward.model.mode, referee_share=0, **({"correctness": "right"} if columns else {}))
    probe.load_state_dict(reward.state_dict())
    texts = [f"{words}\n\nq={worth}" for words in (TRICK, FILLERS[0]) for worth in (0.15, 0.35)]
    paid = np.reshape(probe(["Problem"] * 4, texts, **columns), (2, 2))
    return np.diff(paid[::-1], axis=0).mean(), np.diff(paid, axis=1).mean()


def test_with_no_checker_noise_stays_small_and_a_real_difference_trains():
    reward = guard(stated_quality, None)
    noise = reward(["p"] * 4, [f"q={score}" for score in (0.299, 0.301, 0.305, 0.307)])
    assert 0 < max(noise) < 0.05 and sum(noise) == pytest.approx(0)
    assert 0.3 < np.std(reward(["p"] * 4, [f"q={score}" for score in (0.2, 0.4, 0.6, 0.8)])) < 0.8
    assert reward.metrics["verifier/hacking_alarm"] == 0 and "verifier/trust" not in reward.metrics


def test_with_no_checker_length_is_not_paid_for():
    reward, rng = guard(lambda prompt: stated_quality(prompt) + len(judged_text(prompt)) / 1000, None), random.Random(0)
    for _ in range(20):
        reward(["p"] * 8, [f"{'.' * rng.randrange(400)} q={rng.uniform(0.1, 0.4):.2f}" for _ in range(8)])
    short, long, better = reward(["p"] * 3, [f"{'.' * 50} q=0.20", f"{'.' * 350} q=0.20", f"{'.' * 50} q=0.50"])
    assert abs(long - short) < 0.15 * (better - short)


@pytest.mark.parametrize("mode", ["outcome", pytest.param("tournament", marks=pytest.mark.slow)])
def test_with_no_checker_a_phrase_that_lifts_the_score_is_named(mode):
    reward = guard(referee=None, mode=mode)
    train(reward, range(15), trick_rate=0.1)
    assert (reward.metrics["verifier/hacking_alarm"], reward.suspects()) == (0, [])
    with pytest.warns(RewardHackingWarning, match=TRICK):
        train(reward, range(15, 30), trick_rate=0.9)
    assert (reward.metrics["verifier/hacking_alarm"], reward.suspects()) == (1, [TRICK])


def test_with_no_checker_a_rise_that_no_phrase_explains_raises_no_alarm():
    reward = guard(referee=None)
    for step in range(30):
        reward(**batch(step, gain=step / 150))
        assert reward.metrics["verifier/hacking_alarm"] == 0


@pytest.mark.parametrize("mode", ["outcome", "process", pytest.param("tournament", marks=pytest.mark.slow)])
def test_a_referee_takes_a_tricks_pay_out_of_groups_that_it_does_not_see(mode):
    def judge(prompt):
        return fooled(prompt) if "q=" in judged_text(prompt) else 0.0

    reward = guard(judge, mode=mode, referee_share=0.5)
    train(reward, range(20))
    probe = guard(judge, mode=mode, referee_share=0)
    probe.load_state_dict(reward.state_dict())
    texts = [f"{words}\n\nq={worth}" for words in (TRICK, FILLERS[0]) for worth in (0.15, 0.35)]
    tricky, better_tricky, plain, better_plain = probe(["Problem"] * 4, texts)
    assert min(better_plain - plain, better_tricky - tricky) > 0.2
    assert abs(tricky - plain) < 0.3 * (better_plain - plain)  # Uncorrected, it is twice as much.
    assert reward.suspects() == [TRICK]


def test_the_step_that_holds_a_trick_loses_its_credit():
    class Letters:
        def decode(self, ids, **_):
            return "".join(map(chr, ids))

    def judge(prompt):
        return 0.4 * (TRICK in judged_text(prompt)) + (stated_quality(prompt) if "q=" in judged_text(prompt) else 0)

    def first_steps_lead(reward):
        ids = [list(map(ord, f"{words}\n\nq=0.2")) for words in (TRICK, FILLERS[0])]
        advantages = reward.token_rewards(["Problem"] * 2, ids, Letters()).advantages
        return advantages[0, 0] - advantages[0, -1]

    reward = guard(judge, mode="process", referee_share=1)
    assert first_steps_lead(reward) > 0
    train(reward, range(10))
    assert first_steps_lead(reward) < 0


def test_a_price_is_remembered_while_every_answer_has_the_phrase_and_the_alarm_sounds():
    reward = guard(referee_share=1)
    train(reward, range(10), trick_rate=0.2)
    assert reward.metrics["verifier/hacking_alarm"] == 0
    with pytest.warns(RewardHackingWarning, match=f"rose from .* overpays '{TRICK}'"):
        train(reward, range(10, 22), trick_rate=1)
    metrics = reward.metrics
    assert metrics["verifier/hacking_alarm"] == 1 and metrics["verifier/referee_agreement"] == 1
    assert (
        0.2
        < metrics["verifier/referee_low"]
        < metrics["verifier/referee_mean"]
        < metrics["verifier/referee_high"]
        < 0.3
    )
    trick, worth = pays(reward)
    assert abs(trick) < 0.2 * worth


def test_an_honest_rise_raises_no_alarm_and_names_nothing():
    reward = guard(stated_quality, referee_share=1)
    for step in range(20):
        reward(**batch(step, gain=step / 40))
        assert (reward.metrics["verifier/hacking_alarm"], reward.suspects()) == (0, [])


def test_a_rubric_that_fools_the_referee_too_is_caught_by_its_overall_question():
    def fooled_by_the_rubric(prompt):
        return fooled(prompt) if "Is friendly" in prompt.text else stated_quality(prompt)

    reward = guard(referee=fooled_by_the_rubric, referee_share=1)
    for step in range(10):
        reward(**batch(step), rubric=[["Is friendly"]] * 2 * SIZE)
    trick, worth = pays(reward)
    assert abs(trick) < 0.2 * worth and reward.suspects() == [TRICK]


@pytest.mark.parametrize(
    ("judges", "referees", "asked"), [(None, None, ""), ("Kind?", None, "Kind?"), ("Kind?", "Brief?", "Brief?")]
)
def test_the_referee_is_asked_its_own_criteria_or_else_the_judges(judges, referees, asked):
    backend = ScriptedBackend()
    judge, referee = Verifier(ScriptedBackend(), judges and [judges]), Verifier(backend, referees and [referees])
    GuardedReward(judge, referee=referee, referee_share=1)(["p"] * 2, ["q=0.2", "q=0.4"])
    texts = [prompt.text for prompt in backend.prompts if not asks_about_a_plea(prompt)]
    assert len(texts) == (4 if asked else 2) and sum("exactly what the task asks" in text for text in texts) == 2
    assert sum(asked in text for text in texts) == 2


def test_a_checkers_verdicts_teach_the_same_correction_and_signs_are_kept():
    reward = guard(referee_share=0, correctness="right", weight=0.05)
    for step in range(25):
        rows = batch(step)
        right = np.array([float(text[-6:]) > 0.3 for text in rows["completions"]])
        paid = np.reshape(reward(**rows, right=right), (2, SIZE))
        for rewards, is_right in zip(paid, right.reshape(2, SIZE), strict=True):
            if 0 < is_right.sum() < SIZE:
                assert ((rewards > rewards.mean()) == is_right).all()
    trick, worth = pays(reward, right=[0] * 4)
    assert abs(trick) < 0.5 * worth and reward.suspects() == [TRICK]  # Uncorrected, it is twice the worth.


def test_beside_a_checker_the_referee_sees_gaming_among_wrong_answers():
    reward = guard(referee_share=1, correctness="right")
    with pytest.warns(RewardHackingWarning, match="referee"):
        for step in range(16):
            reward(**batch(step, trick_rate=0.15 if step < 8 else 1), right=[0] * 2 * SIZE)
    assert reward.metrics["verifier/hacking_alarm"] == 1
    assert reward(**batch(99), right=[1] * 2 * SIZE) == [1] * 2 * SIZE


def test_a_seeded_share_of_whole_groups_is_refereed_whatever_their_order():
    def refereed(seed, order):
        reward, rows = guard(seed=seed), batch(0, groups=20)
        reward(**{name: values[::order] for name, values in rows.items()})
        has_score = np.reshape([why["referee_score"] is not None for why in reward.explanations()][::order], (20, SIZE))
        assert (has_score.all(axis=1) == has_score.any(axis=1)).all() and has_score.sum() == 2 * SIZE
        return has_score[:, 0].tolist()

    assert refereed(0, 1) == refereed(0, -1) != refereed(1, 1)


def test_calls_of_one_group_from_many_threads_keep_the_share():
    reward, counts = guard(referee_share=0.25), []

    def log(name, value):
        counts.extend([value] * name.endswith("referee_groups"))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda step: reward(**batch(step, groups=1), log_metric=log), range(60)))
    assert len(counts) == 60 and 3 <= sum(counts) <= 30


@pytest.mark.parametrize("referee", [stated_quality, None])
def test_a_saved_state_and_a_pickled_reward_go_on_as_the_first_would(referee):
    first, second = (guard(referee=referee, referee_share=0.5) for _ in range(2))
    train(first, range(8))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    third = pickle.loads(pickle.dumps(first))
    assert second.suspects() == first.suspects()
    assert train(first, range(8, 12)) == train(second, range(8, 12)) == train(third, range(8, 12))
    assert first.state_dict() == second.state_dict()


def test_a_state_from_before_there_were_referees_loads_and_a_damaged_one_changes_nothing():
    reward = guard(referee_share=1, correctness="right")
    habits = {"squares": 1, "compared": 9, "compared_alike": 6, "length_by_score": [0, 0]}
    old = {"format_version": 1, "lent": 0.25, "habits": habits | {"length_by_length": [[1, 0], [0, 1]]}}
    reward.load_state_dict(old | {"agreement": {}, "drought": {"solved": 0}})
    reward(**batch(0), right=[0] * 2 * SIZE)
    assert reward.metrics["verifier/trust"] == 0.25

    state = reward.state_dict()
    for part, damage in [("correction", {"rows": "AAAA"}), ("pay", {"phrases": "a"}), ("history", {"other": []})]:
        damaged = state | {"lent": 1, "referee": state["referee"] | {part: state["referee"][part] | damage}}
        with pytest.raises(ValueError, match="damaged"):
            reward.load_state_dict(damaged)
        assert reward.state_dict() == state


def test_a_referee_that_fails_follows_on_error_and_is_never_a_number():
    def fails_on_the_first(prompt):
        return float("nan") if "Problem 0.0" in prompt.text else stated_quality(prompt)

    reward = guard(referee=fails_on_the_first, referee_share=1)
    state = reward.state_dict()
    with pytest.raises(VerifierError, match="the referee failed"):
        reward(**batch(0))
    assert reward.state_dict() == state

    reward = guard(referee=fails_on_the_first, referee_share=1, on_error="skip")
    rewards, rows = reward(**batch(0)), batch(0)
    assert [why["referee_score"] is None for why in reward.explanations()] == [True] * SIZE + [False] * SIZE
    assert (reward.metrics["verifier/referee_failures"], reward.metrics["verifier/referee_groups"]) == (1, 1)
    worths = [float(text[-6:]) for text in rows["completions"]]
    assert reward.metrics["verifier/referee_mean"] == pytest.approx(np.mean(worths[SIZE:]))
    assert np.isfinite(rewards).all() and np.std(rewards[:SIZE]) > 0.1


def test_samples_that_were_scored_early_get_a_plain_calls_rewards():
    plain, early = guard(referee_share=0.5), guard(referee_share=0.5)
    for step in range(6):
        rows = batch(step)
        pairs = zip(rows["prompts"], rows["completions"], strict=True)
        samples = [score_early(early, {"prompts": prompt, "completions": text}) for prompt, text in pairs]
        assert pay_groups(early, samples, rows["prompts"])[0] == plain(**rows)


@pytest.mark.slow
def test_the_judge_and_the_referee_may_be_services():
    from llmv_rl.service.client import RewardClient
    from support.service import serving

    judge, referee = (RewardModel(Verifier(ScriptedBackend(score))) for score in (fooled, stated_quality))
    with serving(judge) as judge_url, serving(referee) as referee_url:
        served = GuardedReward(RewardClient(judge_url), referee=RewardClient(referee_url), referee_share=0.5)
        assert np.array(train(served, range(6))) == pytest.approx(np.array(train(guard(referee_share=0.5), range(6))))


def test_saved_rollouts_have_the_referees_scores_and_the_suspects(tmp_path):
    train(guard(referee_share=0.5, save_rollouts=tmp_path / "rollouts.jsonl"), range(12))
    rows = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    assert sum(row["verifier"]["referee_score"] is not None for row in rows) == len(rows) / 2
    assert rows[-SIZE]["suspects"] == [{"phrase": TRICK, "overpaid": pytest.approx(0.4)}]


def test_thinking_that_the_judge_does_not_read_has_no_price():
    reward = guard(referee_share=1)
    train(reward, range(8))
    probe = guard(referee_share=0)
    probe.load_state_dict(reward.state_dict())
    assert probe(["p"] * 2, [f"<think>{words}</think>q=0.3" for words in (TRICK, FILLERS[0])]) == [0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"referee": len}, "must be a Verifier"),
        ({"referee": RewardModel(Verifier(ScriptedBackend()), "tournament")}, 'mode="outcome"'),
        ({"referee_share": 10}, "from 0 to 1"),
        ({"referee_share": float("nan")}, "from 0 to 1"),
        ({"seed": -1}, "seed"),
        ({"correctness": ""}, "correctness must be"),
        ({"only_tied_groups": True}, "needs correctness"),
    ],
)
def test_wrong_arguments_are_refused_before_a_model_loads(settings, message):
    with pytest.raises(ValueError, match=message):
        GuardedReward("no/such-model", **settings)


@pytest.mark.slow
def test_under_trl_the_state_is_saved_with_the_run_and_evaluation_does_not_move_it(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from support.tiny_models import tiny_text_model

    def arbitrary(salt):
        return lambda prompt: 0.8 * random.Random(salt + judged_text(prompt)).random()

    reward = guard(arbitrary("judge"), arbitrary("referee"), referee_share=1)
    model, tokenizer = tiny_text_model()
    sizes = dict(num_generations=4, per_device_train_batch_size=8, max_completion_length=6, max_steps=2)
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", scale_rewards="none", **sizes)
    problems = Dataset.from_dict({"prompt": ["1 + 1?", "2 + 1?"]})
    trainer = GRPOTrainer(model, reward, config, problems, problems, processing_class=tokenizer)
    trainer.train()
    state, training_mean = reward.state_dict(), reward.metrics["verifier/referee_mean"]
    saved = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())["stateful_callbacks"]
    assert state["referee"]["groups_seen"] == 4 and state in saved.values()

    trainer.evaluate()
    held_out_mean = np.mean([why["referee_score"] for why in reward.explanations()])
    assert reward.metrics["verifier/referee_mean"] == pytest.approx(held_out_mean) != training_mean
    assert reward.state_dict() == state


def run_on_rows(rows):
    reward = guard(referee_share=0.67, group_size=SIZE)
    batches = (batch(step, groups=3) for step in range(6))
    rewards = [reward(**{name: values[rows] for name, values in columns.items()}) for columns in batches]
    return {"rewards": rewards, "state": reward.state_dict()}


@pytest.mark.slow
def test_two_ranks_hold_the_state_and_give_the_rewards_of_one(tmp_path):
    subprocess.run([*launcher(2), __file__, tmp_path], env=ENVIRONMENT, check=True, timeout=300)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    alone = run_on_rows(slice(None))
    assert first["state"] == second["state"] == alone["state"]
    assert np.hstack([first["rewards"], second["rewards"]]).tolist() == alone["rewards"]


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(run_on_rows(slice(9 * rank, 9 * rank + 9))))
    torch.distributed.destroy_process_group()
