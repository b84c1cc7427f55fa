"""The reward inside TRL's real trainers, with tiny random policies."""

import asyncio
import json
import threading
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import TrainerCallback, TrainerState
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen3_chat_template, qwen3_thinking_2507_chat_template

from llmv_envs.math.grading import is_correct
from llmv_rl import GuardedReward, Verifier, VerifierReward
from llmv_rl.trainers.async_reward import Remembered
from llmv_rl.trainers.process_grpo import ProcessGRPOTrainer
from support.scripted import ScriptedBackend, judged_text, paper_verifier
from support.scripted_policy import allowed_tokens
from support.tiny_models import tiny_text_model, tiny_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

UNSCALED = dict(scale_rewards="none")
PROBLEMS = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"{n} + 1?"}] for n in (1, 2)]})


def arbitrary(prompt):
    return zlib.crc32(judged_text(prompt).encode()) / 2**32


def counts_steps(prompt):
    text = judged_text(prompt)
    return 0.2 + 0.2 * text.count("right") - 0.2 * text.count("wrong")


def reward_of(judge=arbitrary, mode="process", **settings):
    return VerifierReward(paper_verifier(ScriptedBackend(judge), "answer"), mode, **settings)


def by_length(completion_ids, **_):
    return [len(ids) / 10 + ids[0] / 600 for ids in completion_ids]


def script(model, tokenizer, reply):
    """Hold the policy's sampling to `reply(row, context)`, so that its completions are known."""
    model.generate = partial(model.generate, prefix_allowed_tokens_fn=allowed_tokens(tokenizer, reply))


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.latest = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.fixture
def train(tmp_path):
    """Runs a trainer, and keeps on it its last `gradient` and the `batches` that reached its loss."""

    def run(kind, policy, rewards, config=(), problems=PROBLEMS, resume=None, **settings):
        shared = dict(use_cpu=True, bf16=False, report_to="none", save_strategy="no", logging_steps=1, max_steps=1)
        shared |= dict(num_generations=4, per_device_train_batch_size=2, gradient_accumulation_steps=4)
        shared |= dict(max_completion_length=12, gradient_checkpointing=False, beta=0.0, disable_tqdm=True)
        args = (RLOOConfig if issubclass(kind, RLOOTrainer) else GRPOConfig)(str(tmp_path), **shared | dict(config))
        trainer = kind(policy[0], rewards, args, problems, processing_class=policy[1], **settings)
        trainer.add_callback(gradients := Gradients())
        trainer.batches, loss = [], trainer._compute_loss
        trainer._compute_loss = lambda model, inputs: trainer.batches.append(inputs) or loss(model, inputs)
        trainer.train(resume)
        trainer.gradient, trainer.logged = gradients.latest, trainer.state.log_history[0]
        return trainer

    return run


def stops_early():
    """A policy whose completions differ in length, so that TRL trims its micro-batches."""
    model, tokenizer = tiny_text_model()
    model.generate = partial(model.generate, sequence_bias=[[[tokenizer.eos_token_id], 5.0]])
    return model, tokenizer


def rows_of(trainer):
    for batch in trainer.batches:
        yield from zip(batch["completion_ids"], batch["advantages"], strict=True)


@pytest.mark.parametrize(
    "config",
    [
        dict(),
        dict(loss_type="grpo", num_iterations=2, max_steps=2, learning_rate=0.01, mask_truncated_completions=True),
        dict(loss_type="dr_grpo", scale_rewards="none", pad_to_multiple_of=4),
    ],
)
def test_at_weight_zero_the_loss_and_gradients_are_the_stock_trainers(train, config):
    stock = train(GRPOTrainer, stops_early(), by_length, config)
    steps = partial(train, ProcessGRPOTrainer, rewards=by_length, config=config, process_reward=reward_of(split=list))
    at_zero, weighted = steps(stops_early(), process_weight=0), steps(stops_early(), process_weight=1)
    assert len({batch["advantages"].shape for batch in at_zero.batches}) > 1
    assert at_zero.state.log_history[-1]["train_loss"] == stock.state.log_history[-1]["train_loss"]
    assert torch.equal(at_zero.gradient, stock.gradient) and stock.gradient.norm() > 0.01
    assert (weighted.gradient - stock.gradient).norm() > 0.01


def test_with_one_step_a_completion_it_is_the_stock_trainer_with_one_more_reward(train):
    reward, unscaled = reward_of(split="turns", standardize=True), dict(scale_rewards="none")
    stock = train(GRPOTrainer, stops_early(), [by_length, reward], unscaled | dict(reward_weights=[1, 0.3]))
    ours = train(ProcessGRPOTrainer, stops_early(), by_length, unscaled, process_reward=reward, process_weight=0.3)
    torch.testing.assert_close(ours.gradient, stock.gradient)


@pytest.mark.parametrize("standardize", [False, True])
def test_the_wrong_steps_tokens_get_the_lowest_advantage(train, standardize):
    replies = ["right\n\nwrong é\n\nright", "right\n\nright\n\nright", "wrong\n\nright", "right\n\nright\n\nwrong 🙂"]
    model, tokenizer = tiny_text_model()
    script(model, tokenizer, lambda row, _: replies[row % 4])
    reward, config = reward_of(counts_steps, standardize=standardize), dict(max_completion_length=30)
    trainer = train(ProcessGRPOTrainer, (model, tokenizer), None, config, process_reward=reward, process_weight=1)
    lowest = set()
    for ids, advantages in rows_of(trainer):
        written = ids != tokenizer.pad_token_id
        assert not advantages[~written].any()
        if "wrong" in tokenizer.decode(ids):
            lowest.add(tokenizer.decode(ids[advantages == advantages.min()]))
        else:
            assert (advantages[written] > 0).all()
    assert lowest == {"wrong é\n\n", "wrong\n\n", "wrong 🙂<|im_end|>"}
    assert trainer.logged["verifier/steps"] == 2.75


def test_groups_are_trls_where_their_prompts_differ(train):
    class Observing(ProcessGRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
            observed = [f"observation {index}" for index in range(len(prompts))]
            return super()._calculate_rewards(inputs, observed, completions, completion_ids_list)

    alike, observing = (
        train(kind, stops_early(), None, process_reward=reward_of(split="turns")).gradient
        for kind in (ProcessGRPOTrainer, Observing)
    )
    assert torch.equal(alike, observing) and alike.any()


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


@pytest.mark.parametrize("kind", [GRPOTrainer, ProcessGRPOTrainer])
def test_real_tool_calls_are_read_and_their_results_get_no_advantage(train, kind):
    def reply(row, context):
        if "<tool_response>" in context:
            return "wrong" if row % 2 else "right"
        return '<tool_call>\n{"name": "add", "arguments": {"a": 700, "b": 77}}\n</tool_call>'

    model, tokenizer = tiny_text_model()
    tokenizer.chat_template = qwen3_chat_template
    script(model, tokenizer, reply)
    reward = reward_of(lambda prompt: counts_steps(prompt) + 0.4 * ("777" in judged_text(prompt)), split="turns")
    config = dict(max_completion_length=200, num_generations=2, gradient_accumulation_steps=1)
    rewards = dict(rewards=reward) if kind is GRPOTrainer else dict(rewards=None, process_reward=reward)
    trainer = train(kind, (model, tokenizer), config=config, tools=[add], **rewards)
    assert trainer.logged["tools/call_frequency"] == 1 and trainer.gradient.any()
    assert [row["reward"] for row in reward.step_table()] == pytest.approx([0.4, 0.2, 0.4, -0.2])
    if kind is ProcessGRPOTrainer:
        for ids, advantages in rows_of(trainer):
            credited, rest = tokenizer.decode(ids[advantages != 0]), tokenizer.decode(ids[advantages == 0])
            assert credited in {reply(0, "") + f"<|im_end|>{last}<|im_end|>" for last in ("right", "wrong")}
            assert "777" in rest


@pytest.mark.parametrize("kind, mode", [(GRPOTrainer, "tournament"), (ProcessGRPOTrainer, "process")])
def test_a_vision_policy_trains_on_prompts_that_hold_images(train, kind, mode):
    images = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    problems = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Which colour?"}]] * 2, "image": images})
    verifier = Verifier.from_model(*tiny_vision_model(seed=1), "answer", min_mass=0)
    reward = VerifierReward(verifier, mode)
    rewards = dict(rewards=reward) if kind is GRPOTrainer else dict(rewards=None, process_reward=reward)
    config = dict(num_generations=2, gradient_accumulation_steps=2, max_completion_length=4)
    config["generation_kwargs"] = dict(suppress_tokens=list(range(7)))  # A random policy would write image tokens.
    trainer = train(kind, tiny_vision_model(), config=config, problems=problems, **rewards)
    assert trainer.gradient.any() and trainer.logged["verifier/group_std"] > 0
    red, blue = (reward(["Which colour?"] * 2, ["red", "blue"], image=[image] * 2) for image in images)
    assert red != blue
    with pytest.raises(ValueError, match="reads text only"):
        VerifierReward(Verifier.from_model(*tiny_text_model()), "outcome")(["Which?"], ["red"], image=images[:1])


@pytest.mark.parametrize("mode", ["tournament", "process"])
def test_rloo_takes_the_reward(train, mode):
    reward = reward_of(mode=mode)
    trainer = train(RLOOTrainer, tiny_text_model(), reward, dict(normalize_advantages=False))
    paid = np.reshape(reward(list(trainer._logs["prompt"]), list(trainer._logs["completion"])), (2, 4))
    leads = (paid - paid.mean(axis=1, keepdims=True)) * 4 / 3
    assert list(trainer._logs["advantages"]) == pytest.approx(leads.ravel(), abs=1e-5)
    assert trainer.gradient.any() and "verifier/mean" in trainer.logged


def test_trl_overlaps_the_async_form_with_another_async_reward(train):
    scoring, other_ran = threading.Event(), threading.Event()

    def waits_for_the_other(prompt):
        scoring.set()
        assert other_ran.wait(60)
        return arbitrary(prompt)

    async def other(completions, **_):
        assert await asyncio.to_thread(scoring.wait, 60)
        other_ran.set()
        return [0.0] * len(completions)

    @Remembered
    def right(completions, **_):  # math-verify raises off the main thread.
        assert threading.current_thread() is threading.main_thread()
        return [float(is_correct(r"\boxed{2/2}", "1")) for _ in completions]

    reward = reward_of(waits_for_the_other, "outcome", correctness=right)
    overlapped = train(GRPOTrainer, tiny_text_model(), [reward.asynchronous(), other, right], UNSCALED)
    assert torch.equal(overlapped.gradient, train(GRPOTrainer, tiny_text_model(), [reward, right], UNSCALED).gradient)
    assert overlapped.logged["verifier/accuracy"] == 1 and overlapped.logged["rewards/verifier/std"] > 0


def test_evaluation_has_its_own_group_size_and_metrics(train):
    config = dict(num_generations_eval=2, per_device_eval_batch_size=4)
    reward = reward_of(group_size=4)
    trainer = train(ProcessGRPOTrainer, tiny_text_model(), by_length, config, process_reward=reward)
    trainer.batches.clear()
    trainer.evaluate(PROBLEMS)
    assert trainer.state.log_history[-1]["eval_verifier/mean"] == pytest.approx(reward.metrics["verifier/mean"])
    assert trainer.batches[0]["advantages"][:, 0].view(2, 2).sum(dim=1).tolist() == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize(
    "config, settings, message",
    [
        ({}, dict(process_reward=reward_of(mode="outcome")), 'mode="process"'),
        ({}, dict(process_reward=reward_of(gather=False)), "must gather"),
        ({}, dict(process_reward=reward_of(group_size=2)), "is not num_generations"),
        ({}, dict(process_weight=float("nan")), "process_weight"),
        (dict(importance_sampling_level="sequence"), {}, "averages the steps away"),
    ],
)
def test_settings_that_would_lose_the_steps_are_refused(train, config, settings, message):
    with pytest.raises(ValueError, match=message):
        train(ProcessGRPOTrainer, (None, None), by_length, config, **dict(process_reward=reward_of()) | settings)


@pytest.mark.parametrize(
    "name, changed",
    [
        ("_calculate_rewards", lambda self, inputs, prompts, completions: None),
        ("_generate_and_score_completions", None),
        ("_generate_and_score_completions", lambda self, inputs: {}),
    ],
)
def test_another_private_surface_is_named(train, monkeypatch, name, changed):
    monkeypatch.setattr(GRPOTrainer, name, changed)
    with pytest.raises(RuntimeError, match="does not support trl"):
        train(ProcessGRPOTrainer, tiny_text_model(), by_length, process_reward=reward_of())


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
@pytest.mark.parametrize("settings", [dict(mode="tournament"), dict(mode="outcome", standardize=True, group_size=3)])
def test_a_stock_trainers_own_groups_are_taken_where_observations_vary(train, kind, settings):
    class Observing(kind):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
            observed = [f"Find it.\nRoom {index}." for index in range(len(prompts))]
            return super()._calculate_rewards(inputs, observed, completions, completion_ids_list)

    reward, config = reward_of(**settings), dict(num_generations_eval=2, per_device_eval_batch_size=4)
    trainer = train(Observing, tiny_text_model(), reward, config)
    assert trainer.gradient.any() and trainer.logged["verifier/uncompared"] == 0
    trainer.evaluate(PROBLEMS)
    assert [len(group.samples) for group in reward._latest] == [2, 2]


def test_rows_that_a_wrapper_picked_are_not_taken_for_the_trainers_groups(train):
    reward = reward_of(mode="outcome", standardize=True)

    def middle_rows(prompts, completions, completion_ids, **rest):
        return [0.0] * 2 + reward(prompts[2:6], completions[2:6], **rest) + [0.0] * 2

    train(GRPOTrainer, tiny_text_model(), middle_rows)
    assert [len(group.samples) for group in reward._latest] == [2, 2]


def test_words_that_trl_glues_by_dropping_a_special_think_tag_are_parted(train):
    model, tokenizer = tiny_text_model()
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>"]})
    script(model, tokenizer, lambda row, _: "maybe 3</think>12")
    reward = reward_of(mode="outcome")
    train(GRPOTrainer, (model, tokenizer), reward)
    assert set(map(judged_text, reward.model.verifier.backend.prompts)) == {"maybe 3\n\n12"}


def first_of_each_four(completions, **_):
    return [float(row % 4 == 0) for row in range(len(completions))]


def guard_of(mode):
    return GuardedReward(
        paper_verifier(ScriptedBackend(arbitrary), "answer"), mode, correctness=first_of_each_four, split=list
    )


@pytest.mark.parametrize("kind, mode", [(GRPOTrainer, "outcome"), (ProcessGRPOTrainer, "process")])
def test_the_guard_is_the_whole_reward_and_what_it_learnt_survives_a_resume(train, tmp_path, kind, mode):
    def run(steps, resume=None):
        config = dict(scale_rewards="none", save_strategy="steps", save_steps=1, max_steps=steps)
        reward = guard_of(mode)
        rewards = dict(rewards=reward) if kind is GRPOTrainer else dict(rewards=None, process_reward=reward)
        return reward, train(kind, tiny_text_model(), config=config, resume=resume, **rewards)

    _, trainer = run(1)
    means = [advantages[ids != 0].mean() if advantages.ndim else advantages for ids, advantages in rows_of(trainer)]
    assert sorted(map(float, means))[-2:] == pytest.approx([0.75, 0.75], abs=1e-5) and sorted(means)[-3] < 0
    assert "verifier/trust" in trainer.logged
    resumed, trainer = run(2, str(tmp_path / "checkpoint-1"))
    learnt = resumed.state_dict()
    trainer.evaluate(PROBLEMS)
    assert learnt["agreement"]["groups"] == 4 and resumed.state_dict() == learnt


@pytest.mark.parametrize(
    "kind, config, fix",
    [
        (GRPOTrainer, {}, 'scale_rewards="none"'),
        (GRPOTrainer, dict(scale_rewards="batch"), 'scale_rewards="none"'),
        (GRPOTrainer, UNSCALED | dict(multi_objective_aggregation="normalize_then_sum"), "sum_then_normalize"),
        (RLOOTrainer, dict(normalize_advantages=True), "normalize_advantages=False"),
    ],
)
@pytest.mark.parametrize("guarded", [True, False])
def test_scaling_that_would_magnify_the_judges_noise_is_refused_before_any_score(train, kind, config, fix, guarded):
    reward = guard_of("outcome") if guarded else reward_of(mode="outcome")
    rewards, weights = (reward, {}) if guarded else ([first_of_each_four, reward], dict(reward_weights=[1, 0.1]))
    with pytest.raises(ValueError, match=fix):
        train(kind, tiny_text_model(), rewards, config | weights)
    assert not reward.model.verifier.backend.prompts


def test_a_guard_refuses_a_trainer_whose_scaling_it_cannot_read():
    with pytest.raises(ValueError, match="no scale_rewards to read"):
        guard_of("outcome")(["p"] * 2, ["a", "b"], trainer_state=TrainerState())


def test_two_guards_under_one_trainer_keep_their_own_trust_through_a_resume(train, tmp_path):
    def guard(judge):
        verifier = paper_verifier(ScriptedBackend(lambda prompt: judge(judged_text(prompt))), "answer", view="answer")
        return GuardedReward(
            verifier, correctness=lambda completions, **_: [c[0]["content"] == "1" for c in completions]
        )

    def run(steps, resume=None):
        model, tokenizer = tiny_text_model()
        script(model, tokenizer, lambda row, _: str(row % 4))
        guards = [guard(lambda text: float(text == "1")), guard(lambda text: float(text != "1"))]
        config = UNSCALED | dict(save_strategy="steps", save_steps=1, max_steps=steps)
        return guards, train(GRPOTrainer, (model, tokenizer), guards, config, resume=resume)

    run(2)
    (perfect, inverted), trainer = run(3, str(tmp_path / "checkpoint-2"))
    assert perfect.state_dict()["agreement"]["groups"] == inverted.state_dict()["agreement"]["groups"] == 6
    assert perfect.metrics["verifier/trust"] >= 0.5 and inverted.metrics["verifier/trust"] == 0
    assert trainer.state.log_history[-2]["verifier_2/trust"] == 0


def test_a_state_that_is_loaded_in_the_middle_of_a_run_holds(train):
    reward, distrusting = guard_of("outcome"), guard_of("outcome").state_dict() | {"lent": 0.0}

    class Load(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                reward.load_state_dict(distrusting)

    trainer = train(GRPOTrainer, tiny_text_model(), reward, UNSCALED | dict(max_steps=2), callbacks=[Load()])
    assert reward.state_dict()["agreement"]["groups"] == 2 and reward.state_dict()["lent"] == 0
    assert trainer.state.stateful_callbacks["llmv_rl.GuardedReward:verifier"] == reward.state_dict()


@pytest.mark.filterwarnings("error::llmv_rl.errors.RewardHackingWarning")
def test_harder_held_out_problems_raise_no_alarm(train):
    reward = GuardedReward(Verifier(ScriptedBackend()), correctness="right")
    trainer = train(GRPOTrainer, tiny_text_model(), by_length, UNSCALED)
    for training, quality, right in ((True, 0.3, [1, 1, 1, 0]), (False, 0.8, [0, 0, 0, 0])):
        trainer.model.train(training)
        for _ in range(10):
            reward(["p"] * 4, [f"q={quality}"] * 4, right=right, log_metric=trainer._log_metric)
            assert not reward.metrics.get("verifier/hacking_alarm")


def test_under_a_template_that_opens_the_thinking_only_a_reply_is_graded_and_the_rollouts_are_saved(train, tmp_path):
    written = [
        "Hm.\n</think>\n\nIt is 2.",
        "It must be 2, " * 9,
        "Hm.\n</think>\n\n" + "It is 2, and " * 9,
        "\n</think>\n",
    ]
    model, tokenizer = tiny_text_model()
    tokenizer.chat_template = qwen3_thinking_2507_chat_template
    opening = len(tokenizer.apply_chat_template(PROBLEMS[0]["prompt"], add_generation_prompt=True, return_dict=False))

    def allowed(row, ids):
        wanted = tokenizer.encode(written[row % 4] + tokenizer.eos_token)
        return [wanted[min(len(ids) - opening, len(wanted) - 1)]]

    model.generate = partial(model.generate, prefix_allowed_tokens_fn=allowed)
    backend = ScriptedBackend(lambda prompt: 0.4 if "<cut_off>" in prompt.text else 0.8)
    reward = VerifierReward(Verifier(backend), save_rollouts=tmp_path / "rollouts.jsonl")
    train(GRPOTrainer, (model, tokenizer), reward, dict(max_completion_length=30))
    rows = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    assert [row["reward"] for row in rows] == pytest.approx([0.8, 0, 0.4, 0] * 2)
    assert [row["verifier"]["cut_off"] for row in rows[:4]] == [False, True, True, False]
    assert rows[0]["step"] == 1 and rows[0]["verifier"]["prompts"] == [backend.prompts[0].text]
    assert judged_text(backend.prompts[0]) == "It is 2."
