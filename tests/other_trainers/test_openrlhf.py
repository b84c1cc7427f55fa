"""OpenRLHF's own executor, with an engine that gives fixed completions."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from llmv_rl import RewardModel, Verifier, VerifierReward
from llmv_rl.service.server import Columns
from llmv_rl.trainers.openrlhf import RewardFailed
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


def paid(address, samples):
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

    return [each["reward"] for each in asyncio.run(run())]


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
