"""The steps between a layer's matrix products: in plain PyTorch, in C and in Triton."""
