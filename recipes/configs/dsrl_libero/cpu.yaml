# The stand-in policy in real LIBERO, on two cores. SmolVLM-256M exercises the code and carries no signal.
device: cpu
max_steps: 6000
episode_steps: 120
policy: stand-in
chunk: 10
verifier: HuggingFaceTB/SmolVLM-256M-Instruct
criteria: robot
frames: 2

# A smaller, quicker learner than DSRL's, which sees object positions in place of pixels.
observe: objects
discount: 0.99
warm_up: 180
updates_per_transition: 10
batch_size: 128
buffer_size: 10000
critics: 4
actor_learning_rate: 0.001
critic_learning_rate: 0.001
tau: 0.02
temperature: 0.1

eval_every: 3000
eval_episodes: 20
save_every: 500
video_stride: 4
