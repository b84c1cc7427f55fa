# pi-zero and an 8B scorer in one process, on one 80 GB card. The learner's settings are the defaults, DSRL's.
policy: lerobot/pi0_libero_finetuned
verifier: Qwen/Qwen3-VL-8B-Instruct
criteria: robot
max_pending: 8
linear_textures: true
eval_every: 50000
eval_batch_size: 10
