# GRPO for Qwen3-8B on MATH, on two nodes of eight 80 GB GPUs. docs/other-trainers.md has the commands.
hydra:
  searchpath: [pkg://verl.trainer.config]
defaults: [ppo_trainer, _self_]

data:
  train_files: data/verl_math/train.parquet
  val_files: data/verl_math/test.parquet
  train_batch_size: 64
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true
  apply_chat_template_kwargs: {enable_thinking: false}
algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false  # It would blow the judge's small bonus up to full size.
  use_kl_in_reward: false
reward:
  custom_reward_function: {path: examples/verl_guard.py, name: compute_score}
actor_rollout_ref:
  model: {path: Qwen/Qwen3-8B, use_remove_padding: true, enable_gradient_checkpointing: true}
  actor:
    optim: {lr: 1.0e-6}
    ppo_mini_batch_size: 64
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 16384
    use_kl_loss: false
  rollout: {name: vllm, n: 16, temperature: 1.0, tensor_model_parallel_size: 1, gpu_memory_utilization: 0.6}
trainer:
  v1:
    sampler:  # It pays whole groups, and stops the run if the reward failed.
      custom_sampler: {path: "pkg://llmv_rl.trainers.verl", name: Sampler}
  nnodes: 2
  n_gpus_per_node: 8
  total_epochs: 2
  test_freq: 10
  save_freq: 20
  logger: [console]
  project_name: llmv-rl
  experiment_name: qwen3_8b_math
