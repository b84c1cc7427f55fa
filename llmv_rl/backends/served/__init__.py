"""Backends that reach a model over HTTP. Importing this package, or its `keys`, loads no HTTP client."""

ENGINES = ("auto", "vllm", "sglang", "llamacpp", "openai")
