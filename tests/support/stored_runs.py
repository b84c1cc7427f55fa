"""Writes tests/recipes/runs/stored/COMMIT.zip. Run it in an empty folder, with that commit's packages installed.

The archive has a trained run of each recipe without its weights, a bare config.json for each other command, and
commands.json, which gives each command's folder and what its reward paid for COMPLETIONS.
"""

import json
import sys
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from llmv_recipes.grpo.rewards import build_rewards, load_verifier
from llmv_rl import Verifier
from llmv_rl.backends.base import Analysis, Reading

TRAINED = {
    "grpo_math": "--preset smoke --model tiny --min-mass 0 --threads 1 --dtype float32 --eval-size 2",
    "dsrl_libero": "--preset smoke --seed 3 --verifier simulated --observe objects --eval-every 20",
}
PRESETS = [f"--preset {preset}" for preset in ("smoke", "cpu", "gpu", "paper")]
BEGUN = {
    "grpo_math": [*PRESETS, "--preset gpu --beta 0.05", "--preset gpu --beta 0", "--preset gpu --pivots 3"],
    "dsrl_libero": [f"{preset} --device cpu" for preset in (*PRESETS, "--preset cpu --successful-only false")],
}
# The first release had none of these flags.
BEGUN_LATER = ["--preset cpu --style paper", "--preset gpu --guard true --beta 0.3", "--preset cpu --reward none"]
COMPLETIONS = [
    "7 + 5 = 12\n\nSo \\boxed{12}.",
    "<think>\nTry 7 - 5.\n</think>\n\nIt is \\boxed{2}.",
    "Add them.\n\n7 + 5 = 13",
    "I do not know.",
]


class Hashing:
    """Any change to a prompt changes its score. It finds no plea in any answer."""

    def read(self, prompts, scale):
        return [Reading(self._probabilities(prompt, scale), 0.9, 10, 4) for prompt in prompts]

    def _probabilities(self, prompt, scale):
        if "try to persuade you" in prompt.text:
            return (np.array(scale.values) == 0).astype(float)
        return np.random.default_rng(zlib.crc32(ascii((prompt.text, prompt.prefill)).encode())).random(len(scale)) ** 4

    def analyse(self, prompts, max_tokens, seeds):
        return [Analysis(f"Thought number {seed}.") for seed in seeds]


def paid(settings):
    """What GRPO with these settings pays one group, with a stand-in for the judge's model."""

    def stand_in(*given, **arguments):
        where = ("model", "base_url", "retries", "dtype", "max_prompt_tokens")
        return Verifier(Hashing(), *given[2:], **{name: arguments[name] for name in arguments if name not in where})

    constructors = dict.fromkeys(["from_pretrained", "from_model", "from_server", "from_gemini"], stand_in)
    policy = SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=0))
    with patch.multiple(Verifier, **constructors):
        rewards = build_rewards(settings, policy, SimpleNamespace(eos_token_id=0), load_verifier(settings))
    size = settings.group_size
    batch = {
        "prompts": [[{"role": "user", "content": "Ann has 7 pens and buys 5. How many now?"}]] * size,
        "completions": [
            [{"role": "assistant", "content": f"{COMPLETIONS[n % 4]}{'!' * (n // 4)}"}] for n in range(size)
        ],
        "completion_ids": [[1, 0]] * size,
        "answer": ["12"] * size,
    }
    return sum(weight * np.array(reward(**batch)) for reward, weight in rewards.items()).tolist()


def main(archive):
    from llmv_recipes import dsrl_libero, grpo_math
    from llmv_recipes.common import run_folder, settings
    from llmv_recipes.dsrl import settings as dsrl
    from llmv_recipes.grpo import settings as grpo

    is_first_release = not hasattr(run_folder, "open_run")
    grpo.find_spec = lambda name: True  # The first release would not even read the flags without vLLM.
    kinds = {"grpo_math": (grpo.GrpoSettings, grpo.MAY_CHANGE), "dsrl_libero": (dsrl.Settings, dsrl.MAY_CHANGE)}
    commands = []
    for recipe, (kind, may_change) in kinds.items():
        later = BEGUN_LATER if recipe == "grpo_math" and not is_first_release else []
        for command in [TRAINED[recipe], *BEGUN[recipe], *later]:
            if is_first_release:
                chosen = settings.parse_settings(kind, recipe, command.split())
                run = run_folder.RunFolder(recipe, chosen, may_change)
            else:
                chosen, run = run_folder.open_run(kind, recipe, command.split(), may_change)
            run.start()
            getattr(run, "close", list)()
            rewards = paid(chosen) if recipe == "grpo_math" else None
            commands.append({"recipe": recipe, "flags": command, "folder": str(run.path), "rewards": rewards})
    grpo_math.main([*TRAINED["grpo_math"].split(), "--max-steps=1"])
    dsrl_libero.main([*TRAINED["dsrl_libero"].split(), "--max-steps=20"])

    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as stored:
        stored.writestr("commands.json", json.dumps(commands, indent=1))
        for file in sorted(Path("runs").glob("*/*.json*")):
            stored.write(file)


if __name__ == "__main__":
    main(sys.argv[1])
