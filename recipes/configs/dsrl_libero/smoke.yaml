# Two short episodes, for tests. The stand-in policy is barely trained, and every episode is scored.
device: cpu
max_steps: 40
episode_steps: 20
policy: stand-in
chunk: 10
stand_in_demonstrations: 1
stand_in_updates: 20
verifier: HuggingFaceTB/SmolVLM-256M-Instruct
frames: 2
warm_up: 1
updates_per_transition: 2
batch_size: 8
buffer_size: 100
eval_every: 40
eval_episodes: 1
save_every: 1
video_stride: 10
