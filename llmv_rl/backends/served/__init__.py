"""Models behind HTTP: our own servers, and hosted APIs."""

ENGINES = ("auto", "vllm", "sglang", "llamacpp", "openai")
