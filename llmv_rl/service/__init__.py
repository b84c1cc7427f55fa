"""The reward over HTTP. The client needs none of the server's packages, and neither torch nor transformers."""
