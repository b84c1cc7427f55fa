"""What the adapters do without their trainers. `tests/other_trainers` has the real ones, but for slime."""

import ast
import asyncio
import enum
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from llmv_rl import GuardedReward, RewardModel, VerifierReward
from llmv_rl.trainers.openrlhf import RewardFailed, openrlhf_reward, read_queries
from llmv_rl.trainers.slime import slime_reward
from llmv_rl.trainers.verl import verl_reward
from support import scripted_groups
from support.service import fussy_judge, serving
from support.templates import tokenizer_of

ASKED = {"role": "user", "content": "2 + 3?"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (VerifierReward, {"mode": "tournament"}),
        (VerifierReward, {"standardize": True}),
        (VerifierReward, {"on_error": "skip"}),
        (VerifierReward, {"correctness": "right", "only_tied_groups": True}),
        (GuardedReward, {"correctness": "right"}),
    ],
)
def test_whatever_would_pay_a_lone_sample_a_constant_is_refused(kind, settings):
    reward = kind(fussy_judge(), **settings)
    with pytest.raises(ValueError, match="group"):
        openrlhf_reward(reward)
    with pytest.raises(ValueError, match="group"):
        verl_reward(reward)("math", "5", "5", {"question": "2 + 3?"})


def test_verls_reward_can_be_called_by_hand():
    reward = VerifierReward(fussy_judge())
    [score] = reward(["2 + 3?"], ["5"])
    compute_score = verl_reward(reward, lambda solution_str, ground_truth, **_: solution_str == ground_truth)
    assert compute_score("math", "5", "5", {"question": "2 + 3?"}) == {
        "score": 1 + 0.1 * score,
        "acc": 1,
        "verifier": score,
    }
    with pytest.raises(ValueError, match="extra_info"):
        compute_score("math", "5", "5", {"index": 0})
    with pytest.raises(ValueError, match="scales its advantages"):
        compute_score("math", "5", "5", {"question": "2 + 3?", "num_turns": 2})


def test_a_guard_that_would_ignore_the_checker_is_refused():
    with pytest.raises(ValueError, match="ignore the checker"):
        verl_reward(GuardedReward(fussy_judge()), lambda **_: 1.0)


@pytest.mark.parametrize("counted", [{}, {"num_turns": 4}])
def test_several_turns_in_one_flat_string_are_refused(counted):
    flat = "<tool_call>add</tool_call>\nuser\n<tool_response>\n\\boxed{5}\n</tool_response>\nassistant\nI give up"
    with pytest.raises(ValueError, match="flat string"):
        verl_reward(VerifierReward(fussy_judge()))("math", flat, "5", {"question": "2 + 3?", **counted})


@pytest.mark.parametrize("estimator", [None, "gae", "group_norm", "reinforce_baseline"])
def test_openrlhf_must_be_said_to_leave_the_advantages_unscaled(estimator):
    with pytest.raises(ValueError, match="dr_grpo"):
        openrlhf_reward(VerifierReward(fussy_judge()), "labels", advantage_estimator=estimator)


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2", "llama3_1", "gemma3", "mistral_large_4"])
def test_openrlhfs_template_comes_off_even_if_the_completion_repeats_the_prompt(family):
    tokenizer = tokenizer_of(family)
    prompt = tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True)
    batch = read_queries([f"{prompt}5</s>", f"{prompt}No. {prompt}5"], [prompt] * 2, tokenizer, "")
    assert batch["prompts"] == [[ASKED]] * 2
    whole, [repeating] = batch["completions"]
    assert whole == [{"role": "assistant", "content": "5"}]
    assert repeating["content"].startswith("No. ") and repeating["cut_off"]
    with pytest.raises(RewardFailed, match="tokenizer="):
        openrlhf_reward(VerifierReward(fussy_judge()))([f"{prompt}5"], [prompt], [None])


def test_in_openrlhf_neither_judge_nor_checker_pays_for_thinking_that_the_template_opened():
    tokenizer = tokenizer_of("qwen3_thinking_2507")
    prompt = tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True)
    reward_func = openrlhf_reward(
        VerifierReward(fussy_judge()),
        lambda completions, **_: ["5" in text for text in completions],
        tokenizer=tokenizer,
        advantage_estimator="dr_grpo",
    )
    unfinished, finished = reward_func([f"{prompt}It is 5", f"{prompt}Hm.</think>5</s>"], [prompt] * 2, None)["rewards"]
    assert unfinished == 0 and finished > 1


def test_a_prompt_that_was_cut_or_normalised_is_still_found():
    def completion(query, prompt):
        return read_queries([query], [prompt], None, "")["completions"][0][0]["content"]

    prompt = "".join(map(str, range(100))) + " Answer:"
    assert completion(f"{prompt[50:]} 5</s>", prompt) == " 5"
    with pytest.raises(ValueError, match="does not begin with its prompt"):
        completion("5", prompt)

    ask = "Think it through with great care, and then write the answer in \N{OHM SIGN}.\nAnswer:"
    prompt = f"First, 1 + 1? {ask} 2\nNow, 2 + 3? {ask}"
    query = "\N{REPLACEMENT CHARACTER}" + prompt[5:].replace("\N{OHM SIGN}", "\N{GREEK CAPITAL LETTER OMEGA}")
    assert completion(f"{query} no idea", prompt) == " no idea"


class StandInSlime:
    """Calls the hooks as slime's source does. slime itself is on no package index."""

    Status = enum.Enum("Status", "COMPLETED TRUNCATED")

    def __init__(self, folder, reward, metadata=None, **args):
        self.tokenizer = tokenizer_of("qwen2_5")
        self.tokenizer.save_pretrained(folder)
        usual = {"advantage_estimator": "grpo", "grpo_std_normalization": False, "normalize_advantages": False}
        self.args = SimpleNamespace(
            hf_checkpoint=folder, apply_chat_template_kwargs={}, reward_key=None, **usual | args
        )
        self.data_source = SimpleNamespace(metadata=metadata or {})
        self.reward_model, self.generate_rollout = slime_reward(reward, generate_rollout=self._generate)

    def step(self, rollout_id):
        output = self.generate_rollout(self.args, rollout_id, self.data_source, evaluation=False)
        advantages = {}
        for group in output.samples:
            mean = np.mean([sample.reward for sample in group])
            advantages |= {sample.response: sample.reward - mean for sample in group}
        return advantages, output.metrics

    def _generate(self, args, rollout_id, data_source, evaluation):
        async def rollout(problem, attempt):
            row, response = scripted_groups.row(problem), scripted_groups.reply(problem, attempt)
            prompt = self.tokenizer.apply_chat_template(row.pop("prompt"), tokenize=False, add_generation_prompt=True)
            ids = self.tokenizer.encode(f"{response}<|im_end|>")
            sample = SimpleNamespace(prompt=prompt, response=response, label=None, metadata=row, loss_mask=None)
            sample.tokens, sample.response_length = self.tokenizer.encode(prompt) + ids, len(ids)
            sample.status, sample.multimodal_inputs = self.Status.COMPLETED, None
            sample.reward = await self.reward_model(args, sample)
            return sample

        async def groups():
            attempts = range(scripted_groups.GROUP_SIZE)
            problems = range(4 * rollout_id, 4 * rollout_id + 4)
            return [await asyncio.gather(*(rollout(problem, each) for each in attempts)) for problem in problems]

        return SimpleNamespace(samples=asyncio.run(groups()), metrics=None)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "outcome"},
        {"mode": "tournament"},
        {"mode": "process"},
        {"correctness": None, "referee": fussy_judge(style="paper"), "referee_share": 0.5},
    ],
)
def test_slime_gets_the_guards_advantages_across_a_resume(settings, tmp_path):
    def guard():
        return GuardedReward(fussy_judge(), **{"correctness": scripted_groups.is_right} | settings)

    reference, metadata = guard(), {}
    for step in range(2):
        slime = StandInSlime(tmp_path, guard(), json.loads(json.dumps(metadata)))
        advantages, metrics = slime.step(step)
        problems = range(4 * step, 4 * step + 4)
        expected = scripted_groups.expected_advantages(reference, problems, slime.tokenizer, "<|im_end|>")
        assert advantages == pytest.approx(expected, abs=1e-12)
        for name in ("verifier/trust", "verifier/referee_groups"):
            assert metrics.get(f"rollout/{name}") == reference.metrics.get(name)
        metadata = slime.data_source.metadata


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"grpo_std_normalization": True}, "--disable-grpo-std-normalization"),
        ({"normalize_advantages": True}, "drop --normalize-advantages"),
        ({"advantage_estimator": "ppo"}, "--advantage-estimator grpo"),
    ],
)
def test_slimes_scaling_is_refused(args, advice, tmp_path):
    guard = GuardedReward(fussy_judge(), correctness=scripted_groups.is_right)
    with pytest.raises(ValueError, match=advice):
        StandInSlime(tmp_path, guard, **args).step(0)


@pytest.mark.slow
def test_the_manuals_reward_files_load_against_a_real_service(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "other-trainers.md").read_text(encoding="utf-8")
    tokenizer_of("qwen3").save_pretrained(tmp_path)
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("Qwen/Qwen3-4B", str(tmp_path))
    names = {}
    with serving(RewardModel(fussy_judge())) as url:
        for statement in ast.parse(program.replace("http://127.0.0.1:8100", url)).body:
            if "VerifiedGroupBuilder" not in ast.unparse(statement):  # It needs tinker-cookbook.
                exec(ast.unparse(statement), names)
        assert names["reward_func"](["2 + 3? 5"], ["2 + 3?"], ["5"])["rewards"] > 1
    batch = {"prompts": ["2 + 3?"], "completions": ["<think>6</think>5"]}
    assert names["is_right"](answer=["5"], **batch) == names["matches_label"](label=["5"], **batch) == [True]
