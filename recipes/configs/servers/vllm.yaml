# One replica a GPU: vllm serve Qwen/Qwen3-8B --config recipes/configs/servers/vllm.yaml --port 8000
# Give each replica an address of its own, and list them all in --verifier-url. Behind one address, as with
# --data-parallel-size, a group's prompts are spread over replicas, and each computes their shared prefix again.
host: 127.0.0.1  # For other nodes, pass --host and set VLLM_API_KEY.
enable-prefix-caching: true
enable-prompt-tokens-details: true  # Or verifier/cached_tokens stays at 0.
generation-config: vllm
max-logprobs: 128
max-model-len: 8192
