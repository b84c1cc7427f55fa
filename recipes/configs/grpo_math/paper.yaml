# The paper's MATH experiment, on 80 GB cards. Gemini is paid by the token: see docs/servers.md and --token-budget.
model: Qwen/Qwen3-8B
train_data: DigitalLearningGmbH/MATH-lighteval
eval_data: HuggingFaceH4/MATH-500
max_steps: 100
eval_every: 5
group_size: 16
groups_per_step: 64
learning_rate: 2.0e-5
max_new_tokens: 512
lora_rank: 32
thinking: true
use_vllm: true
beta: 0.1
verifier: gemini-2.5-flash
reasoning_tokens: 1024
aggregation: wins
repeats: 2  # Both slot orders, or w/c would charge the slot bias to the pivots.
eval_batch_size: 32
