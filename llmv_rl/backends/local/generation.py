"""Sampling analyses from a transformers model, each from its own seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ...errors import VerifierError
from ..base import Analysis
from ..encoding import EncodedPrompt, PromptEncoder, as_images

ROWS_AT_ONCE = {"cpu": 16, "cuda": 64}
TOKENS_AT_ONCE = {"cpu": 16_384, "cuda": 65_536}


def sample_analyses(
    model: Any,
    processor: Any,
    encoder: PromptEncoder,
    encoded: Sequence[EncodedPrompt],
    seeds: Sequence[int],
    length: int,
) -> list[Analysis]:
    """Sample an analysis of up to `length` tokens for each prompt.

    A batch never spans groups. Rounding can change a sampled token, and with it the whole of an analysis.
    """
    device = "cuda" if model.device.type == "cuda" else "cpu"
    groups: dict[int, list[int]] = {}
    for index in sorted(range(len(encoded)), key=lambda index: (len(encoded[index].tokens), seeds[index])):
        groups.setdefault(encoded[index].prompt.group, []).append(index)
    analyses: dict[int, Analysis] = {}
    for group in groups.values():
        longest = len(encoded[group[-1]].tokens) + length
        size = max(1, min(ROWS_AT_ONCE[device], TOKENS_AT_ONCE[device] // longest))
        while group:
            batch = group[:size]
            try:
                inputs = _inputs(processor, encoder, [encoded[index] for index in batch])
                written = _sample(model, encoder.tokenizer, inputs, [seeds[index] for index in batch], length)
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise VerifierError("out of memory while writing a single analysis") from error
                size //= 2
            else:
                analyses.update(zip(batch, written, strict=True))
                group = group[size:]
    return [analyses[index] for index in range(len(encoded))]


def _inputs(processor: Any, encoder: PromptEncoder, batch: Sequence[EncodedPrompt]) -> dict[str, torch.Tensor]:
    if any(each.prompt.frames for each in batch):
        images = [as_images(each.prompt.frames) for each in batch]
        texts = [encoder.render(each.prompt) for each in batch]
        options = {"add_special_tokens": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
        return dict(processor(text=texts, images=images, **options))
    rows = [torch.from_numpy(each.tokens) for each in batch]
    masks = [torch.ones_like(row) for row in rows]
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_side="left"),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_side="left"),
    }


def _sample(model: Any, tokenizer: Any, inputs: dict[str, Any], seeds: Sequence[int], length: int) -> list[Analysis]:
    configured = model.generation_config.eos_token_id
    ends = sorted({tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None})
    width = inputs["input_ids"].shape[1]
    # Greedy on noised logits is sampling at temperature 1, free of the model's own top-k, top-p and penalties.
    config = GenerationConfig(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        max_new_tokens=length,
        eos_token_id=ends,
        pad_token_id=ends[0],
        use_cache=True,
    )
    output = model.generate(
        **{name: tensor.to(model.device) for name, tensor in inputs.items()},
        generation_config=config,
        logits_processor=LogitsProcessorList([_GumbelNoise(seeds, model.device)]),
    )
    analyses = []
    for ids, prompt_tokens in zip(output[:, width:].tolist(), inputs["attention_mask"].sum(1).tolist(), strict=True):
        written = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        text = tokenizer.decode(ids[:written], skip_special_tokens=True)
        analyses.append(Analysis(text, prompt_tokens, prompt_tokens, written, cut_off=written == length))
    return analyses


class _GumbelNoise(LogitsProcessor):
    """Each row has a generator of its own, which also leaves the trainer's random state alone."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        waits = torch.stack([torch.empty_like(scores[0]).exponential_(generator=each) for each in self._generators])
        return scores - waits.clamp(min=1e-30).log()
