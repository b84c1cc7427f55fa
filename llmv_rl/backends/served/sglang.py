"""An SGLang server, which gives the logprob of any token by its id on its native route."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...errors import VerifierWarning, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading, Refused
from ..encoding import PromptEncoder
from ..template import asks_for_the_date
from .dispatch import locked_property
from .engine import PLAIN_SAMPLING, Engine, ServedModel, data_url, parse_version
from .pool import Pool
from .replies import Cost, Json, as_string, cut_prompt_error, ran_out_of_tokens, read_by_id, token_cost

T = TypeVar("T")

# From the first of these versions until the second, a score that shares a batch with an analysis may crash the server.
_FIRST_CRASHING_VERSION = (0, 5, 14)
_MENDED_VERSION = (0, 5, 23)
# The scheduler takes this many tokens fewer than the context.
_SPARE_TOKENS = 6


class _ServerInfo(NamedTuple):
    version: str | None
    longest_prompt: int | None


class SglangEngine(Engine):
    """The native route applies no chat template, so the model's tokenizer is loaded here, without its weights."""

    stored_name = "SglangEngine"

    def __init__(self, pool: Pool, model: ServedModel) -> None:
        super().__init__(pool, model)
        self._score_ids: dict[Scale, list[list[int]]] = {}
        self._first_use: str | None = None

    @property
    def pins_the_date(self) -> bool:
        return asks_for_the_date(self._processor)

    def weights(self) -> dict[str, Json]:
        # Its list of models shows only the name that it was given.
        return self.pool.survey("/model_info", lambda reply: [reply.get("model_path"), reply.get("weight_version")])

    def check_scale(self, scale: Scale) -> None:
        self._check_version("scores")
        self.score_ids(scale)

    def check_frames(self) -> None:
        if not self._encoder.template.image_placeholder:
            raise ValueError(f"{self.model.name} reads text only; score frames with a vision model such as Qwen3-VL")

    def count_tokens(self, prompt: Prompt) -> int:
        return len(self._text_ids(prompt))

    def score_ids(self, scale: Scale) -> list[list[int]]:
        if scale not in self._score_ids:
            self._score_ids[scale] = self._encoder.score_ids(scale)
        return self._score_ids[scale]

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        score_ids = self.score_ids(scale)
        wanted = [token for spellings in score_ids for token in spellings]

        def parse(reply: Json) -> Reading:
            logprobs = {token: logprob for logprob, token, _ in reply["meta_info"]["output_token_ids_logprobs"][0]}
            return read_by_id(logprobs, score_ids, scale, self.model.max_error, **_cost(reply))

        # -1 asks for none of the prompt's logprobs, which would bypass the prefix cache.
        options = {"return_logprob": True, "logprob_start_len": -1, "token_ids_logprob": wanted}
        return self._generate(prompt, options, {"max_new_tokens": 1}, parse)

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        self._check_version("analyses")

        def parse(reply: Json) -> Analysis:
            cut_off = ran_out_of_tokens(reply["meta_info"]["finish_reason"]["type"])
            return Analysis(as_string(reply["text"]), cut_off=cut_off, **_cost(reply))

        return self._generate(prompt, {}, {"max_new_tokens": max_tokens, "sampling_seed": seed}, parse)

    def _generate(
        self, prompt: Prompt, options: dict[str, Json], sampling: dict[str, Json], parse: Callable[[Json], T]
    ) -> T:
        ids = self._text_ids(prompt)
        inputs: dict[str, Json] = {"input_ids": ids}
        limit = self.context
        if prompt.frames:
            self.check_frames()
            inputs = {"text": self._encoder.render(prompt), "image_data": [data_url(frame) for frame in prompt.frames]}
            # Only the server knows how many tokens a frame takes, so a full context has to count as a cut.
            stated_limits = [server.longest_prompt for server in self._servers if server.longest_prompt]
            limit = min([limit - _SPARE_TOKENS, *stated_limits])

        def parse_unless_cut(reply: Json) -> T:
            tokens_read = reply["meta_info"].get("prompt_tokens") or len(ids)
            if tokens_read < len(ids) or tokens_read >= limit:  # --allow-auto-truncate says nothing else of it.
                raise cut_prompt_error(int(min(tokens_read, limit)))
            return parse(reply)

        body = {**inputs, **self.model.extra_body, **options, "sampling_params": PLAIN_SAMPLING | sampling}
        return self.pool.call("/generate", body, parse_unless_cut, prompt.group)

    def _check_version(self, use: str) -> None:
        """Let a version that crashes on mixed batches serve scores or analyses, but not both."""
        crashing = [server.version for server in self._servers if _may_crash(server.version)]
        if not crashing:
            return
        fault = f"SGLang {crashing[0]} may crash when a score shares a batch with an analysis; update it to 0.5.23"
        if self._first_use is None:
            self._first_use = use
            warnings.warn(fault, VerifierWarning, stacklevel=2)
        elif self._first_use != use:
            raise Refused(f"{fault}, or set reasoning_tokens=0")

    def _text_ids(self, prompt: Prompt) -> list[int]:
        return self._encoder.encode([prompt])[0].tokens.tolist()

    @locked_property
    def _servers(self) -> list[_ServerInfo]:
        def parse(reply: Json) -> _ServerInfo:
            return _ServerInfo(reply.get("version"), reply.get("max_req_input_len"))

        answers = self.pool.survey("/server_info", parse) or self.pool.survey("/get_server_info", parse)
        return list(answers.values())

    @locked_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._processor, sys.maxsize)

    @locked_property
    def _processor(self) -> Any:
        with needs_extra("local"):
            from ..local.loading import ModelSource
        name = self.model.tokenizer
        if not name:
            name = self.pool.call("/model_info", None, lambda reply: as_string(reply["tokenizer_path"]))
        try:
            return ModelSource(name, "cpu").processor
        except ValueError as error:
            raise ValueError(f"SGLang needs the model's tokenizer here; name it with tokenizer=. {error}") from None


def _may_crash(version: str | None) -> bool:
    number = parse_version(version)
    return number is not None and _FIRST_CRASHING_VERSION <= number < _MENDED_VERSION


def _cost(reply: Json) -> Cost:
    counts = reply["meta_info"]
    return token_cost(counts.get("prompt_tokens"), counts.get("cached_tokens"), counts.get("completion_tokens"))
