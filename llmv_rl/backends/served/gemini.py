"""Gemini on Vertex AI, the only place where it gives logprobs, and then only its likeliest tokens'."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ...errors import VerifierError, needs_extra
from ...scale import Scale
from ...trajectory import Frame
from ..base import Analysis, Prompt, Reading, Refused
from ..check import sample_prompt
from .dispatch import PerProcess, chains_by_stem, dispatch, unchained
from .keys import checked_key, checked_url, is_vertex_ai, key_for, variables_for_a_copy
from .replies import (
    NO_LOGPROBS_ADVICE,
    NO_THINKING_ADVICE,
    Cost,
    FilteredReply,
    Json,
    TransientError,
    http_fault,
    parsing,
    ran_out_of_tokens,
    redact,
    token_cost,
)
from .top_k import REPLY_TOKENS, TOP_K, Message, after_thoughts, conversation, read_top_k, whole_analysis

with needs_extra("gemini"):
    from google import genai
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.genai import errors, types

    from .engine import DEFAULT_CONCURRENCY, DEFAULT_MAX_ERROR, png
    from .retrying import Retrier, check_limits

T = TypeVar("T")

# Given no key at all, Google's client would look for the machine's credentials, and send those.
_NO_KEY = "no-api-key"


class GeminiBackend:
    """A backend, or the `analyst` of another. The machine's Google credentials go only to Vertex AI's own hosts.

    Args:
        project, location: as `genai.Client` takes them; by default from the environment.
        base_url: a gateway in front of Vertex AI; by default `GOOGLE_VERTEX_BASE_URL`.
        api_key: a key to use in the place of Google's credentials. A pickle leaves it out.
        key_variables: without `api_key`, the first of these that is set has a gateway's key.
        thinking_budget: `None` leaves it to the model, which suits only an analyst.
        timeout, retries, concurrency, max_error: as for `ServerBackend`.
    """

    def __init__(
        self,
        model: str = "gemini-2.5-flash",
        *,
        project: str | None = None,
        location: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        key_variables: Sequence[str] = ("LLMV_API_KEY",),
        thinking_budget: int | None = 0,
        timeout: float = 120.0,
        retries: int = 8,
        concurrency: int | None = None,
        max_error: float = DEFAULT_MAX_ERROR,
    ) -> None:
        check_limits(timeout, retries, concurrency, max_error)
        self.model = model
        self.identity = json.dumps(["gemini", model, thinking_budget, max_error])
        self._thinking_budget = thinking_budget
        self._concurrency = concurrency or DEFAULT_CONCURRENCY
        self._max_error = max_error
        self._retrier = Retrier(retries)
        self._gave_logprobs = False

        http = types.HttpOptions(timeout=round(timeout * 1000), retry_options=types.HttpRetryOptions(attempts=1))
        key = checked_key(api_key)
        if address := base_url or os.environ.get("GOOGLE_VERTEX_BASE_URL"):
            http.base_url = checked_url(address)
            if not is_vertex_ai(http.base_url):
                key = key_for(http.base_url, key, key_variables) or _NO_KEY
                http.client_args = {"follow_redirects": False}  # The key's header would follow to any host.
        self._client = PerProcess(partial(_connect, project, location, key, http))
        self._make_a_copy = partial(
            GeminiBackend,
            model,
            project=project,
            location=location,
            base_url=base_url,
            key_variables=variables_for_a_copy(api_key, key_variables),
            thinking_budget=thinking_budget,
            timeout=timeout,
            retries=retries,
            concurrency=concurrency,
            max_error=max_error,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make_a_copy, ()

    def connect(self) -> None:
        self._client()

    def check_scale(self, scale: Scale) -> None:
        self.read([sample_prompt(scale)], scale)

    def read(
        self, prompts: Sequence[Prompt], scale: Scale, finished: dict[int, Reading] | None = None
    ) -> list[Reading]:
        config = self._config(REPLY_TOKENS, seed=0)
        config.response_logprobs = True
        config.logprobs = TOP_K

        def read_one(index: int) -> Reading:
            parse = partial(self._parse_reading, prompts[index], scale)
            return self._generate(conversation(prompts[index], for_a_score=True), config, parse)

        self.connect()
        return dispatch(chains_by_stem(prompts), read_one, self._concurrency, finished)

    def analyse(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        seeds: Sequence[int],
        finished: dict[int, Analysis] | None = None,
    ) -> list[Analysis]:
        def analyse_one(index: int) -> Analysis:
            config = self._config(max_tokens, seeds[index])
            return self._generate(conversation(prompts[index], for_a_score=False), config, _parse_analysis)

        self.connect()
        return dispatch(unchained(prompts), analyse_one, self._concurrency, finished)

    def _config(self, max_tokens: int, seed: int) -> types.GenerateContentConfig:
        return types.GenerateContentConfig(
            temperature=1.0,
            top_p=1.0,
            seed=seed,
            max_output_tokens=max_tokens,
            thinking_config=types.ThinkingConfig(thinking_budget=self._thinking_budget),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )

    def _parse_reading(self, prompt: Prompt, scale: Scale, reply: Json) -> Reading:
        candidate = _candidate(reply)
        cut_off = ran_out_of_tokens(candidate.finish_reason)
        thoughts = "".join(_texts(candidate, thought=True))
        answer = "".join(_texts(candidate, thought=False))
        logprobs = candidate.logprobs_result
        if not (logprobs and logprobs.chosen_candidates and logprobs.top_candidates):
            if cut_off and not answer:
                raise Refused(
                    f"{self.model} spent its reply on thinking; {NO_THINKING_ADVICE}; or {NO_LOGPROBS_ADVICE}"
                )
            if answer and not self._gave_logprobs:
                raise Refused(f"{self.model} gives no logprobs, like all from Gemini 3 on; {NO_LOGPROBS_ADVICE}")
            raise ValueError("it has no logprobs")
        self._gave_logprobs = True
        positions = [
            # The wire format leaves out a number that is 0.
            (chosen.token, [(top.token, top.log_probability or 0.0) for top in likeliest.candidates])
            for chosen, likeliest in zip(logprobs.chosen_candidates, logprobs.top_candidates, strict=True)
        ]
        return read_top_k(after_thoughts(positions, thoughts, answer), prompt, scale, self._max_error, **_cost(reply))

    def _generate(
        self, messages: Sequence[Message], config: types.GenerateContentConfig, parse: Callable[[Json], T]
    ) -> T:
        contents: Any = [
            types.Content(role="user" if role == "user" else "model", parts=[_part(piece) for piece in pieces])
            for role, pieces in messages
        ]
        client = self._client()
        key = client._api_client.api_key  # It may have come from the environment.
        secrets = [key] if key else []

        def request() -> T:
            try:
                with parsing(self.model, secrets):
                    return parse(client.models.generate_content(model=self.model, contents=contents, config=config))
            except VerifierError:
                raise
            except errors.APIError as error:
                headers = getattr(error.response, "headers", {})
                raise http_fault(self.model, error.code, redact(error.message, secrets), headers) from None
            except Exception as error:  # The client may use any of several HTTP libraries.
                if isinstance(error, GoogleAuthError) and not isinstance(error, TransportError):
                    raise Refused(f"Vertex AI has no valid credentials: {redact(error, secrets)}") from None
                raise TransientError(f"{self.model} failed ({redact(repr(error), secrets)})") from None

        return self._retrier(request)


def _connect(project: str | None, location: str | None, key: str | None, http: types.HttpOptions) -> genai.Client:
    try:
        return genai.Client(vertexai=True, project=project, location=location, api_key=key, http_options=http)
    except GoogleAuthError as error:
        raise VerifierError(f"Vertex AI needs `gcloud auth application-default login`: {error}") from None


def _parse_analysis(reply: Json) -> Analysis:
    candidate = _candidate(reply)
    texts = [*_texts(candidate, thought=True), *_texts(candidate, thought=False)]
    return whole_analysis(texts, ran_out_of_tokens(candidate.finish_reason), **_cost(reply))


def _candidate(reply: Json) -> Json:
    if not reply.candidates and reply.prompt_feedback and (reason := reply.prompt_feedback.block_reason):
        raise FilteredReply(f"Gemini gave no usable reply, as its filter blocked the prompt ({reason.name})")
    return reply.candidates[0]


def _texts(candidate: Json, thought: bool) -> list[str]:
    parts = (candidate.content and candidate.content.parts) or []
    return [part.text for part in parts if part.text and bool(part.thought) == thought]


def _part(piece: str | Frame) -> types.Part:
    if isinstance(piece, str):
        return types.Part.from_text(text=piece)
    return types.Part.from_bytes(data=png(piece), mime_type="image/png")


def _cost(reply: Json) -> Cost:
    usage = reply.usage_metadata or types.GenerateContentResponseUsageMetadata()
    output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return token_cost(usage.prompt_token_count, usage.cached_content_token_count, output)
