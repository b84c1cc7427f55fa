"""Two real processes. Run as a script, this file is one of them."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from llmv_rl import Verifier, VerifierReward
from support.launch import ENVIRONMENT, launcher
from support.scripted import ScriptedBackend, paper_verifier, stated_quality
from support.tiny_models import saved, tiny_text_model, tiny_tokenizer

pytestmark = pytest.mark.slow

PROMPTS = [f"What is {number} + 1?" for number in (6, 13, 18) for _ in range(4)]
COMPLETIONS = [f"It is {number}." for number in (7, 8, 7, 60, 14, 1, 2, 3, 19, 20, 21, 22)]


def rewards_of(folder, share):
    verifier = Verifier.from_pretrained(folder, "math", style="paper", min_mass=0, device="cpu")
    reward = VerifierReward(verifier, schedule="pivot", standardize=True)
    return reward(PROMPTS[share], COMPLETIONS[share], trainer_state=None), reward.metrics


def advantages_of(share):
    tokenizer = tiny_tokenizer()
    ids = [tokenizer.encode(f"q={index % 5 / 5}\n\nso q={index / 20}") for index in range(12)]
    reward = VerifierReward(paper_verifier(ScriptedBackend(), "answer"), "process", group_size=4, standardize=True)
    paid = reward.token_rewards(PROMPTS[share], ids[share], tokenizer)
    return [row[mask].tolist() for row, mask in zip(paid.advantages, paid.mask, strict=True)]


async def two_at_once(rank, share, fault=None):
    """The ranks start the two rewards in opposite orders, and each finishes scoring with its second one first."""
    scored = threading.Event()

    def judge(name):
        def score(prompt):
            if name == "ab"[rank]:
                assert scored.wait(60)
            scored.set()
            if (name, rank) == ("a", 1) and fault:
                raise fault
            return stated_quality(prompt) / (2 if name == "b" else 1)

        return paper_verifier(ScriptedBackend(score), "answer")

    rewards = {name: VerifierReward(judge(name), "outcome", group_size=4).asynchronous() for name in "ab"}
    order, qualities = ("ab", "ba")[rank], [f"q={index / 20}" for index in range(12)]
    calls = [rewards[name](PROMPTS[share], qualities[share]) for name in order]
    results = await asyncio.gather(*calls, return_exceptions=True)
    return {name: each if isinstance(each, list) else repr(each) for name, each in zip(order, results, strict=True)}


def outcome(call):
    try:
        return call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def one_rank(folder):
    # Imported any later, as transformers would, its default arguments keep the default group alive.
    import torch.distributed.nn

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    share = slice(6 * rank, 6 * rank + 6)
    report = dict(zip(("rewards", "metrics"), rewards_of(folder, share), strict=True))

    backend = ScriptedBackend()
    reward = VerifierReward(paper_verifier(backend, "answer"), "outcome", group_size=4)
    qualities = [f"q={index / 20}" for index in range(12)]
    reward(PROMPTS[share], qualities[share])
    report["prompts_read"] = len(backend.prompts)
    report["uneven"] = reward(PROMPTS[: 12 * rank], qualities[: 12 * rank])
    report["bad_input"] = outcome(lambda: reward(["p"], [None if rank else "q=1"]))
    qualities[5] = "q=nan"
    report["unreadable"] = outcome(lambda: reward(PROMPTS[share], qualities[share]))
    reward.model.on_error = "skip"
    report["skipped"] = reward(PROMPTS[share], qualities[share])
    report["advantages"] = advantages_of(share)
    tied = VerifierReward(reward.model, group_size=4, correctness="right", only_tied_groups=True)
    backend.batches.clear()
    report["tied"] = tied(PROMPTS[share], qualities[share], right=([0] * 6 + [1] * 6)[share])
    report["tied_prompts"] = len(backend.prompts)
    report["async_fault"] = asyncio.run(two_at_once(rank, share, OSError("down")))
    report["async"] = asyncio.run(two_at_once(rank, share))
    if rank == 0:
        report["alone"] = VerifierReward(reward.model, gather=False)(["p"], ["q=1"], trainer_state=None)
    report["threads_before"] = gloo_threads()
    torch.distributed.destroy_process_group()
    report["threads_after"] = gloo_threads()
    Path(folder, f"rank{rank}.json").write_text(json.dumps(report))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("ranks"), *tiny_text_model())
    subprocess.run([*launcher(2), __file__, folder], env=ENVIRONMENT, check=True, timeout=300)
    return folder, [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.filterwarnings("ignore:only .* is on the scale")
def test_two_processes_give_the_rewards_of_one(run):
    folder, (first, second) = run
    rewards, metrics = rewards_of(folder, slice(None))
    assert first["rewards"] + second["rewards"] == pytest.approx(rewards, abs=1e-3)
    assert len(set(rewards)) == 11
    assert first["metrics"].keys() == second["metrics"].keys() == metrics.keys()
    assert first["metrics"]["verifier/prompt_tokens"] == metrics["verifier/prompt_tokens"]
    # Each process computes the short preamble for itself.
    assert first["metrics"]["verifier/computed_tokens"] == pytest.approx(metrics["verifier/computed_tokens"], rel=0.01)


def test_the_ranks_share_the_work(run):
    first, second = run[1]
    assert (first["prompts_read"], second["prompts_read"]) == (8, 4)
    assert (first["uneven"], second["uneven"]) == ([], pytest.approx([index / 20 for index in range(12)]))
    assert first["alone"] == [1.0]


def test_a_failure_on_one_rank_reaches_both(run):
    first, second = run[1]
    for report in (first, second):
        assert report["unreadable"].startswith("VerifierError") and "must be a string" in report["bad_input"]
    assert first["skipped"] + second["skipped"] == pytest.approx([0, 0.05, 0.1, 0.15, 0, 0, 0, 0, 0.4, 0.45, 0.5, 0.55])


def test_step_advantages_are_normalised_over_whole_groups(run):
    first, second = run[1]
    assert first["advantages"] + second["advantages"] == advantages_of(slice(None))
    assert second["advantages"] != advantages_of(slice(6, 12))


def test_a_group_that_differs_only_across_ranks_is_skipped_and_the_rest_is_shared(run):
    first, second = run[1]
    assert first["tied"] + second["tied"] == pytest.approx([0, 0.05, 0.1, 0.15, 0, 0, 0, 0, 0.4, 0.45, 0.5, 0.55])
    assert (first["tied_prompts"], second["tied_prompts"]) == (4, 4)


def test_two_async_rewards_keep_their_results_apart_and_a_failure_stops_every_rank(run):
    first, second = run[1]
    assert first["async"]["a"] + second["async"]["a"] == pytest.approx([index / 20 for index in range(12)])
    for call in ("async", "async_fault"):
        assert first[call]["b"] + second[call]["b"] == pytest.approx([index / 40 for index in range(12)])
    assert first["async_fault"]["a"] == "VerifierError('rank 1 failed with OSError: down')"
    assert second["async_fault"]["a"] == "OSError('down')"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_the_rewards_keep_no_destroyed_group_alive(run):
    """A group's thread that outlives Python can abort the process as it exits."""
    for report in run[1]:
        assert report["threads_before"] > report["threads_after"] == 0


if __name__ == "__main__":
    one_rank(sys.argv[1])
