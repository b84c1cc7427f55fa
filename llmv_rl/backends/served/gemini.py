"""Gemini on Vertex AI, the only place where it gives logprobs, and then only its likeliest tokens'."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...errors import VerifierError, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from ..check import trial_prompt
from ..per_process import PerProcess
from .dispatch import chains, dispatch, singly
from .keys import checked_key, checked_url
from .replies import (
    NO_LOGPROBS,
    NO_THINKING,
    Refused,
    Result,
    Withheld,
    counts,
    is_passing,
    parsing,
    ran_out_of_tokens,
    refusal,
    summary,
)
from .retrying import Busy, Retrier, check_limits
from .top_k import REPLY_TOKENS, TOP_K, after_thoughts, conversation, read_top_k, whole_analysis

with needs_extra("gemini"):
    from google import genai
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.genai import errors, types

    from .images import png


class GeminiBackend:
    """A backend, or the `analyst` of another, with gcloud's default credentials."""

    def __init__(
        self,
        model: str = "gemini-2.5-flash",
        *,
        project: str | None = None,
        location: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        thinking_budget: int | None = 0,
        timeout: float = 120.0,
        retries: int = 8,
        concurrency: int | None = None,
        max_error: float = 0.01,
    ) -> None:
        given: dict[str, Any] = dict(project=project, location=location, base_url=base_url, timeout=timeout)
        given |= dict(thinking_budget=thinking_budget, retries=retries, concurrency=concurrency, max_error=max_error)
        check_limits(timeout, retries, concurrency, max_error)
        given["base_url"] = given["base_url"] and checked_url(given["base_url"])
        self.model, self._key, self._options = model, checked_key(api_key), given
        self._concurrency = given["concurrency"] or 32
        self._client, self._retrying, self._gave_logprobs = (
            PerProcess(self._connected),
            Retrier(given["retries"]),
            False,
        )
        self.identity = json.dumps(["gemini", model, given["thinking_budget"], given["max_error"]])

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(GeminiBackend, **self._options), (self.model,)

    def connect(self) -> None:
        self._client()

    def check_scale(self, scale: Scale) -> None:
        self.read([trial_prompt(scale)], scale)

    def read(
        self, prompts: Sequence[Prompt], scale: Scale, finished: dict[int, Reading] | None = None
    ) -> list[Reading]:
        def read_one(index: int) -> Reading:
            def parse(reply: Any) -> Reading:
                candidate = _candidate(reply)
                result, cut_off = candidate.logprobs_result, ran_out_of_tokens(candidate.finish_reason)
                thoughts, answer = ("".join(_texts(candidate, thought)) for thought in (True, False))
                if not (result and result.chosen_candidates and result.top_candidates):
                    if cut_off and not answer:
                        raise Refused(f"{self.model} spent its reply on thinking; {NO_THINKING}; or {NO_LOGPROBS}")
                    if answer and not self._gave_logprobs:
                        raise Refused(f"{self.model} gives no logprobs, like all from Gemini 3 on; {NO_LOGPROBS}")
                    raise ValueError("it has no logprobs")
                self._gave_logprobs = True
                positions = [
                    # The wire format leaves out a number that is 0.
                    (chosen.token, [(each.token, each.log_probability or 0.0) for each in top.candidates])
                    for chosen, top in zip(result.chosen_candidates, result.top_candidates, strict=True)
                ]
                answered = after_thoughts(positions, thoughts, answer)
                return read_top_k(answered, prompts[index], scale, self._options["max_error"], **_cost(reply))

            return self._generate(prompts[index], parse, REPLY_TOKENS, 0, response_logprobs=True, logprobs=TOP_K)

        self.connect()
        return dispatch(chains(prompts), read_one, self._concurrency, finished)

    def analyse(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        seeds: Sequence[int],
        finished: dict[int, Analysis] | None = None,
    ) -> list[Analysis]:
        def parse(reply: Any) -> Analysis:
            candidate = _candidate(reply)
            texts = [*_texts(candidate, True), *_texts(candidate, False)]
            return whole_analysis(texts, ran_out_of_tokens(candidate.finish_reason), **_cost(reply))

        self.connect()
        write = lambda index: self._generate(prompts[index], parse, max_tokens, seeds[index])  # noqa: E731
        return dispatch(singly(prompts), write, self._concurrency, finished)

    def _connected(self) -> genai.Client:
        once = types.HttpRetryOptions(attempts=1)
        http = types.HttpOptions(
            base_url=self._options["base_url"], timeout=round(self._options["timeout"] * 1000), retry_options=once
        )
        project, location = self._options["project"], self._options["location"]
        try:
            return genai.Client(vertexai=True, project=project, location=location, api_key=self._key, http_options=http)
        except GoogleAuthError as error:
            raise VerifierError(f"Vertex AI needs `gcloud auth application-default login`: {error}") from None

    def _generate(self, prompt: Prompt, parse: Callable[[Any], Result], length: int, seed: int, **asked: Any) -> Result:
        contents: Any = [
            types.Content(role="user" if role == "user" else "model", parts=list(map(_part, pieces)))
            for role, pieces in conversation(prompt, for_a_score="logprobs" in asked)
        ]
        config = types.GenerateContentConfig(
            temperature=1.0,
            top_p=1.0,
            seed=seed,
            max_output_tokens=length,
            thinking_config=types.ThinkingConfig(thinking_budget=self._options["thinking_budget"]),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            **asked,
        )
        request = partial(self._client().models.generate_content, model=self.model, contents=contents, config=config)
        return self._retrying(partial(self._attempt, lambda: parse(request())))

    def _attempt(self, request: Callable[[], Result]) -> Result:
        keys = [*filter(None, [self._client()._api_client.api_key])]  # It may have come from the environment.
        try:
            with parsing(self.model, keys):
                return request()
        except VerifierError:
            raise
        except errors.APIError as error:
            if not is_passing(error.code, error.message):
                raise refusal(self.model, error.code, summary(error.message, keys)) from None
            headers = getattr(error.response, "headers", None)
            raise Busy(f"{self.model} failed ({summary(error, keys)})", headers) from None
        except Exception as error:  # The client may use any of several HTTP libraries.
            if isinstance(error, GoogleAuthError) and not isinstance(error, TransportError):
                raise Refused(f"Vertex AI has no valid credentials: {summary(error, keys)}") from None
            raise Busy(f"{self.model} failed ({summary(repr(error), keys)})") from None


def _candidate(reply: Any) -> Any:
    if not reply.candidates and reply.prompt_feedback and (reason := reply.prompt_feedback.block_reason):
        raise Withheld(f"Gemini gave no usable reply, as its filter blocked the prompt ({reason.name})")
    return reply.candidates[0]


def _texts(candidate: Any, thought: bool) -> list[str]:
    parts = (candidate.content and candidate.content.parts) or []
    return [part.text for part in parts if part.text and bool(part.thought) == thought]


def _part(piece: Any) -> types.Part:
    if isinstance(piece, str):
        return types.Part.from_text(text=piece)
    return types.Part.from_bytes(data=png(piece), mime_type="image/png")


def _cost(reply: Any) -> dict[str, Any]:
    usage = reply.usage_metadata or types.GenerateContentResponseUsageMetadata()
    output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return counts(usage.prompt_token_count, usage.cached_content_token_count, output)
