# The paper's verifier, on two cards of its own. Start its server first, as docs/sweeps.md shows.
policy: lerobot/pi0_libero_finetuned
verifier: Qwen/Qwen3.6-35B-A3B
verifier_url: http://127.0.0.1:30000/v1
style: paper
scale: letters
criteria: robot
shaping: additive
guard: false
repeats: 3
reasoning_tokens: 512  # Without an analysis the three repeats could not differ.
max_pending: 8
linear_textures: true
give_up_after: 300
eval_batch_size: 10
