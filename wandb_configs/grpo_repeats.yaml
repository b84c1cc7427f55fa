# K, the repeats. Past the swap of a pair's slots they differ only in their sampled analysis, so there is one.
name: grpo_repeats
program: recipes/grpo_math.py
method: grid
metric: {name: eval/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", -m, accelerate.commands.launch, "${program}", "${args}"]
parameters:
  preset: {value: gpu}
  wandb: {value: true}
  seed: {values: [0, 1, 2]}
  reasoning_tokens: {value: 256}
  repeats: {values: [1, 2, 4, 8]}
