"""GRPO on code: unit tests decide what is right, and the verifier, which sees their output, orders the rest.

python examples/grpo_code.py [POLICY] [JUDGE] [STEPS]

This runs what the policy writes, with a time limit and no sandbox. Use a container for a real run.
"""

import re
import subprocess
import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from llmv_rl import GuardedReward, Verifier
from llmv_rl.trainers.async_reward import Remembered

policy = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
judge = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 4

TESTS = {
    "Write a Python function last(items) that returns the last item of a list.": "assert last([3, 1]) == 1",
    "Write a Python function is_odd(n).": "assert is_odd(3) and not is_odd(4)",
}
rows = [{"prompt": [{"role": "user", "content": task}], "tests": tests} for task, tests in TESTS.items()]


def run(reply: str, tests: str) -> str:
    """The end of the error, or "passed". A program that exits early has not passed."""
    code = re.search(r"```(?:python)?\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    program = f"{code[1] if code else reply}\n{tests}\nraise SystemExit(97)".encode()
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run([sys.executable, "-I"], input=program, cwd=folder, capture_output=True, timeout=5)
        except subprocess.TimeoutExpired:
            return "timed out"
    return "passed" if done.returncode == 97 else f"failed: {done.stderr.decode(errors='replace')[-300:]}"


@Remembered  # Both the correctness and the evidence ask, and the tests run once.
def test_output(completions: list[Any], tests: list[str], **_: Any) -> list[str]:
    return [run(messages[-1]["content"], each) for messages, each in zip(completions, tests, strict=True)]


def passes(**batch: Any) -> list[bool]:
    return [output == "passed" for output in test_output(**batch)]


verifier = Verifier.from_pretrained(judge, criteria="code", style="plain")
reward = GuardedReward(verifier, mode="outcome", correctness=passes, evidence=test_output)
config = GRPOConfig(
    "runs/grpo_code",
    max_steps=steps,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=48,
    scale_rewards="none",
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(policy, reward, config, Dataset.from_list(rows))
trainer.train()
