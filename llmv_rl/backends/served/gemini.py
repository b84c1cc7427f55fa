"""Gemini on Vertex AI, the only place where it gives logprobs, and then only its likeliest tokens'."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from ...errors import VerifierError, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from .dispatch import chains, dispatch, singly
from .options import check_limits, checked_key, checked_url
from .replies import Refused, Result, counts, is_passing, parsing, refusal, summary
from .retrying import Busy, with_retries
from .top_k import REPLY_TOKENS, TOP_K, conversation, read_top_k, whole_analysis
from .trial import trial_prompt

with needs_extra("gemini"):
    from google import genai
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.genai import errors, types

    from .images import png


class GeminiBackend:
    """A backend, or the `analyst` of another. The limits are those of `ServerBackend`.

    Args:
        project, location, api_key: as `genai.Client` takes them; by default from the environment, with gcloud's
            application default credentials. A pickle leaves the key out.
        base_url: a gateway in front of Vertex AI.
        thinking_budget: 0 turns thinking off, so that the score is the first token. `None` leaves it to the
            model, which suits only an analyst.
    """

    def __init__(
        self,
        model: str = "gemini-2.5-flash",
        *,
        project: str | None = None,
        location: str | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
        thinking_budget: int | None = 0,
        timeout: float = 120.0,
        retries: int = 8,
        concurrency: int | None = None,
        max_error: float = 0.01,
    ) -> None:
        check_limits(timeout, retries, concurrency, max_error)
        self.model, self._key = model, checked_key(api_key)
        self._place: dict[str, Any] = {
            "project": project,
            "location": location,
            "base_url": base_url and checked_url(base_url),
        }
        self._thinking_budget, self._max_error = thinking_budget, max_error
        self._timeout, self._retries, self._concurrency = timeout, retries, concurrency or 32
        self.identity = json.dumps(["gemini", model, thinking_budget, max_error])

    def __reduce__(self) -> tuple[Any, ...]:
        limits = {"timeout": self._timeout, "retries": self._retries, "concurrency": self._concurrency}
        options: dict[str, Any] = {"thinking_budget": self._thinking_budget, "max_error": self._max_error, **limits}
        return partial(GeminiBackend, **options, **self._place), (self.model,)

    def connect(self) -> None:
        self._client  # noqa: B018

    def check_scale(self, scale: Scale) -> None:
        self.read([trial_prompt(scale)], scale)

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        def read_one(index: int) -> Reading:
            def parse(reply: Any) -> Reading:
                result = reply.candidates[0].logprobs_result
                positions = [
                    # The wire format leaves out a number that is 0.
                    (chosen.token, [(each.token, each.log_probability or 0.0) for each in top.candidates])
                    for chosen, top in zip(result.chosen_candidates, result.top_candidates, strict=True)
                ]
                return read_top_k(positions, prompts[index], scale, self._max_error, **_cost(reply))

            return self._generate(prompts[index], parse, REPLY_TOKENS, 0, response_logprobs=True, logprobs=TOP_K)

        self.connect()
        return dispatch(chains(prompts), read_one, self._concurrency)

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        def parse(reply: Any) -> Analysis:
            candidate = reply.candidates[0]
            texts = [part.text for part in (candidate.content and candidate.content.parts) or []]
            return whole_analysis(texts, candidate.finish_reason == types.FinishReason.MAX_TOKENS, **_cost(reply))

        self.connect()
        write = lambda index: self._generate(prompts[index], parse, max_tokens, seeds[index])  # noqa: E731
        return dispatch(singly(prompts), write, self._concurrency)

    @cached_property
    def _client(self) -> genai.Client:
        once = types.HttpRetryOptions(attempts=1)
        http = types.HttpOptions(
            base_url=self._place["base_url"], timeout=round(self._timeout * 1000), retry_options=once
        )
        project, location = self._place["project"], self._place["location"]
        try:
            return genai.Client(vertexai=True, project=project, location=location, api_key=self._key, http_options=http)
        except GoogleAuthError as error:
            raise VerifierError(f"Vertex AI needs `gcloud auth application-default login`: {error}") from None

    def _generate(self, prompt: Prompt, parse: Callable[[Any], Result], length: int, seed: int, **asked: Any) -> Result:
        contents: Any = [
            types.Content(role="user" if role == "user" else "model", parts=list(map(_part, pieces)))
            for role, pieces in conversation(prompt)
        ]
        config = types.GenerateContentConfig(
            temperature=1.0,
            top_p=1.0,
            seed=seed,
            max_output_tokens=length,
            thinking_config=types.ThinkingConfig(thinking_budget=self._thinking_budget),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
            **asked,
        )
        request = partial(self._client.models.generate_content, model=self.model, contents=contents, config=config)
        return with_retries(partial(self._attempt, lambda: parse(request())), self._retries)

    def _attempt(self, request: Callable[[], Result]) -> Result:
        key = self._client._api_client.api_key  # It may have come from the environment.
        try:
            with parsing(self.model, key):
                return request()
        except VerifierError:
            raise
        except errors.APIError as error:
            if not is_passing(error.code):
                raise refusal(self.model, error.code, summary(error.message, key)) from None
            headers = getattr(error.response, "headers", None)
            raise Busy(f"{self.model} failed ({summary(error, key)})", headers) from None
        except Exception as error:  # The client may use any of several HTTP libraries.
            if isinstance(error, GoogleAuthError) and not isinstance(error, TransportError):
                raise Refused(f"Vertex AI has no valid credentials: {summary(error, key)}") from None
            raise Busy(f"{self.model} failed ({summary(repr(error), key)})") from None


def _part(piece: Any) -> types.Part:
    if isinstance(piece, str):
        return types.Part.from_text(text=piece)
    return types.Part.from_bytes(data=png(piece), mime_type="image/png")


def _cost(reply: Any) -> dict[str, Any]:
    usage = reply.usage_metadata or types.GenerateContentResponseUsageMetadata()
    output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return counts(usage.prompt_token_count, usage.cached_content_token_count, output)
