"""tinker-cookbook's own group rollout and advantages, with a policy that gives fixed replies."""

import asyncio
import random
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from llmv_rl import GuardedReward, RewardClient, RewardModel, VerifierReward
from support import scripted_groups
from support.service import fussy_judge, serving, trainer

rollouts = trainer("tinker_cookbook.rl.rollouts")
TASK = {"role": "user", "content": "What is 2 + 3?"}
REPLIES = [f"So\n\nit is {number}" for number in range(2, 8)]
RIGHT = [float(each.endswith("5")) for each in REPLIES]


def roll_out(reward, replies, turns=1, wrap=None, task=TASK):
    from tinker import ModelInput
    from tinker_cookbook.completers import TokensWithLogprobs
    from tinker_cookbook.rl.types import Env, EnvGroupBuilder, StepResult

    from llmv_rl.trainers.tinker import VerifiedGroupBuilder
    from support.tiny_models import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    own_system_prompt = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    tokenizer.chat_template = own_system_prompt + tokenizer.chat_template

    class Sum(Env):
        answer = "5"

        def __init__(self, reply):
            self.reply, self.left = reply, turns
            self.seen = tokenizer.apply_chat_template([task], add_generation_prompt=True, return_dict=False)

        async def initial_observation(self):
            return ModelInput.from_ints(self.seen), [self.reply]

        async def step(self, action, *, extra=None):
            self.left -= 1
            self.seen += action + tokenizer.encode("\n<|im_start|>tool\nSure?<|im_end|>\n<|im_start|>assistant\n")
            right = float(not self.left and self.reply.endswith(self.answer))
            return StepResult(right, not self.left, ModelInput.from_ints(self.seen), [self.reply])

    class Sums(EnvGroupBuilder):
        async def make_envs(self):
            return list(map(Sum, replies))

    async def policy(_, stop, **__):
        ids = [*tokenizer.encode(stop[0]), tokenizer.eos_token_id]
        return TokensWithLogprobs(ids, [0.0] * len(ids))

    if wrap:
        return rollouts.do_group_rollout(wrap(Sums(), tokenizer), policy)
    builder = VerifiedGroupBuilder(Sums(), reward, tokenizer, lambda env: {"answer": env.answer})
    return rollouts.do_group_rollout(builder, policy)


def paid(reward, replies, turns=1):
    return dict(zip(replies, asyncio.run(roll_out(reward, replies, turns)).get_total_rewards(), strict=True))


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_tinker_gets_the_local_rewards_in_any_order(mode):
    from support.tiny_models import tiny_tokenizer

    model, batch = RewardModel(fussy_judge(), mode), {"answer": ["5"] * 6, "env_reward": RIGHT}
    batch["completion_ids"] = [tiny_tokenizer().encode(f"{reply}<|im_end|>") for reply in REPLIES]
    plain, guard = {"reference_column": "answer"}, {"reference_column": "answer", "correctness": "env_reward"}
    summed = RIGHT + 0.1 * np.array(VerifierReward(model, **plain)([[TASK]] * 6, REPLIES, **batch))
    guarded = GuardedReward(model, **guard)([[TASK]] * 6, REPLIES, **batch)
    with serving(model) as url:
        for replies in (REPLIES, random.Random(0).sample(REPLIES, 6)):
            rewards = VerifierReward(RewardClient(url), **plain), GuardedReward(RewardClient(url), **guard)
            for reward, expected in zip(rewards, (summed, guarded), strict=True):
                assert paid(reward, replies) == pytest.approx(dict(zip(REPLIES, expected, strict=True)), abs=1e-12)


def test_tinker_gives_grpo_trainers_advantages():
    from tinker_cookbook.rl.data_processing import compute_advantages

    from llmv_rl.trainers.tinker import VerifiedGroupBuilder
    from support.tiny_models import tiny_tokenizer

    guard, reference = (GuardedReward(fussy_judge(), correctness=scripted_groups.is_right) for _ in range(2))
    for problem in range(8):
        row = scripted_groups.row(problem)
        [task] = row.pop("prompt")
        expected = scripted_groups.expected_advantages(reference, [problem], tiny_tokenizer())

        def wrap(builder, tokenizer, row=row):
            return VerifiedGroupBuilder(builder, guard, tokenizer, lambda _: row)

        [advantages] = compute_advantages([asyncio.run(roll_out(None, list(expected), wrap=wrap, task=task))])
        assert advantages.tolist() == pytest.approx(list(expected.values()), abs=1e-6)


def test_the_manuals_program_pays_the_guarded_reward():
    page = (Path(__file__).parents[2] / "docs/other-trainers.md").read_text(encoding="utf-8")
    block = re.search(r"```python\n(from llmv_rl.trainers.tinker .*?)```", page, re.DOTALL)[1]
    with serving(RewardModel(fussy_judge())) as url:
        variables = {"GuardedReward": GuardedReward, "RewardClient": RewardClient, "URL": url}
        exec(block, variables)
        rewards = asyncio.run(roll_out(None, REPLIES, wrap=variables["verified"])).get_total_rewards()
    assert np.round(rewards).tolist() == RIGHT and len(set(rewards)) == 6


def test_an_episode_of_several_turns_is_read_as_its_messages():
    reward, said = VerifierReward(fussy_judge(), "outcome"), {"role": "assistant", "content": REPLIES[0]}
    [expected] = reward([[TASK]], [[said, {"role": "tool", "content": "Sure?"}, said]])
    assert paid(reward, REPLIES[:1], turns=2) == {REPLIES[0]: pytest.approx(0.1 * expected)}


def test_two_groups_that_are_scored_at_once_each_log_their_own_metrics():
    both_scored = threading.Barrier(2, timeout=60)

    class Waiting(VerifierReward):
        def __call__(self, **batch):
            rewards = super().__call__(**batch)
            both_scored.wait()
            return rewards

    async def roll_out_both():
        reward = Waiting(fussy_judge())
        return await asyncio.gather(roll_out(reward, REPLIES[:2]), roll_out(reward, REPLIES[4:]))

    for group in asyncio.run(roll_out_both()):
        assert group.metrics_G[0]["verifier/mean"] == pytest.approx(np.mean(group.get_total_rewards()) / 0.1)
