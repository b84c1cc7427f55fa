"""verl's reward file for the guard: verl's own grader says what is right, and the judge orders the rest."""

import os

from verl.utils.reward_score import default_compute_score

from llmv_rl import GuardedReward, RewardClient
from llmv_rl.trainers.verl import verl_reward

reward = GuardedReward(RewardClient(os.environ["LLMV_SERVICE_URL"]), correctness="acc")
compute_score = verl_reward(reward, correctness=default_compute_score)
