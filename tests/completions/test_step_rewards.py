"""`VerifierReward` as a custom trainer uses it: steps, tokens, images, threads and event loops."""

import asyncio
import pickle
import re
import runpy
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from llmv_rl import RewardModel, Verifier, VerifierError, VerifierReward
from llmv_rl.backends.base import Analysis
from llmv_rl.usage import Usage
from support.scripted import ScriptedBackend, judged_text, paper_verifier, stated_quality
from support.tiny_models import saved, tiny_text_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_trainer.py"
TOKENIZER = tiny_tokenizer()
EOS, PAD = TOKENIZER.eos_token_id, TOKENIZER.pad_token_id


def reward_of(backend=None, mode="process", **settings):
    return VerifierReward(paper_verifier(backend or ScriptedBackend(), "answer"), mode, **settings)


def encode(*texts):
    return [token for text in texts for token in TOKENIZER.encode(text)]


def arbitrary(prompt):
    return zlib.crc32(prompt.text.encode()) / 2**32


@pytest.mark.parametrize("reduce, expected", [("last", 0.5), ("min", 0.1), ("mean", (0.1 + 0.5 + 0.5) / 3)])
def test_a_plain_call_reduces_the_steps(reduce, expected):
    reward = reward_of(reduce=reduce)
    assert reward(["p"], ["q=0.1\n\nq=0.9\n\nq=0.5"]) == pytest.approx([expected])
    assert (reward.metrics["verifier/steps"], reward.metrics["verifier/mean"]) == (3, 0.5)
    assert [row["text"] for row in reward.step_table()] == ["q=0.1\n\n", "q=0.9\n\n", "q=0.5"]
    assert [row["reward"] for row in reward.step_table()] == pytest.approx([0.1, 0.8, -0.4])


def test_token_rewards_by_hand():
    steps = [["q=0.5\n\n", "q=0 🙂<|im_end|>"], ["q=0.5\n\n", "q=1"]]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(encode(*each)) for each in steps], True, PAD)
    paid = reward_of().token_rewards(["p", "p"], ids, TOKENIZER)
    first, wrong, right = (len(encode(step)) for step in (*steps[0], steps[1][1]))
    assert paid.mask.sum(dim=1).tolist() == [first + wrong, first + right]
    assert paid.rewards.nonzero().tolist() == [
        [0, first - 1],
        [0, first + wrong - 1],
        [1, first - 1],
        [1, first + right - 1],
    ]
    assert paid.rewards[paid.rewards != 0].tolist() == [0.5, -0.5, 0.5, 0.5]
    share = wrong / (first + wrong)
    assert paid.advantages[0].tolist() == pytest.approx([share - 0.5] * first + [share - 1.5] * wrong)
    assert paid.advantages[1].tolist() == pytest.approx([0.5] * (first + right) + [0] * (wrong - right))


def test_however_a_text_is_cut_it_earns_the_same():
    rng = np.random.default_rng(0)
    for _ in range(10):
        texts = ["".join(rng.choice(["a", "é", " ", "\n", "\n\n"], 30)) for _ in range(3)]
        ids, backend = [encode(text) for text in texts], ScriptedBackend(arbitrary)
        verifier = paper_verifier(backend, "answer")
        gains = [np.diff([verifier.progress("p", [each])[0] for each in ("", text)])[0] for text in texts]
        for split in ("turns", "paragraphs", "lines", list):
            paid = reward_of(backend, split=split, standardize=True).token_rewards(["p"] * 3, ids, TOKENIZER)
            assert paid.rewards.sum(dim=1).tolist() == pytest.approx(gains, abs=1e-5)
            means = paid.advantages.sum(dim=1) / paid.mask.sum(dim=1)
            assert means.tolist() == pytest.approx((gains - np.mean(gains)) / np.std(gains), abs=1e-4)


def test_a_repeated_step_earns_nothing():
    ids = [encode("q=0.4\n\n" * times, "q=0.6") for times in (1, 9)]
    paid = reward_of().token_rewards(["p", "p"], ids, TOKENIZER)
    assert paid.rewards.sum(dim=1).tolist() == pytest.approx([0.6, 0.6])
    assert paid.advantages.sum(dim=1).tolist() == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("reduce", ["min", "mean"])
def test_repeats_past_the_cap_do_not_hide_a_bad_step(reduce):
    once, often = reward_of(reduce=reduce)(["p"] * 2, ["q=0.1\n\n" + "q=0.9\n\n" * times for times in (1, 31)])
    assert once == often == pytest.approx({"min": 0.1, "mean": 0.5}[reduce])
    once, often = reward_of(reduce=reduce)(["p"] * 2, ["q=1\n\nq=0\n\n" + "q=1\n\n" * times for times in (1, 31)])
    assert once == often == 0


def test_empty_unbroken_and_endless_completions():
    backend, texts = (
        ScriptedBackend(),
        ["", "<|im_end|>", "q=0.3", "".join(f"q=0.{n}\n\n" for n in range(999)) + "q=0.7"],
    )
    paid = reward_of(backend).token_rewards(["p"] * 4, [encode(text) for text in texts], TOKENIZER)
    assert paid.rewards.sum(dim=1).tolist() == pytest.approx([0, 0, 0.3, 0.7])
    assert paid.mask.sum(dim=1).tolist() == [len(encode(text)) for text in texts]
    assert (len(backend.batches), len(backend.prompts)) == (1, 1 + 1 + 16)
    assert reward_of()(["p"] * 3, ["", [], texts[3]]) == pytest.approx([0, 0, 0.7])
    assert reward_of().token_rewards([], [], TOKENIZER).rewards.shape == (0, 0)


def test_padding_on_either_side_and_a_stop_token_that_also_pads():
    ids, tokenizer = encode("q=0.5"), tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    paid = reward_of().token_rewards(["p"], np.array([[*ids, EOS, EOS]]), tokenizer)
    assert (paid.mask[0, -2:].tolist(), paid.rewards[0, -2:].tolist()) == ([True, False], [0.5, 0])
    paid = reward_of().token_rewards(["p"], [[-100, *ids]], tokenizer, mask=[[0] + [1] * len(ids)])
    assert (paid.mask[0, 0], paid.rewards[0, -1]) == (False, 0.5)


@pytest.mark.parametrize("mode", ["outcome", "tournament"])
def test_the_other_modes_pay_the_plain_calls_reward_on_the_last_token(mode):
    texts, reward = ["q=0.1\n\nq=0.9", "q=0.2"], reward_of(mode=mode)
    paid, plain = reward.token_rewards(["p"] * 2, list(map(encode, texts)), TOKENIZER), reward(["p"] * 2, texts)
    assert [paid.rewards[row, len(encode(text)) - 1] for row, text in enumerate(texts)] == pytest.approx(plain)
    assert paid.advantages[0].tolist() == pytest.approx([plain[0] - np.mean(plain)] * len(encode(texts[0])))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(completions=["q=0.6"]), "decode to 'q=0.5', not to 'q=0.6'"),
        (dict(completions=[[{"role": "assistant", "content": "q="}]]), "decode to"),
        (dict(completions=[[{"content": "0.5", "reasoning": "hmm"}]]), "decode to"),
        (dict(completions=[]), "one entry for each"),
        (dict(completion_ids=encode("q=0.5")), "a row of whole numbers"),
        (dict(completion_ids=["q=0.5"]), "a row of whole numbers"),
        (dict(completion_ids=[[-100]]), "negative id"),
        (dict(mask=[[1]]), "mask must have the shape"),
        (dict(prompts=["p", "p"]), "one value for each"),
        (dict(tokenizer="gpt2"), "policy's tokenizer"),
    ],
)
def test_bad_tokens_are_refused(arguments, message):
    good = dict(prompts=["p"], completion_ids=[encode("q=0.5<|im_end|>")], tokenizer=TOKENIZER)
    for same in ("q=0.5", "q=0.5<|im_end|>", [{"content": "0.5", "reasoning": "q="}]):
        assert reward_of().token_rewards(**good, completions=[same]).rewards.sum() == 0.5
    with pytest.raises(ValueError, match=message):
        reward_of().token_rewards(**good | arguments)


@pytest.mark.parametrize(
    "wrong", [dict(split="words"), dict(max_steps=1), dict(reduce="sum"), dict(only_tied_groups=True)]
)
def test_wrong_step_arguments_raise_before_a_model_loads(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        VerifierReward("/no/such/model", "process", **wrong)


def test_a_reward_model_that_pays_for_more_steps_is_refused():
    with pytest.raises(ValueError, match="would pay for more steps"):
        VerifierReward(RewardModel(paper_verifier(ScriptedBackend()), "process", shaping="additive"))


def test_one_failed_step_leaves_no_part_of_its_group_shaped():
    ids = [encode(text) for text in ("q=0.1\n\nq=0.9", "q=nan\n\nq=0.4", "q=0.2", "q=0.6")]
    with pytest.raises(VerifierError):
        reward_of().token_rewards(list("aabb"), ids, TOKENIZER)
    reward = reward_of(on_error="skip")
    paid = reward.token_rewards(list("aabb"), ids, TOKENIZER)
    assert not paid.rewards[:2].any() and not paid.advantages[:2].any() and paid.mask[:2].any()
    assert paid.advantages[2:, 0].tolist() == pytest.approx([-0.2, 0.2]) and reward.metrics["verifier/failures"] == 1


@pytest.mark.parametrize("split, count", [("turns", 2), ("paragraphs", 3)])
def test_a_tool_result_belongs_to_the_step_that_called_it(split, count):
    turns = [("assistant", "q=0.1\n\ncall"), ("tool", "q=0.3\n\nq=0.6"), ("assistant", "q=0.8")]
    reward = reward_of(split=split)
    reward(["p"], [[{"role": role, "content": text} for role, text in turns]])
    assert [row["score"] for row in reward.step_table()] == pytest.approx([0.1, 0.6, 0.8][-count:])

    parts = [encode(text, "<|im_end|>") for _, text in turns]
    written = [role == "assistant" for (role, _), part in zip(turns, parts, strict=True) for _ in part]
    paid = reward.token_rewards(["p"], [[token for part in parts for token in part]], TOKENIZER, tool_mask=[written])
    assert [row["score"] for row in reward.step_table()] == pytest.approx([0.1, 0.6, 0.8][-count:])
    assert paid.mask[0].tolist() == written and paid.advantages[0].ne(0).tolist() == written
    assert paid.rewards[0, [len(parts[0]) - 1, -1]].tolist() == pytest.approx([0.5 if count == 3 else 0.6, 0.2])


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_a_prompts_images_are_shown_and_tell_groups_apart(mode):
    def asking(**image):
        return [{"role": "user", "content": [{"type": "image", **image}, {"type": "text", "text": "Which colour?"}]}]

    images = [Image.new("RGB", (8, 8), colour) for colour in ("red", "red", "blue", "blue")]
    backend = ScriptedBackend(lambda prompt: float(re.findall(r"[\d.]+", judged_text(prompt))[-1]) / 10)
    reward, texts = reward_of(backend, mode, standardize=True), ["2", "3", "8", "9"]
    assert reward([asking(image=image) for image in images], texts) == pytest.approx([-1, 1, -1, 1])
    assert {tuple(prompt.frames[0].pixels[0, 0]) for prompt in backend.prompts} == {(255, 0, 0), (0, 0, 255)}
    assert reward([asking()] * 4, texts, image=images) == pytest.approx([-1, 1, -1, 1])
    for unloaded in (asking(), asking(image="cat.png")):
        with pytest.raises(ValueError, match="must be loaded"):
            reward([unloaded], ["1"])


@pytest.mark.parametrize("mode", ["outcome", "tournament", "process"])
def test_only_tied_groups_are_scored_when_asked(mode):
    batch = dict(prompts=list("aabbcc"), completions=["q=0.1", "q=0.9"] * 3, right=[1, 0, 0, 0, 1, None])
    backend, whole = ScriptedBackend(), reward_of(mode=mode, correctness="right")
    reward = reward_of(backend, mode, correctness="right", only_tied_groups=True)
    assert reward(**batch) == [0, 0, *whole(**batch)[2:]]
    assert not any("<task>\na" in prompt.text for prompt in backend.prompts)
    saved_prompts = whole.metrics["verifier/prompts"] - len(backend.prompts)
    expected = dict(
        skipped_groups=1, skipped_share=1 / 3, saved_prompts_estimate=saved_prompts, failures=0, accuracy=0.4
    )
    assert {name: reward.metrics[f"verifier/{name}"] for name in expected} == pytest.approx(expected)
    assert reward(["a", "a"], ["q=0.1", "q=0.9"], right=[0, 1]) == [0, 0]


class Metered(ScriptedBackend):
    identity = "metered"

    def read(self, prompts, scale):
        readings = zip(super().read(prompts, scale), prompts, strict=True)
        return [replace(reading, output_tokens=1, error_bound=stated_quality(p) / 100) for reading, p in readings]

    def analyse(self, prompts, max_tokens, seeds):
        return [Analysis("Hmm.", prompt_tokens=100, computed_tokens=30, output_tokens=5) for _ in prompts]


def test_every_cost_is_logged_and_the_error_bound_is_the_largest(tmp_path):
    verifier, logged = paper_verifier(Metered(), "answer", reasoning_tokens=8, cache=tmp_path / "cache"), {}
    reward = VerifierReward(verifier, "outcome")
    reward(list("aab"), ["q=0.2", "q=0.7", "q=0.4"], log_metric=logged.__setitem__)
    assert logged.keys() >= {f"verifier/{name}" for name in Usage().metrics()}
    expected = dict(prompt_tokens=330, cached_tokens=228, output_tokens=18, reasoning_tokens=15, error_bound=0.007)
    assert {name: logged[f"verifier/{name}"] for name in expected} == pytest.approx(expected)
    reward(list("aa"), ["q=0.2", "q=0.3"])
    assert (logged["verifier/cache_hits"], reward.metrics["verifier/cache_hits"]) == (0, 1)


def test_a_pickled_reward_gives_the_same_from_threads_and_inside_an_event_loop(tmp_path):
    verifier = Verifier.from_pretrained(saved(tmp_path, *tiny_text_model()), "answer", min_mass=0, device="cpu")
    reward = VerifierReward(verifier, "process")

    def pay(reward, number):
        ids = [encode(f"{number}\n\nand so\n\n{answer}") for answer in (1, 2)]
        return reward.token_rewards(["p", "p"], ids, TOKENIZER).rewards

    async def in_a_loop():
        return pay(copy, 0)

    expected = [pay(reward, number) for number in range(8)]
    copy = pickle.loads(pickle.dumps(reward))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(pay, [copy] * 8, range(8)), expected))
    assert torch.equal(asyncio.run(in_a_loop()), expected[0]) and not torch.equal(*expected[:2])


def test_async_rewards_overlap_and_keep_their_own_names():
    both_scoring, logged = threading.Barrier(2, timeout=60), {}

    def waits(prompt):
        both_scoring.wait()
        return stated_quality(prompt)

    async def together():
        rewards = [reward_of(ScriptedBackend(waits), "outcome", name=name).asynchronous() for name in "ab"]
        calls = zip(rewards, ("q=0.2", "q=0.7"), strict=True)
        return await asyncio.gather(*(reward(["p"], [text], log_metric=logged.__setitem__) for reward, text in calls))

    assert np.ravel(asyncio.run(together())) == pytest.approx([0.2, 0.7])
    assert (logged["a/mean"], logged["b/mean"]) == pytest.approx((0.2, 0.7))
    with pytest.raises(VerifierError):
        asyncio.run(pickle.loads(pickle.dumps(reward_of().asynchronous()))(["p"], ["q=nan"]))


@pytest.mark.slow
def test_the_example_is_short_and_its_reward_rises(tmp_path, monkeypatch, capsys):
    def likes_letters(prompt):
        return min(sum(character in "aeiou" for character in judged_text(prompt)) / 16, 1)

    # A random model's taste is too faint to show a rise on every machine.
    monkeypatch.setattr(
        Verifier, "from_pretrained", lambda _, **more: paper_verifier(ScriptedBackend(likes_letters), **more)
    )
    monkeypatch.setattr(sys, "argv", ["custom_trainer.py", saved(tmp_path, *tiny_text_model()), "40", "0.01"])
    runpy.run_path(str(EXAMPLE))
    rewards = np.array(re.findall(r"step \d+: reward (\S+)", capsys.readouterr().out), dtype=float)
    assert len(rewards) == 40 and rewards[-10:].mean() > rewards[:3].mean() + 0.2
    assert len(EXAMPLE.read_text().splitlines()) < 80
