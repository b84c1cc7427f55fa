"""Score probabilities from an OpenAI-compatible server, by the most exact read that its engine has."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ...errors import VerifierError, VerifierWarning, check_choice, check_count, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from ..fitting import fit
from .dispatch import chains, dispatch, singly
from .options import ENGINES, check_limits, checked_key, server_urls
from .replies import Refused, UnusableReply
from .trial import trial_prompt

with needs_extra("server"):
    from .chat_api import ChatApiEngine
    from .engine import Engine, Served
    from .llama_cpp import LlamaCppEngine
    from .pool import Pool
    from .sglang import SglangEngine
    from .vllm import VllmEngine

RETRIES_AT_START = 4
KEY_VARIABLES = ("LLMV_API_KEY", "OPENAI_API_KEY")
_BY_OWNER: dict[str, type[Engine]] = {"vllm": VllmEngine, "sglang": SglangEngine, "llamacpp": LlamaCppEngine}


class ServerBackend:
    """A backend, or the `analyst` of another. Nothing is sent until it is first used.

    Args:
        base_url: the server's address, or several of replicas with the same model.
        model: its name there; it may be left out if the server has only one.
        api_key: by default the first of `key_variables` that is set. A pickle leaves it out and reads those.
        key_variables: by default `LLMV_API_KEY`, then `OPENAI_API_KEY`.
        engine: "vllm", "sglang", "llamacpp", or "openai" for top-k logprobs; "auto" asks the server.
        timeout: seconds for one request.
        retries: of one request, after waits that double from 0.5 s to 8 s, and for ten minutes at most.
        concurrency: requests open at once on each replica; by default 32, or llama.cpp's slots.
        max_error: with top-k logprobs, raise if the unseen ones could move a score by more.
        max_prompt_tokens: shorten prompts with more text than this. Without it, one past the context raises.
        tokenizer: for SGLang, a Hub id or folder, if the server's own path means nothing here.
        extra_body: more fields for each request, such as one that turns an API's thinking off.
    """

    def __init__(
        self,
        base_url: str | Sequence[str],
        model: str | None = None,
        *,
        api_key: str | None = None,
        key_variables: Sequence[str] = KEY_VARIABLES,
        engine: str = "auto",
        timeout: float = 120.0,
        retries: int = 8,
        concurrency: int | None = None,
        max_error: float = 0.01,
        max_prompt_tokens: int | None = None,
        tokenizer: str | None = None,
        extra_body: dict[str, Any] | None = None,
    ) -> None:
        check_choice("engine", engine, ENGINES)
        check_limits(timeout, retries, concurrency, max_error)
        check_count("max_prompt_tokens", 1 if max_prompt_tokens is None else max_prompt_tokens)
        self.urls, self.model, self._engine_name = server_urls(base_url), model, engine
        self._timeout, self._retries, self._concurrency = timeout, retries, concurrency
        self._max_prompt_tokens = max_prompt_tokens
        self._reading: dict[str, Any] = {"max_error": max_error, "tokenizer": tokenizer, "extra_body": extra_body or {}}
        self._key_variables = key_variables
        self._key = checked_key(api_key or next(filter(None, map(os.environ.get, key_variables)), None))

    def __reduce__(self) -> tuple[Any, ...]:
        limits = {"timeout": self._timeout, "retries": self._retries, "concurrency": self._concurrency}
        options = {"engine": self._engine_name, "max_prompt_tokens": self._max_prompt_tokens, **limits, **self._reading}
        return partial(ServerBackend, **options, key_variables=self._key_variables), (self.urls, self.model)

    @cached_property
    def engine(self) -> Engine:
        cards, failures = {}, []
        for url in self.urls:
            try:
                cards[url] = self._card(Pool([url], self._key, self._timeout, min(self._retries, RETRIES_AT_START)))
            except Refused:
                raise
            except VerifierError as error:
                failures.append(str(error))
        if not cards:
            raise VerifierError("; ".join(failures))
        for failure in failures:
            warnings.warn(f"a replica is left out: {failure}", VerifierWarning, stacklevel=2)
        card, *others = cards.values()
        if any(_described(other) != _described(card) for other in others):
            raise VerifierError(
                f"the replicas differ in their model or engine: {list(map(_described, cards.values()))}"
            )
        kind = _BY_OWNER.get(card.get("owned_by", "") if self._engine_name == "auto" else self._engine_name)
        pool = Pool(list(cards), self._key, self._timeout, self._retries)
        return (kind or ChatApiEngine)(Served(pool, self.model or card["id"], card, **self._reading))

    @cached_property
    def identity(self) -> str:
        engine = self.engine
        # An API says nothing of its weights, so there the address has to stand for them.
        where = sorted(self.urls) if isinstance(engine, ChatApiEngine) else None
        settings = [type(engine).__name__, where, self._max_prompt_tokens, self._reading]
        return json.dumps([_described(engine.served.card), *settings], sort_keys=True)

    def connect(self) -> None:
        self.engine  # noqa: B018

    def check_scale(self, scale: Scale) -> None:
        """Read one score, which fails unless the server honours all that is asked of it."""
        engine = self.engine
        try:
            engine.check_scale(scale)
            engine.read(trial_prompt(scale), scale)
        except (UnusableReply, Refused) as error:
            if isinstance(engine, ChatApiEngine) or "API key" in str(error):
                raise
            raise VerifierError(
                f"the server does not offer its engine's exact read: {error}. Update it and reach it directly, "
                "or settle for top-k logprobs with engine='openai'"
            ) from None

    def check_frames(self) -> None:
        self.engine.check_frames()

    def read(self, prompts: Sequence[Prompt], scale: Scale) -> list[Reading]:
        engine = self.engine
        engine.check_scale(scale)

        def read_one(index: int) -> Reading:
            fitted = self._fitted(prompts[index], 0)
            return replace(engine.read(fitted, scale), shortened=fitted is not prompts[index])

        return dispatch(chains(prompts), read_one, self._open_requests)

    def analyse(self, prompts: Sequence[Prompt], max_tokens: int, seeds: Sequence[int]) -> list[Analysis]:
        engine = self.engine
        return dispatch(
            singly(prompts),
            lambda index: engine.analyse(self._fitted(prompts[index], max_tokens), max_tokens, seeds[index]),
            self._open_requests,
        )

    @cached_property
    def _open_requests(self) -> int:
        return self.engine.pool.limit(self._concurrency or self.engine.concurrency)

    def _fitted(self, prompt: Prompt, reserved: int) -> Prompt:
        if self._max_prompt_tokens is None:
            return prompt
        return fit(prompt, self._max_prompt_tokens - reserved, self.engine.count_tokens)

    def _card(self, pool: Pool) -> dict[str, Any]:
        try:
            cards = pool.call("models", None, lambda reply: [{**card, "id": "" + card["id"]} for card in reply["data"]])
        except (Refused, UnusableReply) as error:
            # Not every API lists its models. There, the first real request checks the name and the key.
            if self.model is None or "HTTP 401" in str(error):
                raise
            return {"id": self.model}
        for card in cards:
            if self.model in (card["id"], *(card.get("aliases") or [])) or (self.model is None and len(cards) == 1):
                return card
        if self.model and (self._engine_name == "openai" or not cards):
            return {"id": self.model}
        raise Refused(f"the server has no model {self.model!r}; it has {[card['id'] for card in cards[:20]]}")


def _described(card: dict[str, Any]) -> dict[str, Any]:
    """What a server says of its weights, less what may change when it restarts."""
    sizes = {name: value for name, value in (card.get("meta") or {}).items() if name != "n_ctx"}
    return {name: card.get(name) for name in ("id", "root", "owned_by")} | sizes
