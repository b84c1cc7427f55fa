# One 80 GB card and one copy of Qwen3-8B: the verifier is the policy with its adapter off.
model: Qwen/Qwen3-8B
train_data: DigitalLearningGmbH/MATH-lighteval
eval_data: HuggingFaceH4/MATH-500
max_steps: 200
eval_every: 20
groups_per_step: 8
micro_batch_size: 8
eval_batch_size: 128
verifier: self
