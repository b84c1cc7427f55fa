# The paper's verifier, on a card of its own:
#   CUDA_VISIBLE_DEVICES=1 python -m sglang.launch_server --model-path Qwen/Qwen3.6-35B-A3B --port 30000
policy: lerobot/pi0_libero_finetuned
verifier: Qwen/Qwen3.6-35B-A3B
verifier_url: http://127.0.0.1:30000/v1
repeats: 3
reasoning_tokens: 512  # Without an analysis the three repeats could not differ.
max_pending: 8
