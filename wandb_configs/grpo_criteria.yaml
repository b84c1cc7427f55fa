# C, the number of criteria: 1, 2 and 3.
name: grpo_criteria
program: recipes/grpo_math.py
method: grid
metric: {name: eval/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", -m, accelerate.commands.launch, "${program}", "${args}"]
parameters:
  preset: {value: gpu}
  wandb: {value: true}
  seed: {values: [0, 1, 2]}
  criteria: {values: [answer, wandb_configs/criteria/answer_and_method.md, math]}
