# Exercises the code in seconds. This model carries no signal as a verifier.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 4
max_steps: 2
group_size: 4
groups_per_step: 1
max_new_tokens: 8
gradient_checkpointing: false
verifier: self
eval_size: 4
eval_every: 0

maths_task:
  instruction: Write your final answer in \boxed{}.
  format_weight: 0.1
  require_box: false
  criteria: answer
