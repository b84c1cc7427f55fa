# The README's GRPO run, with and without its judge: python benchmarks/study.py cpu_preset. See docs/evidence.md.
program: recipes/grpo_math.py
method: grid
parameters:
  seed: {values: [0, 1, 2, 3, 4, 5, 6, 7]}
  preset: {value: cpu}
  threads: {value: 1}
  dtype: {value: float32}
arms:
  sparse: {beta: 0}
  verifier: {beta: 0.1}
targets: [0.3]
