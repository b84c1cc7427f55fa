# Two cores and a quarter of an hour.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
learning_rate: 3.0e-4
max_steps: 20
group_size: 8
groups_per_step: 1
micro_batch_size: 8
max_new_tokens: 32
gradient_checkpointing: false
verifier: HuggingFaceTB/SmolLM2-1.7B-Instruct
eval_size: 100
eval_every: 0
eval_batch_size: 50

maths_task:
  instruction: Answer briefly.
  require_box: false
  criteria: short_answer  # Without its worked examples, this judge takes 0 for a right answer to any sum.
  view: answer  # A judge this small is fooled by almost any other text: see docs/auditing.md.
  use_reference: true  # And it carries signal only when it sees the correct answer.
