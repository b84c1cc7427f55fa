"""A whole policy-gradient loop in plain PyTorch, with the verifier's credit for each line of an answer.

python examples/custom_trainer.py [MODEL] [STEPS] [LEARNING_RATE]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmv_rl import Verifier, VerifierReward

# The default model is too small to judge: the policy learns what this verifier likes, which need not be right.
name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
learning_rate = float(sys.argv[3]) if len(sys.argv) > 3 else 3e-5
GROUP_SIZE, NEW_TOKENS = 4, 16
TASKS = ["What is 12 + 7?", "What is 6 * 4?"]

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
verifier = Verifier.from_pretrained(name, criteria="answer", scale="yes_no")
reward = VerifierReward(verifier, mode="process", split="lines", group_size=GROUP_SIZE, standardize=True)

prompts = [[{"role": "user", "content": task}] for task in TASKS for _ in range(GROUP_SIZE)]
inputs = tokenizer.apply_chat_template(
    prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
).to(device)

for step in range(1, steps + 1):
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}  # The policy's own distribution.
    ids = policy.generate(**inputs, **sampling, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
    completion_ids = ids[:, inputs["input_ids"].shape[1] :]

    paid = reward.token_rewards(prompts, completion_ids, tokenizer)

    attention = torch.cat([inputs["attention_mask"], torch.ones_like(completion_ids)], dim=1)
    positions = (attention.cumsum(dim=1) - 1).clamp(min=0)
    logits = policy(ids, attention, positions, logits_to_keep=completion_ids.shape[1] + 1).logits[:, :-1]
    log_probs = logits.log_softmax(dim=-1).gather(-1, completion_ids[..., None])[..., 0]
    loss = -(paid.advantages * log_probs).sum() / paid.mask.sum()

    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}: reward {paid.rewards.sum(dim=1).mean():+.4f}", flush=True)

for row in reward.step_table(completions=2):
    print(f"completion {row['completion']}: score {row['score']:.3f}, reward {row['reward']:+.3f}, {row['text']!r}")
