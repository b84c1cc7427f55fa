"""Exact score probabilities from a vLLM engine in this process."""

import copy
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from transformers import AutoProcessor, AutoTokenizer
from vllm import LLM, SamplingParams

from ..errors import VerifierError, check_count
from ..scale import Scale
from .base import Analysis, Prompt, Reading
from .local.encoding import Encoded, PromptEncoder, sees_frames
from .local.loading import load_config, model_identity
from .served.replies import by_score, counts, parsing, probabilities

DEFAULT_MAX_PROMPT_TOKENS = 32_768
_AS_WRITTEN = {"add_special_tokens": False}
_ENGINE_LOCK = threading.Lock()


class VllmBackend:
    """`model` is a name, started on first use with `engine_args`, or a running `vllm.LLM`."""

    def __init__(self, model: Any, max_prompt_tokens: int | None = None, **engine_args: Any) -> None:
        check_count("max_prompt_tokens", 1 if max_prompt_tokens is None else max_prompt_tokens)
        if not isinstance(model, str) and engine_args:
            raise ValueError(f"the engine is already running, so {', '.join(engine_args)} cannot be set")
        if not isinstance(model, str):
            parallel = model.llm_engine.vllm_config.parallel_config
            # Its ranks must all submit the same batch, and ours each score their own groups.
            if parallel.distributed_executor_backend == "external_launcher" and parallel.tensor_parallel_size > 1:
                raise ValueError("an engine that is split over the trainer's ranks cannot be shared; use a server")
        self._model, self._max_prompt_tokens, self._engine_args = model, max_prompt_tokens, engine_args
        self._name = model if isinstance(model, str) else model.model_config.tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(VllmBackend, **self._engine_args), (self._model, self._max_prompt_tokens)

    @cached_property
    def llm(self) -> Any:
        if not isinstance(self._model, str):
            return self._model
        defaults: dict[str, Any] = {"enable_prefix_caching": True, "generation_config": "vllm", "max_logprobs": 128}
        images: Any = getattr(self._processor, "image_processor", None)
        if hasattr(images, "do_image_splitting"):  # As the transformers backend does.
            defaults["mm_processor_kwargs"] = {"do_image_splitting": False, "size": dict(images.max_image_size)}
        return LLM(self._model, **defaults | self._engine_args)

    @cached_property
    def identity(self) -> str | None:
        if not isinstance(self._model, str):
            return None
        return ascii(["vllm", model_identity(self._model), self._max_prompt_tokens, sorted(self._engine_args.items())])

    def check_scale(self, scale: Scale) -> None:
        """Check the scale against the tokenizer and only then start the engine."""
        PromptEncoder(self._processor, 1).score_ids(scale)
        self.llm  # noqa: B018

    def check_frames(self) -> None:
        if not sees_frames(self._processor):
            raise ValueError(f"{self._name} reads text only; score frames with a vision model such as Qwen3-VL")

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        score_ids = self._encoder.score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]
        encoded = self._encode(prompts, 1)
        outputs = self._generate(encoded, [SamplingParams(max_tokens=1, logprob_token_ids=wanted)] * len(prompts))
        readings = []
        for each, output in zip(encoded, outputs, strict=True):
            with parsing("vLLM", None):
                weights = probabilities([output.outputs[0].logprobs[0][token].logprob for token in wanted])
            scores = by_score(dict(zip(wanted, weights, strict=True)), score_ids)
            readings.append(Reading(scores, sum(scores), shortened=each.shortened, **_cost(output)))
        return readings

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        sampling = [SamplingParams(max_tokens=max_tokens, seed=seed) for seed in seeds]
        return [
            Analysis(output.outputs[0].text, cut_off=output.outputs[0].finish_reason == "length", **_cost(output))
            for output in self._generate(self._encode(prompts, max_tokens), sampling)
        ]

    @cached_property
    def _processor(self) -> Any:
        loader = AutoProcessor if hasattr(load_config(self._name), "vision_config") else AutoTokenizer
        return loader.from_pretrained(self._name)

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._processor, self._max_prompt_tokens or DEFAULT_MAX_PROMPT_TOKENS)

    def _encode(self, prompts: Sequence[Prompt], reply_tokens: int) -> list[Encoded]:
        encoder = copy.copy(self._encoder)
        encoder.max_tokens = min(encoder.max_tokens, self.llm.model_config.max_model_len - reply_tokens)
        # Only the engine knows how many tokens a frame takes; it refuses a prompt that they make too long.
        return encoder.encode(prompts, lambda _: np.zeros(0, dtype=np.int64))

    def _generate(self, encoded: Sequence[Encoded], sampling: Sequence[Any]) -> list[Any]:
        inputs = [self._input(each) for each in encoded]
        with _ENGINE_LOCK:
            if self.llm.llm_engine.is_sleeping():
                raise VerifierError("the vLLM engine is asleep, and its weights may be gone; turn sleep mode off")
            try:
                return self.llm.generate(inputs, list(sampling), use_tqdm=False, tokenization_kwargs=_AS_WRITTEN)
            except Exception as error:  # vLLM's own errors share no other base.
                raise VerifierError(f"vLLM failed: {error}") from error

    def _input(self, encoded: Encoded) -> dict[str, Any]:
        if not encoded.prompt.frames:
            return {"prompt_token_ids": encoded.tokens.tolist()}
        self.check_frames()
        from PIL import Image

        images = [Image.fromarray(frame.pixels) for frame in encoded.prompt.frames]
        return {"prompt": self._encoder.render(encoded.prompt), "multi_modal_data": {"image": images}}


def _cost(output: Any) -> dict[str, Any]:
    return counts(len(output.prompt_token_ids), output.num_cached_tokens, len(output.outputs[0].token_ids))
