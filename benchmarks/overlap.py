"""How much longer a step takes with a judge that needs as long for a step's rollouts as generation does.

The generation engine and the judge are mocks that sleep, each working through one rollout at a time. Training takes no
time, which is the hardest case. The trainers, the adapters and the service are real. The stand-ins are the
tests', so run this with `PYTHONPATH=.:tests`.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from llmv_rl import GuardedReward, RewardClient, RewardModel, Verifier
from llmv_rl.backends.base import Prompt, Reading
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.scale import Scale
from support import scripted_groups
from support.service import serving

GROUPS = 16
ROLLOUTS = GROUPS * scripted_groups.GROUP_SIZE

# One rollout of each group is right, so the guard skips no group.
VERL_REWARD = """
from llmv_rl import GuardedReward, RewardClient
from llmv_rl.trainers.verl import verl_reward

def checker(solution_str, **_):
    return float("Try 0" in solution_str)

guarded = verl_reward(GuardedReward(RewardClient({url!r}), correctness="acc", criteria_column=False), checker)
"""


def checker(completions: Sequence[Any], **_: Any) -> list[float]:
    return [float("Try 0" in messages[0]["content"]) for messages in completions]


class SleepingJudge(ScriptedBackend):
    def __init__(self, seconds_each: float) -> None:
        super().__init__(lambda prompt: len(prompt.text) % 7 / 7)
        self.seconds_each = seconds_each

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        time.sleep(self.seconds_each * len(prompts))
        return super().read(prompts, scale)


def guard(url: str) -> GuardedReward:
    return GuardedReward(RewardClient(url), correctness=checker, criteria_column=False)


def seconds_a_step(step: Callable[[], Any], steps: int) -> float:
    """The median, after one step to warm up."""
    times = []
    for _ in range(steps + 1):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def time_synchronous(url: str, folder: Path, seconds_each: float, steps: int) -> dict[str, float]:
    """Generate a batch and then call the reward, as `GRPOTrainer` does."""
    rows = [(problem, attempt) for problem in range(GROUPS) for attempt in range(scripted_groups.GROUP_SIZE)]
    prompts = [scripted_groups.question(problem) for problem, _ in rows]
    completions = [[{"role": "assistant", "content": scripted_groups.reply(*row)}] for row in rows]

    def step(reward: Callable[..., Any]) -> None:
        time.sleep(ROLLOUTS * seconds_each)
        reward(prompts=prompts, completions=completions)

    guarded = guard(url)
    return {
        "no judge": seconds_a_step(lambda: step(checker), steps),
        "guard": seconds_a_step(lambda: step(guarded), steps),
    }


def time_verl(url: str, folder: Path, seconds_each: float, steps: int) -> dict[str, float]:
    from support import verl_run

    (folder / "reward.py").write_text(VERL_REWARD.format(url=url))
    function = f"reward.custom_reward_function.path={folder / 'reward.py'}", "reward.custom_reward_function.name="
    arms = {
        "no judge": [function[0], function[1] + "checker", "trainer.v1.sampler.custom_sampler.path=null"],
        "guard": [function[0], function[1] + "guarded"],
    }
    seconds = {}
    with verl_run.transfer_queue_running():
        for arm, overrides in arms.items():
            config = verl_run.make_config(folder, GROUPS * (steps + 1), GROUPS, *overrides)
            seconds[arm] = seconds_a_step(verl_run.Trainer(config, seconds_each=seconds_each).train_step, steps)
    return seconds


def time_async_trl(url: str, folder: Path, seconds_each: float, steps: int) -> dict[str, float]:
    """This trainer fills a step by tokens, so its time is given for as many rollouts as the others' steps have."""
    from transformers import TrainerCallback

    from support.async_trl_run import generation_server, make_trainer

    class Clock(TrainerCallback):
        def __init__(self, trainer: Any) -> None:
            self.trainer, self.marks = trainer, list[tuple[float, int]]()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.marks.append((time.perf_counter(), len(self.trainer.advantages)))

    seconds = {}
    for arm, reward in {"no judge": checker, "guard": guard(url)}.items():
        with generation_server(seconds_each) as engine_url:
            settings = {"max_steps": steps + 1, "token_budget": 30 * ROLLOUTS, "save_strategy": "no"}
            trainer = make_trainer(folder, engine_url, reward, 10_000, max_concurrent_rollouts=ROLLOUTS, **settings)
            trainer.add_callback(clock := Clock(trainer))
            trainer.train()
        (started, first), (ended, last) = clock.marks[0], clock.marks[-1]
        seconds[arm] = ROLLOUTS * (ended - started) / (last - first)
    return seconds


PATHS = {"synchronous": time_synchronous, "verl": time_verl, "async-trl": time_async_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", choices=PATHS, help="verl needs the Python of scripts/check-trainers")
    parser.add_argument("--step-seconds", type=float, default=10.0, help="of generation, and of the judge")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    seconds_each = args.step_seconds / ROLLOUTS
    judge = Verifier(SleepingJudge(seconds_each), "answer", style="paper")  # One prompt for each rollout.
    with serving(RewardModel(judge)) as url, tempfile.TemporaryDirectory() as folder:
        for path in args.paths:
            seconds = PATHS[path](url, Path(folder), seconds_each, args.steps)
            ratio = seconds["guard"] / seconds["no judge"]
            print(json.dumps({"path": path, "seconds a step": seconds, "ratio": ratio, "load": os.getloadavg()[0]}))


if __name__ == "__main__":
    main()
