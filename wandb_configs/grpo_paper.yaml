# The paper's MATH experiment: the sparse reward against the verifier's, three seeds each.
# First start the verifier's server, as docs/sweeps.md shows.
name: grpo_paper
program: recipes/grpo_math.py
method: grid
metric: {name: eval/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", -m, accelerate.commands.launch, "${program}", "${args}"]
parameters:
  preset: {value: paper}
  wandb: {value: true}
  seed: {values: [0, 1, 2]}
  beta: {values: [0, 0.1]}
