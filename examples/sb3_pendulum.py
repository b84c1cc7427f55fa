"""SAC on Pendulum, with a vision model's progress added to each episode's rewards.

python examples/sb3_pendulum.py [MODEL] [STEPS]
"""

import sys

import gymnasium as gym
from stable_baselines3 import SAC

from llmv_rl import Verifier
from llmv_rl.trainers.sb3 import VerifierReplayBuffer, add_reward

# The default model is too small to judge progress: it only exercises the code.
model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 800

verifier = Verifier.from_pretrained(model)
agent = SAC("MlpPolicy", gym.make("Pendulum-v1", render_mode="rgb_array"), seed=0, verbose=1)
callback = add_reward(agent, verifier, "Swing the pendulum up and hold it upright.", frames=4)
agent.learn(steps, callback=callback, log_interval=1)

buffer = agent.replay_buffer
assert isinstance(buffer, VerifierReplayBuffer)
print(f"mean bonus: {(buffer.rewards - buffer.env_rewards)[:steps].mean():.3f}")
