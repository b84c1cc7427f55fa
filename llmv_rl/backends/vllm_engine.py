"""Exact score probabilities from a vLLM engine in this process."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from transformers import AutoProcessor, AutoTokenizer
from vllm import LLM, SamplingParams

from ..errors import VerifierError, check_count
from ..scale import Scale
from .base import Analysis, Prompt, Reading
from .encoding import DEFAULT_MAX_PROMPT_TOKENS, EncodedPrompt, PromptEncoder, as_images
from .local.loading import ModelFiles, load_config
from .served.keys import without_keys
from .served.replies import Cost, parsing, ran_out_of_tokens, read_by_id, token_cost
from .template import PINNED_DATE_SUFFIX, asks_for_the_date, sees_frames

_ENGINE_LOCK = threading.Lock()
_MAX_ERROR = 0.01
# More than any vocabulary, so it filters nothing. TRL's engine refuses 0, which also means that, if TRL filters.
_EVERY_TOKEN = 2**30


class VllmBackend:
    """`model` is a name, started on first use with `engine_args`, a `vllm.LLM`, or a function that gives one."""

    def __init__(self, model: Any, max_prompt_tokens: int | None = None, **engine_args: Any) -> None:
        if max_prompt_tokens is not None:
            check_count("max_prompt_tokens", max_prompt_tokens)
        if not isinstance(model, str) and engine_args:
            raise ValueError(f"the engine is already running, so {', '.join(engine_args)} cannot be set")
        self._model = model
        self._max_prompt_tokens = max_prompt_tokens
        self._engine_args = engine_args
        # Only a model that is loaded by name has files; a running engine's weights may change at any time.
        self._files = ModelFiles(model) if isinstance(model, str) else None
        self._is_deferred = callable(model) and not hasattr(model, "llm_engine")
        self._process: int | None = None
        if self._files is None and not self._is_deferred:
            self.llm  # noqa: B018

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(VllmBackend, **without_keys(self._engine_args)), (self._model, self._max_prompt_tokens)

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        score_ids = self._encoder.score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]
        encoded = self._encode(prompts, reply_tokens=1)
        sampling = SamplingParams(max_tokens=1, logprob_token_ids=wanted, top_k=_EVERY_TOKEN)
        readings = []
        for prompt, output in zip(encoded, self._generate(encoded, [sampling] * len(prompts)), strict=True):
            with parsing("vLLM"):
                logprobs = {token: shown.logprob for token, shown in output.outputs[0].logprobs[0].items()}
                reading = read_by_id(logprobs, score_ids, scale, _MAX_ERROR, **_cost(output))
            readings.append(replace(reading, shortened=prompt.shortened))
        return readings

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        sampling = [SamplingParams(max_tokens=max_tokens, seed=seed, top_k=_EVERY_TOKEN) for seed in seeds]
        analyses = []
        for output in self._generate(self._encode(prompts, max_tokens), sampling):
            with parsing("vLLM"):
                reply = output.outputs[0]
                analyses.append(Analysis(reply.text, cut_off=ran_out_of_tokens(reply.finish_reason), **_cost(output)))
        return analyses

    def check_scale(self, scale: Scale) -> None:
        """Check the scale against the tokenizer and only then start the engine."""
        if not self._is_deferred:
            self._encoder.score_ids(scale)
            self.llm  # noqa: B018

    def check_frames(self) -> None:
        if not sees_frames(self._processor):
            raise ValueError(f"{self._name} reads text only; score frames with a vision model such as Qwen3-VL")

    @cached_property
    def identity(self) -> str | None:
        if self._files is None:
            return None
        arguments = sorted(without_keys(self._engine_args).items())
        suffix = PINNED_DATE_SUFFIX if asks_for_the_date(self._processor) else ""
        return ascii(["vllm", self._files.identity, self._max_prompt_tokens, arguments]) + suffix

    def weights_version(self) -> str:
        return self._files.weights_version if self._files else ""

    @cached_property
    def llm(self) -> Any:
        self._process = os.getpid()
        if self._files is None:
            return _check_sharable(self._model() if self._is_deferred else self._model)
        defaults: dict[str, Any] = {"enable_prefix_caching": True, "generation_config": "vllm", "max_logprobs": 128}
        images: Any = getattr(self._processor, "image_processor", None)
        if hasattr(images, "do_image_splitting"):  # As the transformers backend does.
            defaults["mm_processor_kwargs"] = {"do_image_splitting": False, "size": dict(images.max_image_size)}
        self._files.check_unchanged()
        return LLM(self._model, **(defaults | self._engine_args))

    @property
    def _name(self) -> str:
        return self._model if isinstance(self._model, str) else self.llm.model_config.tokenizer

    @cached_property
    def _processor(self) -> Any:
        loader = AutoProcessor if hasattr(load_config(self._name), "vision_config") else AutoTokenizer
        return loader.from_pretrained(self._name)

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._processor, self._max_prompt_tokens or DEFAULT_MAX_PROMPT_TOKENS)

    def _encode(self, prompts: Sequence[Prompt], reply_tokens: int) -> list[EncodedPrompt]:
        # Only the engine knows how many tokens a frame takes; it refuses a prompt that they make too long.
        limit = min(self._encoder.max_tokens, self.llm.model_config.max_model_len - reply_tokens)
        return self._encoder.encode(prompts, max_tokens=limit)

    def _generate(self, encoded: Sequence[EncodedPrompt], sampling: Sequence[Any]) -> list[Any]:
        inputs = [self._engine_input(prompt) for prompt in encoded]
        if self._process != os.getpid():
            raise VerifierError("a forked process cannot use its parent's vLLM engine; serve the model instead")
        with _ENGINE_LOCK:
            if self.llm.llm_engine.is_sleeping():
                raise VerifierError("the vLLM engine is asleep, and its weights may be gone; turn sleep mode off")
            as_written = {"add_special_tokens": False}
            try:
                return self.llm.generate(inputs, list(sampling), use_tqdm=False, tokenization_kwargs=as_written)
            except Exception as error:  # vLLM's own errors share no other base.
                raise VerifierError(f"vLLM failed: {error}") from error

    def _engine_input(self, encoded: EncodedPrompt) -> dict[str, Any]:
        if not encoded.prompt.frames:
            return {"prompt_token_ids": encoded.tokens.tolist()}
        self.check_frames()
        images = as_images(encoded.prompt.frames)
        return {"prompt": self._encoder.render(encoded.prompt), "multi_modal_data": {"image": images}}


def _check_sharable(llm: Any) -> Any:
    if not hasattr(llm, "llm_engine"):
        raise ValueError(f"{llm!r} is no vllm.LLM; for one that does not exist yet, give a function that returns it")
    parallel = llm.llm_engine.vllm_config.parallel_config
    # Its ranks must all submit the same batch, and ours each score their own groups.
    if parallel.distributed_executor_backend == "external_launcher" and parallel.tensor_parallel_size > 1:
        raise ValueError("an engine that is split over the trainer's ranks cannot be shared; use a server")
    return llm


def _cost(output: Any) -> Cost:
    return token_cost(len(output.prompt_token_ids), output.num_cached_tokens, len(output.outputs[0].token_ids))
