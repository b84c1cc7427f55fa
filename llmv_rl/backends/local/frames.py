"""Frames as tokens and features, each prepared and encoded once."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...trajectory import Frame
from ..encoding import Tokens, as_images
from .kernels.choice import Heads, choose_kernels
from .kernels.native import NativeKernels
from .kernels.plain import Blocks, to_device

VISION_BATCH = 32
_FEATURE_BITS = 24
_IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


@dataclass
class _PreparedFrame:
    tokens: Tokens
    inputs: dict[str, torch.Tensor]
    grid: torch.Tensor | None
    features: torch.Tensor | None = None


class FrameTable:
    """The frames of a batch or a session.

    A model gives all images one placeholder id. Here each frame's feature has a negative id of its own, so that
    prefixes are shared only where the frames are the same.
    """

    def __init__(self, model: Any, processor: Any, placeholder: str) -> None:
        self._model = model
        self._processor = processor
        self._placeholder = placeholder
        self._by_frame: dict[str, _PreparedFrame] = {}
        self._by_number: list[_PreparedFrame] = []

    def tokens(self, frame: Frame) -> Tokens:
        if frame.digest not in self._by_frame:
            prepared = self._prepare(frame, len(self._by_number))
            self._by_frame[frame.digest] = prepared
            self._by_number.append(prepared)
        return self._by_frame[frame.digest].tokens

    def model_inputs(self, text: str, frames: Sequence[Frame]) -> Any:
        """Have the processor prepare a prompt. Frames go as images: video mode would fuse neighbours."""
        images = [as_images(frames)]
        return self._processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    def features(self, tokens: Tokens) -> torch.Tensor:
        """Give [levels, tokens, hidden] for negative ids: the input embedding, then what deeper layers add to it."""
        numbers, offsets = np.divmod(~tokens, 1 << _FEATURE_BITS)
        distinct, which = np.unique(numbers, return_inverse=True)
        entries = [self._by_number[number] for number in distinct]
        self._encode([entry for entry in entries if entry.features is None])
        features = [entry.features for entry in entries if entry.features is not None]
        starts = np.cumsum([0, *(each.shape[1] for each in features)])
        return torch.cat(features, dim=1)[:, to_device(starts[which] + offsets, self._model.device)]

    def positions(self, sequence: Tokens) -> Tokens:
        """Give [1, tokens], or [3, tokens] for Qwen's models, which place image tokens in time, height and width."""
        numbers, offsets = np.divmod(~sequence[sequence < 0], 1 << _FEATURE_BITS)
        if not hasattr(self._model.model, "get_rope_index"):
            return np.arange(len(sequence))[None]
        grids = [grid for number in numbers[offsets == 0] if (grid := self._by_number[number].grid) is not None]
        if not grids:
            return np.tile(np.arange(len(sequence)), (3, 1))
        is_image = torch.from_numpy(sequence < 0)[None]
        input_ids = torch.from_numpy(sequence)[None].masked_fill(is_image, self._model.config.image_token_id)
        positions, _ = self._model.model.get_rope_index(
            input_ids, mm_token_type_ids=is_image.int(), image_grid_thw=torch.cat(grids)
        )
        return positions[-3:, 0].numpy()

    def _prepare(self, frame: Frame, number: int) -> _PreparedFrame:
        inputs = dict(self.model_inputs(self._placeholder, [frame]))
        tokens = inputs["input_ids"][0].numpy().astype(np.int64)
        slots = np.flatnonzero(tokens == self._model.config.image_token_id)
        tokens[slots] = ~((number << _FEATURE_BITS) + np.arange(len(slots)))
        image_inputs = {name: inputs[name] for name in _IMAGE_INPUTS if name in inputs}
        return _PreparedFrame(tokens, image_inputs, inputs.get("image_grid_thw"))

    def _encode(self, entries: Sequence[_PreparedFrame]) -> None:
        by_shape: dict[torch.Size, list[_PreparedFrame]] = {}
        for entry in entries:
            by_shape.setdefault(entry.inputs["pixel_values"].shape, []).append(entry)
        # On a CPU a batch only overflows the cache.
        size = 1 if self._model.device.type == "cpu" else VISION_BATCH
        for alike in by_shape.values():
            for start in range(0, len(alike), size):
                self._encode_batch(alike[start : start + size])

    def _encode_batch(self, batch: Sequence[_PreparedFrame]) -> None:
        inputs = {name: torch.cat([e.inputs[name] for e in batch]).to(self._model.device) for name in batch[0].inputs}
        with NativeVisionAttention() if self._model.device.type == "cpu" else nullcontext():
            output = self._model.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        flat = [(level if torch.is_tensor(level) else torch.cat(list(level))).flatten(end_dim=-2) for level in levels]
        sizes = [int((entry.tokens < 0).sum()) for entry in batch]
        for entry, features in zip(batch, torch.stack(flat).split(sizes, dim=1), strict=True):
            entry.features, entry.inputs = features, {}


class NativeVisionAttention(TorchFunctionMode):
    """Runs a vision tower's attention by the C kernel, on the CPUs that have it.

    It takes over the calls in which every patch sees every other. Any other, as for a padded frame, is PyTorch's.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and _is_unmasked(args, options):
            query, key, value = (each[0].transpose(0, 1) for each in args)
            patches, heads, size = query.shape
            kernels = choose_kernels(query.device, query.dtype, Heads(heads, heads, size))
            if isinstance(kernels, NativeKernels):
                blocks = Blocks.unmasked(patches, kernels.block_size(query, key), query.dtype)
                scale = size**-0.5 if options.get("scale") is None else options["scale"]
                return kernels.attend(query, key, value, blocks, scale).transpose(0, 1)[None]
        return func(*args, **options)


def _is_unmasked(tensors: tuple[torch.Tensor, ...], options: dict[str, Any]) -> bool:
    if len(tensors) != 3 or any(torch.is_tensor(value) or value for name, value in options.items() if name != "scale"):
        return False
    return all(each.is_cpu and each.shape == (1, *tensors[0].shape[-3:]) for each in tensors)
