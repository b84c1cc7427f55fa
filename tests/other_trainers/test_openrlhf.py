"""OpenRLHF's own executor and advantages, with stand-ins for the engine and the GPU workers."""

import asyncio
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from llmv_rl import RewardModel, Verifier, VerifierReward
from llmv_rl.service.server import Columns
from llmv_rl.trainers.openrlhf import UNSCALED_ESTIMATORS, RewardFailed
from support import scripted_groups
from support.scripted import ScriptedBackend
from support.service import fussy_judge, serving, trainer

agent = trainer("openrlhf.utils.agent")
SAMPLES = [(f"What is {a} + 1?", f"So\n\nit is {b}", str(a + 1)) for a in range(4) for b in range(1, 5)]
REWARD_FILE = """
from llmv_rl import RewardClient, VerifierReward
from llmv_rl.trainers.openrlhf import openrlhf_reward
from support.tiny_models import tiny_tokenizer

def correct(completions, labels, **_):
    return [text.endswith(label) for text, label in zip(completions, labels)]

reward = VerifierReward(RewardClient({!r}, retries=0), reference_column="labels")
reward_func = openrlhf_reward(reward, correct, tokenizer=tiny_tokenizer(), advantage_estimator="dr_grpo")
"""


def roll_out(address, samples):
    from support.tiny_models import tiny_tokenizer

    tokenizer, executor = tiny_tokenizer(), agent.SingleTurnAgentExecutor(str(address))

    async def execute(task, completion, label):
        async def generate(*_, **__):
            ids = [*tokenizer.encode(completion), tokenizer.eos_token_id]
            return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason="stop")])

        messages, sampling = [{"role": "user", "content": task}], SimpleNamespace(max_tokens=50, logprobs=None)
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return await executor.execute(prompt, label, sampling, 500, tokenizer, SimpleNamespace(generate=generate))

    async def run():
        return await asyncio.gather(*(execute(*each) for each in samples))

    return asyncio.run(run())


def paid(address, samples):
    return [each["reward"] for each in roll_out(address, samples)]


@pytest.fixture
def advantages_of(monkeypatch):
    """Takes finished rollouts through OpenRLHF's experiences to each one's advantage."""
    import torch

    from support.tiny_models import tiny_tokenizer

    # Only the engine and the workers need these.
    workers = ("models.actor", "models.model", "trainer.ray.launcher", "trainer.ray.vllm_engine")
    for name in ("vllm", "deepspeed", *(f"openrlhf.{each}" for each in workers)):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda value: value, put=lambda value: value))
    from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
    from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

    def log_probabilities(action_mask, **_):
        return [[torch.zeros(mask.shape) for mask in action_mask]]

    def advantages(rollouts, estimator):
        args = SimpleNamespace(
            algo=SimpleNamespace(
                advantage=SimpleNamespace(estimator=estimator, gamma=1.0, no_std_norm=False),
                kl=SimpleNamespace(use_loss=False),
            ),
            rollout=SimpleNamespace(n_samples_per_prompt=scripted_groups.GROUP_SIZE, micro_batch_size=len(rollouts)),
            train=SimpleNamespace(dynamic_batch_enable=False, colocate_all=False, colocate_actor_ref=False),
            ds=SimpleNamespace(ring_attn_size=1, tensor_parallel_size=1),
            reward=SimpleNamespace(clip_range=(-10, 10)),
        )
        actor, no_kl = SimpleNamespace(async_run_method_batch=log_probabilities), SimpleNamespace(value=0.0)
        maker = RemoteExperienceMaker(actor, None, None, None, no_kl, SimpleNamespace(args=args), tiny_tokenizer())
        samples = [SamplesGenerator._process_response_into_experience(None, each) for each in rollouts]
        [batch] = maker.make_experience_batch(samples)
        return [float(row[mask.bool()][0]) for row, mask in zip(batch.advantages, batch.action_mask, strict=True)]

    return advantages


def test_openrlhf_gives_grpo_trainers_advantages_and_only_the_refused_estimators_magnify_noise(advantages_of, tmp_path):
    from support.tiny_models import tiny_tokenizer

    model = RewardModel(fussy_judge())

    def summed(prompts, completions, answer, **_):
        labels = [f"{{{each}}}" for each in answer]
        scores = VerifierReward(model, reference_column="labels")(prompts, completions, labels=labels)
        return np.add(scripted_groups.is_right(completions, answer), 0.1 * np.array(scores))

    expected = list(scripted_groups.expected_advantages(summed, range(4), tiny_tokenizer()).values())
    samples = [
        (scripted_groups.question(problem), scripted_groups.reply(problem, attempt), f"{{{problem + 1}}}")
        for problem in range(4)
        for attempt in range(scripted_groups.GROUP_SIZE)
    ]
    with serving(model) as url:
        (tmp_path / "reward.py").write_text(REWARD_FILE.format(url))
        rollouts = roll_out(tmp_path / "reward.py", samples)
    assert advantages_of(rollouts, "dr_grpo") == pytest.approx(expected, abs=1e-6)

    all_wrong = rollouts[: scripted_groups.GROUP_SIZE]
    for estimator in UNSCALED_ESTIMATORS:
        assert 0 < np.ptp(advantages_of(all_wrong, estimator)) < 0.15
    for estimator in ("reinforce", "reinforce_baseline", "group_norm"):
        assert np.ptp(advantages_of(all_wrong, estimator)) > 1


def test_openrlhf_gets_the_local_rewards_in_any_order_from_a_file_and_over_http(tmp_path):
    from support.tiny_models import tiny_tokenizer

    model, (tasks, completions, labels) = RewardModel(fussy_judge()), zip(*SAMPLES, strict=True)
    scores = VerifierReward(model, reference_column="labels")(tasks, completions, labels=labels)
    expected = dict(zip(SAMPLES, scores, strict=True))
    with serving(model, columns=Columns(reference="labels"), policy_tokenizer=tiny_tokenizer()) as url:
        (tmp_path / "reward.py").write_text(REWARD_FILE.format(url))
        for samples in (SAMPLES, random.Random(0).sample(SAMPLES, len(SAMPLES))):
            assert paid(f"{url}/openrlhf", samples) == [expected[each] for each in samples]
            with_correctness = [each[1].endswith(each[2]) + 0.1 * expected[each] for each in samples]
            assert paid(tmp_path / "reward.py", samples) == with_correctness


def test_a_failure_is_not_swallowed(tmp_path):
    with serving(RewardModel(Verifier(ScriptedBackend(lambda _: np.nan)))) as url:
        (tmp_path / "reward.py").write_text(REWARD_FILE.format(url))
        with pytest.raises(RewardFailed, match="unreadable"):
            paid(tmp_path / "reward.py", SAMPLES[:1])


def test_a_tournament_is_refused_as_openrlhf_loads_the_reward(tmp_path):
    with serving(RewardModel(fussy_judge(), "tournament")) as url:
        (tmp_path / "reward.py").write_text(REWARD_FILE.format(url))
        with pytest.raises(ValueError, match="needs its whole group"):
            paid(tmp_path / "reward.py", [])
