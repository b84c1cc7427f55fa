"""SAC on FetchReach, with and without a dense reward. The verifier is SIMULATED: true progress, with errors.

python examples/sb3_fetch.py [SEEDS]
"""

import copy
import sys

import numpy as np
import torch
from stable_baselines3 import SAC

from llmv_envs.fetch import SAC_SETTINGS, TASK, FetchReach, success_rate
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_rl import Verifier
from llmv_rl.trainers.sb3 import RecordFrames, add_reward

STEPS = 600
seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 8)
torch.set_num_threads(1)
env = FetchReach(time_bias=0.2)
# For a real judge, use Verifier.from_pretrained, and an environment that renders in place of RecordFrames.
verifier = Verifier(SimulatedBackend(noise=0.14, correlation=0.45))


def success_after_training(with_verifier: bool, seed: int) -> float:
    agent = SAC("MlpPolicy", RecordFrames(env, capture=env.gauge), seed=seed, **copy.deepcopy(SAC_SETTINGS))
    agent.learn(STEPS, callback=add_reward(agent, verifier, TASK) if with_verifier else None)
    return success_rate(lambda seen: agent.predict(seen, deterministic=True)[0], env)


print(f"Success after {STEPS} steps, by seed. The verifier is simulated: it reads the true distance, with errors.")
for name, with_verifier in (("sparse reward", False), ("with the verifier", True)):
    rates = [success_after_training(with_verifier, seed) for seed in seeds]
    print(f"{name:>17}: {np.mean(rates):4.0%} on average  {rates}", flush=True)
