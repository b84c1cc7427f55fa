# The paper's verifier, loaded in process. Its 70 GB of weights get a card of their own.
policy: lerobot/pi0_libero_finetuned
verifier: Qwen/Qwen3.6-35B-A3B
verifier_device: "cuda:1"
repeats: 3
max_pending: 8
