# One 80 GB GPU. The verifier is the policy with its adapter off, and vLLM holds a second copy to generate with.
model: Qwen/Qwen3-8B
train_data: DigitalLearningGmbH/MATH-lighteval
eval_data: HuggingFaceH4/MATH-500
thinking: false  # With thinking on, most answers are still unfinished after 2,048 tokens.
max_new_tokens: 2048
use_vllm: true
vllm_memory: 0.45
max_steps: 200
eval_every: 20
groups_per_step: 8
micro_batch_size: 4
eval_batch_size: 128
verifier: self

maths_task:
  instruction: Write your final answer in \boxed{}.
  format_weight: 0.1
  criteria: math
