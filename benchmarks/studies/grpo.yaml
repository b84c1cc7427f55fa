# GRPO with a real small verifier on generated arithmetic: python benchmarks/study.py grpo. See docs/evidence.md.
program: recipes/grpo_math.py
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  preset: {value: cpu}
  threads: {value: 1}
  dtype: {value: float32}
  verifier: {value: HuggingFaceTB/SmolLM2-360M-Instruct}
  style: {value: paper}
  scale: {value: yes_no}
  view: {value: none}
  guard: {value: false}
  # In groups this small, about three in four start with no right answer.
  group_size: {value: 4}
  groups_per_step: {value: 2}
  max_new_tokens: {value: 24}
  max_steps: {value: 20}
  eval_every: {value: 5}
  eval_size: {value: 60}
  eval_batch_size: {value: 60}
arms:
  sparse: {beta: 0}
  verifier: {beta: 0.1}
  placebo: {beta: 0.1, placebo: true}
targets: [0.3, 0.35, 0.4]
