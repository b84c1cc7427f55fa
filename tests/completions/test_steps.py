"""Cutting text into steps, finding them in token ids, and the arithmetic of their rewards."""

import random
import zlib
from itertools import pairwise

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from llmv_rl import RewardModel, Trajectory
from llmv_rl.completions.decoding import Decoded
from llmv_rl.completions.steps import Layout
from llmv_rl.completions.template import ChatTemplate
from llmv_rl.rewards.shaping import reduce_progress, step_advantages
from llmv_rl.trajectory import Turn
from support.scripted import ScriptedBackend, judged_text, paper_verifier
from support.tiny_models import tiny_tokenizer

WORDS = ["the", " attempt", " is", "x", ".", " ", "\n", "\n\n", "\n \n", "\r\n", "é", "数学", "🙂", "<think>"]


def steps_of(text, split="paragraphs", max_steps=100):
    layout = Layout.of([Turn("assistant", (text,))])
    return layout.cut(layout.find_cuts(split, max_steps)).texts


def split_tokens(ids, own, tokenizer, split, max_steps):
    """Each step's text, and the index after its last token."""
    decoded = Decoded(ids, own, ChatTemplate.of(tokenizer), opened=False)
    token_cuts, cuts = decoded.find_cuts(split, max_steps)
    return decoded.layout.cut(cuts).texts, [*token_cuts, len(ids)]


def byte_fallback_tokenizer():
    """As Llama 2's: a newline is a byte, a first space is dropped, and one bad byte garbles its whole run."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"thex."]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(stages)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.fixture(scope="module", params=[tiny_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    return request.param()


def encode(tokenizer, *texts):
    return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize(
    "text, split, expected",
    [
        ("", "paragraphs", [""]),
        (" \n\n ", "lines", [" \n\n "]),
        ("no separator", "paragraphs", ["no separator"]),
        ("\n\na\nb\r\n \r\n\n  c\n\n", "paragraphs", ["\n\na\nb\r\n \r\n\n", "  c\n\n"]),
        ("a\nb\n\n\nc", "lines", ["a\n", "b\n\n\n", "c"]),
        ("a\n\nb", "turns", ["a\n\nb"]),
        ("So: a. a. b", lambda text: text[4:].split(". "), ["So: a. ", "a. ", "b"]),
        ("ab", lambda text: [], ["ab"]),
    ],
)
def test_steps_by_hand(text, split, expected):
    assert steps_of(text, split) == expected


@pytest.mark.parametrize("split", [str.upper, lambda text: ["b", "a"], lambda text: ["A"], lambda text: [1], len])
def test_a_split_that_changes_the_text_is_refused(split):
    with pytest.raises(ValueError, match="split must give"):
        steps_of("a b", split)


def test_a_thousand_steps_are_merged_evenly_and_none_is_dropped():
    text = "".join(f"step {index}\n\n" for index in range(1000))
    steps = steps_of(text, max_steps=16)
    assert "".join(steps) == text and len(steps) == 16
    assert {step.count("step") for step in steps} == {62, 63}


@pytest.mark.parametrize("split", ["paragraphs", "lines", list])
def test_steps_cover_each_token_once_and_hold_the_text_of_their_tokens(tokenizer, split):
    rng, most = random.Random(0), 0
    ordinary = sorted(set(range(len(tokenizer))) - set(ChatTemplate.of(tokenizer).control_tokens))
    for _ in range(150):
        # Words are encoded one by one and bytes are thrown in, so that re-tokenising would give other ids.
        ids = encode(tokenizer, *rng.choices(WORDS, k=rng.randrange(30)))
        for _ in range(rng.choice([0, 0, 3])):
            ids.insert(rng.randint(0, len(ids)), rng.choice(ordinary))
        ids = ids[: rng.randint(len(ids) // 2, len(ids))] + [tokenizer.eos_token_id] * rng.randrange(2)
        cap = rng.randint(2, 12)
        texts, ends = split_tokens(ids, [True] * len(ids), tokenizer, split, cap)
        assert [token for begin, end in pairwise([0, *ends]) for token in ids[begin:end]] == ids
        assert len(texts) == len(set(ends)) == len(ends) <= cap
        assert len(texts) == 1 or all(text.strip() for text in texts)
        for count, end in enumerate(ends, 1):
            assert "".join(texts[:count]) == tokenizer.decode(ids[:end], skip_special_tokens=True)
        most = max(most, len(ends))
    assert most >= 5


def test_steps_end_exactly_where_their_tokens_do_around_characters_that_span_tokens(tokenizer):
    rng = random.Random(1)
    for _ in range(100):
        steps = ["".join(rng.choices(["x", "é", "数", "🙂"], k=rng.randint(1, 4))) + "\n\n" for _ in range(5)]
        ends = np.cumsum([len(encode(tokenizer, step)) for step in steps]).tolist()
        ids = encode(tokenizer, *steps)
        assert split_tokens(ids, [True] * len(ids), tokenizer, "paragraphs", 9) == (steps, ends)


def test_a_completion_cut_off_inside_a_character_and_a_token_that_straddles_two_steps():
    tokenizer = tiny_tokenizer()
    ids = encode(tokenizer, "a\n\n", "b🙂")[:-1]
    assert split_tokens(ids, [True] * len(ids), tokenizer, "paragraphs", 9)[0] == ["a\n\n", "b\ufffd"]
    tokenizer.add_tokens(["\n\nSo"])
    ids = encode(tokenizer, "a", "\n\nSo", "x", "\n\nSo", "<|im_end|>")
    assert split_tokens(ids, [True] * 5, tokenizer, "paragraphs", 9) == (["a\n\nSo", "x\n\nSo"], [2, 5])


def test_a_long_completion_is_decoded_a_bounded_number_of_times(monkeypatch):
    tokenizer, lengths = tiny_tokenizer(), []
    ids, decode = encode(tokenizer, *(f"{n}🙂\n\n" for n in range(5000))), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    assert len(split_tokens(ids, [True] * len(ids), tokenizer, "paragraphs", 4)[0]) == 4
    assert sum(lengths) < 100 * len(ids)


def test_text_steps_are_paid_their_change_in_one_call_and_sum_to_the_last_score_less_the_start():
    def score(text):
        return zlib.crc32(f"salt{text}".encode()) / 2**32

    rng = np.random.default_rng(0)
    for frames in rng.integers(2, 20, 50):
        backend = ScriptedBackend(lambda prompt: score(judged_text(prompt)))
        group = [Trajectory("task", rng.choice(list("abc"), rng.integers(1, 15)).tolist()) for _ in range(3)]
        [paid] = RewardModel(paper_verifier(backend, "answer"), "process", frames=int(frames), weight=2)([group])
        assert len(backend.batches) == 1
        for trajectory, rewards in zip(group, paid, strict=True):
            scores = [score("\n\n".join(trajectory.steps[:end])) for end in range(len(trajectory.steps) + 1)]
            assert rewards.sum() == pytest.approx(2 * (scores[-1] - scores[0]))
            assert len(rewards) > frames or rewards == pytest.approx(2 * np.diff(scores))


def test_other_shapings_of_text_are_there_when_asked_for_and_frames_have_no_difference():
    verifier, text = paper_verifier(ScriptedBackend(), "answer"), Trajectory("task", ["q=0.2", "q=0.5"], success=False)
    assert RewardModel(verifier, "process")([[text]])[0][0] == pytest.approx([0.2, 0.3])
    additive = RewardModel(verifier, "process", shaping="additive", successful_only=False)
    assert additive([[text]])[0][0] == pytest.approx([0.2, 0.5])
    with pytest.raises(ValueError, match="for frames"):
        RewardModel(verifier, "process", shaping="difference")([[Trajectory("task", np.zeros((8, 8, 3), np.uint8))]])


@pytest.mark.parametrize("scaled", [False, True])
def test_a_completions_mean_advantage_does_not_depend_on_its_steps(scaled):
    rng = np.random.default_rng(0)
    for _ in range(200):
        totals = rng.uniform(-1, 1, 4)
        changes = [np.diff([0, *rng.uniform(-1, 1, rng.integers(6)), total]) for total in totals]
        sizes = [rng.integers(1, 50, len(change)) for change in changes]
        advantages = step_advantages(changes, sizes, scaled)
        means = [np.average(each, weights=size) for each, size in zip(advantages, sizes, strict=True)]
        assert means == pytest.approx((totals - totals.mean()) / (totals.std() if scaled else 1))
        assert all(np.array_equal(a.argsort(), c.argsort()) for a, c in zip(advantages, changes, strict=True))


def test_advantages_by_hand_and_rounding_noise_is_not_magnified():
    changes, sizes = [np.array([0.5, -0.5]), np.array([0.5, 0.5])], [[3, 1], [2, 2]]
    assert np.concatenate(step_advantages(changes, sizes, False)) == pytest.approx([-0.25, -1.25, 0.5, 0.5])
    assert np.concatenate(step_advantages(changes, sizes, True)) == pytest.approx([-0.5, -2.5, 1, 1])
    assert not np.concatenate(step_advantages([1e-8 * each for each in changes], sizes, True)).any()


@pytest.mark.parametrize("reduction", ["last", "mean", "min"])
def test_no_reduction_pays_for_one_more_cut_or_for_a_repeat(reduction):
    rng = np.random.default_rng(0)
    for _ in range(300):
        steps = [letter * rng.integers(1, 9) + letter.upper() for letter in "abcde"[: rng.integers(1, 6)]]
        progress, at = rng.random(len(steps)), rng.integers(len(steps))
        limit = reduce_progress(progress, steps, reduction) + 1e-12
        finer = [*steps[:at], steps[at][:-1], steps[at][-1], *steps[at + 1 :]]
        assert reduce_progress(np.insert(progress, at, rng.random()), finer, reduction) <= limit
        repeated = [*steps[: at + 1], *steps[at:]]
        assert reduce_progress(np.insert(progress, at, progress[at]), repeated, reduction) <= limit
