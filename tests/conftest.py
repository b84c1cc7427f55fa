import os

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        torch.backends.cudnn.allow_tf32 = False  # Or a vision tower's float32 is not float32.
    return request.param


@pytest.fixture(scope="session")
def small_verifier():
    """A real model, downloaded from the Hub."""
    from llmv_rl import Verifier

    return Verifier.from_pretrained(SMALL_MODEL, device="cpu")
