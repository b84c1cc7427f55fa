program: program.py
method: grid
parameters:
  seed: {values: [0, 1]}
  weight: {values: [0, 1]}
