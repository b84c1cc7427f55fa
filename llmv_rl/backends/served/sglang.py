"""An SGLang server, which gives the logprob of any token by its id on its native route."""

import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from ...errors import needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from .engine import Engine
from .images import data_url
from .replies import Result, by_score, counts, probabilities
from .vllm import PLAIN_SAMPLING


class SglangEngine(Engine):
    """That route applies no chat template, so the model's tokenizer is loaded here, without its weights."""

    def check_scale(self, scale: Scale) -> None:
        self._score_ids(scale)

    def check_frames(self) -> None:
        if not self._encoder.frame_placeholder:
            raise ValueError(f"{self.served.model} reads text only; score frames with a vision model such as Qwen3-VL")

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self._text_ids(prompt))

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        score_ids = self._score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]

        def parse(reply: Any) -> Reading:
            logprobs = {token: logprob for logprob, token, _ in reply["meta_info"]["output_token_ids_logprobs"][0]}
            weights = probabilities([logprobs[token] for token in wanted])
            scores = by_score(dict(zip(wanted, weights, strict=True)), score_ids)
            return Reading(scores, sum(scores), **_cost(reply))

        # -1 asks for none of the prompt's logprobs, which would bypass the prefix cache.
        asked = {"return_logprob": True, "logprob_start_len": -1, "token_ids_logprob": wanted}
        return self._generate(prompt, asked, {"max_new_tokens": 1}, parse)

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        def parse(reply: Any) -> Analysis:
            cut_off = {"length": True, "stop": False}[reply["meta_info"]["finish_reason"]["type"]]
            return Analysis("" + reply["text"], cut_off=cut_off, **_cost(reply))

        sampling = {"max_new_tokens": max_tokens, "sampling_seed": seed}
        return self._generate(prompt, {}, sampling, parse)

    def _generate(
        self, prompt: Prompt, asked: dict[str, Any], sampling: dict[str, Any], parse: Callable[[Any], Result]
    ) -> Result:
        shown: dict[str, Any]
        if prompt.frames:
            self.check_frames()
            shown = {"text": self._encoder.render(prompt), "image_data": [data_url(frame) for frame in prompt.frames]}
        else:
            shown = {"input_ids": self._text_ids(prompt)}
        body = shown | self.served.extra_body | asked | {"sampling_params": PLAIN_SAMPLING | sampling}
        return self.pool.call("/generate", body, parse, prompt.group)

    def _text_ids(self, prompt: Prompt) -> list[int]:
        [encoded] = self._encoder.encode([prompt], lambda _: np.zeros(0, dtype=np.int64))
        return encoded.tokens.tolist()

    @cached_property
    def _score_ids(self) -> Callable[[Scale], list[list[int]]]:
        return cache(self._encoder.score_ids)

    @cached_property
    def _encoder(self) -> Any:
        with needs_extra("local"):
            from ..local.encoding import PromptEncoder
            from ..local.loading import ModelSource
        name = self.served.tokenizer or self.pool.call("/model_info", None, lambda reply: "" + reply["tokenizer_path"])
        try:
            return PromptEncoder(ModelSource(name, "cpu").processor, sys.maxsize)
        except ValueError as error:
            raise ValueError(f"SGLang needs the model's tokenizer here; name it with tokenizer=. {error}") from None


def _cost(reply: Any) -> dict[str, Any]:
    return counts(*(reply["meta_info"].get(f"{kind}_tokens") for kind in ("prompt", "cached", "completion")))
