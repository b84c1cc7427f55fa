"""Sending arrays to the model's device."""

import numpy as np
import torch
from numpy.typing import NDArray


def to_device(array: NDArray[np.integer], device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU waits for all its queued work, and the host could not prepare the next pass meanwhile."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
