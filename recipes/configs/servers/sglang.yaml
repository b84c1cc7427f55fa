# One replica a GPU: python -m sglang.launch_server --model-path Qwen/Qwen3-8B --config recipes/configs/servers/sglang.yaml
host: 127.0.0.1  # For other nodes, pass --host and --api-key.
context-length: 16384
mem-fraction-static: 0.85  # For weights and cache. SGLang's own choice is lower for vision models.
schedule-policy: lpm  # Longest cached prefix first.
