# The paper's MATH experiment, on 80 GB GPUs. An open model judges in the place of the paper's Gemini.
# Start its server first, as docs/sweeps.md shows.
model: Qwen/Qwen3-8B
train_data: DigitalLearningGmbH/MATH-lighteval
eval_data: HuggingFaceH4/MATH-500
max_steps: 100
eval_every: 5
group_size: 16
groups_per_step: 64
learning_rate: 2.0e-5
max_new_tokens: 512  # The paper's limit, which cuts off nearly every answer at first.
lora_rank: 32
thinking: true
use_vllm: true
eval_batch_size: 32

# The paper's reward, which none of the library's defaults may change.
guard: false
standardize: true
beta: 0.1
mode: tournament
schedule: pivot
pivots: 2
aggregation: wins
verifier: Qwen/Qwen3.6-35B-A3B
verifier_url: http://127.0.0.1:8000/v1
style: paper  # This style shows the judge the thinking.
scale: letters
reasoning_tokens: 1024
repeats: 2  # Both slot orders, or w/c would charge the slot bias to the pivots.

maths_task:
  instruction: Write your final answer in \boxed{}.
  format_weight: 0.1
  criteria: math
