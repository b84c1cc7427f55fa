# The paper's LIBERO experiment: the sparse reward against the verifier's, five seeds each.
# First start the verifier's server, as docs/sweeps.md shows.
name: dsrl_paper
program: recipes/dsrl_libero.py
method: grid
metric: {name: eval/success, goal: maximize}
parameters:
  preset: {value: paper}
  wandb: {value: true}
  seed: {values: [0, 1, 2, 3, 4]}
  weight: {values: [0, 1]}
