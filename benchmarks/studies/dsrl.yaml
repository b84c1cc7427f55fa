# DSRL in LIBERO with the stand-in policy and a simulated verifier: python benchmarks/study.py dsrl. See docs/evidence.md.
program: recipes/dsrl_libero.py
method: grid
parameters:
  seed: {values: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]}
  preset: {value: cpu}
  # Two faults, a high grip and an early release, so that the base policy seldom succeeds and can be steered.
  stand_in_demonstrations: {value: 100}
  stand_in_too_high: {value: 0.028}
  stand_in_shortfall: {value: 0.175}
  episode_steps: {value: 100}
  chunk: {value: 5}
  frames: {value: 10}
  shaping: {value: absorbing}
  guard: {value: false}
  simulated_noise: {value: 0.14}
  simulated_correlation: {value: 0.45}
  simulated_time_bias: {value: 0.2}
  critics: {value: 2}
  updates_per_transition: {value: 3}
  max_steps: {value: 14000}
  eval_every: {value: 1000}
  eval_episodes: {value: 10}
  save_every: {value: 2000}
  video_stride: {value: 0}
arms:
  sparse: {verifier: simulated, weight: 0}
  absorbing: {verifier: simulated, weight: 1}
  constant-placebo: {verifier: constant, weight: 1}
targets: [0.2, 0.4, 0.6]  # The last is the one to report first.
