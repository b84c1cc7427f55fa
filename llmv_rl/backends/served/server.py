"""Score probabilities from an OpenAI-compatible server, by the most exact read that its engine has."""

import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import VerifierError, VerifierWarning, check_choice, check_count, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading
from ..check import trial_prompt
from ..dates import PINNED_MARK
from ..fitting import fit
from ..per_process import once
from . import ENGINES
from .dispatch import chains, dispatch, singly
from .keys import checked_key, keys_in, server_urls, with_keys, without_keys
from .listing import Card, card_of, cards_of, described, lasting
from .replies import Refused, UnusableReply
from .retrying import check_limits

with needs_extra("server"):
    from .chat_api import ChatApiEngine
    from .engine import Engine, Served
    from .llama_cpp import LlamaCppEngine
    from .pool import Pool
    from .sglang import SglangEngine
    from .vllm import VllmEngine

RETRIES_AT_START = 4
_DAY_SECONDS = 86_400
_BY_OWNER: dict[str, type[Engine]] = {"vllm": VllmEngine, "sglang": SglangEngine, "llamacpp": LlamaCppEngine}


class ServerBackend:
    """A backend, or the `analyst` of another. Nothing is sent until it is first used.

    Args:
        base_url: the server's address, or several of replicas with the same model.
        model: its name there; it may be left out if the server has only one.
    """

    def __init__(
        self,
        base_url: str | Sequence[str],
        model: str | None = None,
        *,
        engine: str = "auto",
        api_key: str | None = None,
        key_variables: Sequence[str] = ("LLMV_API_KEY", "OPENAI_API_KEY"),
        timeout: float = 120.0,
        retries: int = 8,
        concurrency: int | None = None,
        max_error: float = 0.01,
        max_prompt_tokens: int | None = None,
        tokenizer: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        given: dict[str, Any] = dict(engine=engine, key_variables=key_variables, timeout=timeout, retries=retries)
        given |= dict(concurrency=concurrency, max_error=max_error, max_prompt_tokens=max_prompt_tokens)
        given |= dict(tokenizer=tokenizer, extra_body=extra_body)
        if max_prompt_tokens is not None:
            check_count("max_prompt_tokens", max_prompt_tokens)
        check_choice("engine", given["engine"], ENGINES)
        check_limits(timeout, retries, concurrency, max_error)
        self.urls, self.model, self._options = server_urls(base_url), model, given
        if not isinstance(given["extra_body"] or {}, Mapping):
            raise ValueError("extra_body must be a dictionary of fields")
        self._extra_body = with_keys({"extra_body": given["extra_body"] or {}})["extra_body"]
        stored_key = next(filter(None, map(os.environ.get, given["key_variables"])), None)
        self._key = checked_key(api_key or stored_key)
        self._doors = [self._pool([url], min(given["retries"], RETRIES_AT_START)) for url in self.urls]
        # What each replica last said of its model and of its weights.
        self._cards: dict[str, Card] = {}
        self._weights: dict[str, Any] = {}
        self._edition: str | None = None
        self._is_listed = False

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._options | {"extra_body": without_keys(self._options["extra_body"])}
        return partial(ServerBackend, **options), (self.urls, self.model)

    @once
    def engine(self) -> Engine:
        cards, name = self._reach(), self._options["engine"]
        card, *others = cards.values()
        if any(described(other) != described(card) for other in others):
            raise VerifierError(f"the replicas differ in their model or engine: {list(map(described, cards.values()))}")
        kind = _BY_OWNER.get(card.get("owned_by", "") if name == "auto" else name)
        # SGLang lists an adapter as a model, but answers with the base model unless it is named in this way.
        is_adapter = card.get("parent") and "sglang" in (name, card.get("owned_by"))
        extra_body = ({"lora_path": card["id"]} if is_adapter else {}) | self._extra_body
        self._cards, pool = cards, self._pool(list(cards), self._options["retries"])
        reading = self._options["max_error"], self._options["tokenizer"], extra_body
        return (kind or ChatApiEngine)(Served(pool, self.model or card["id"], card, *reading))

    @once
    def identity(self) -> str:
        engine, served = self.engine, self.engine.served
        # An API says nothing of its weights, so there the address has to stand for them.
        where = sorted(self.urls) if isinstance(engine, ChatApiEngine) else None
        extra_body = without_keys(served.extra_body)
        reading = {"max_error": served.max_error, "tokenizer": served.tokenizer, "extra_body": extra_body}
        settings = [type(engine).__name__, where, self._options["max_prompt_tokens"], reading]
        with self._exact_read():
            mark = PINNED_MARK if engine.pins_the_date else ""
        return json.dumps([described(served.card), *settings], sort_keys=True) + mark

    def weights_version(self) -> str:
        engine = self.engine
        if self._is_listed:
            self._cards = self._cards | self._listed_now()
        self._weights = self._weights | engine.weights()
        said = [[lasting(card, self._dates_its_weights), self._weights.get(url)] for url, card in self._cards.items()]
        edition = json.dumps(sorted({json.dumps(each, sort_keys=True) for each in said}))
        swapped = any(described(card) != described(engine.served.card) for card in self._cards.values())
        earlier, self._edition = self._edition, edition
        if swapped or earlier not in (None, edition):
            for name in ("engine", "identity", "_open_requests"):  # The tokenizer and the template may be new too.
                vars(self).pop(name, None)
            warnings.warn(f"the server now has other weights for {engine.served.model}", VerifierWarning, stacklevel=2)
        return edition

    def connect(self) -> None:
        self.engine  # noqa: B018

    def check_scale(self, scale: Scale) -> None:
        """Read one score, which fails unless the server honours all that is asked of it."""
        with self._exact_read():
            self.engine.check_scale(scale)
            self.engine.read(trial_prompt(scale), scale)

    def check_frames(self) -> None:
        self.engine.check_frames()

    def read(
        self, prompts: Sequence[Prompt], scale: Scale, finished: dict[int, Reading] | None = None
    ) -> list[Reading]:
        engine = self.engine
        engine.check_scale(scale)

        def read_one(index: int) -> Reading:
            fitted = self._fitted(prompts[index], 0)
            return replace(engine.read(fitted, scale), shortened=fitted is not prompts[index])

        return dispatch(chains(prompts), read_one, self._open_requests, finished)

    def analyse(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        seeds: Sequence[int],
        finished: dict[int, Analysis] | None = None,
    ) -> list[Analysis]:
        engine = self.engine
        return dispatch(
            singly(prompts),
            lambda index: engine.analyse(self._fitted(prompts[index], max_tokens), max_tokens, seeds[index]),
            self._open_requests,
            finished,
        )

    @once
    def _open_requests(self) -> int:
        return self.engine.pool.limit(self._options["concurrency"] or self.engine.concurrency)

    def _fitted(self, prompt: Prompt, reserved: int) -> Prompt:
        limit = self._options["max_prompt_tokens"]
        return prompt if limit is None else fit(prompt, limit - reserved, self.engine.count_tokens)

    @contextmanager
    def _exact_read(self) -> Iterator[None]:
        engine = self.engine
        try:
            yield
        except (UnusableReply, Refused) as error:
            if isinstance(engine, ChatApiEngine) or "API key" in str(error):
                raise
            raise VerifierError(
                f"the server does not offer its engine's exact read: {error}. Update it and reach it directly, "
                "or settle for top-k logprobs with engine='openai'"
            ) from None

    def _pool(self, urls: Sequence[str], retries: int) -> Pool:
        return Pool(urls, self._key, self._options["timeout"], retries, list(keys_in(self._extra_body).values()))

    def _reach(self) -> dict[str, Card]:
        """The model's card on each replica that has it."""
        listed, unlisted, failures = {}, {}, {}
        for url, door in zip(self.urls, self._doors, strict=True):
            try:
                cards = door.call("models", None, cards_of)
            except VerifierError as error:
                failures[url] = error
                # Not every API lists its models. There, the first real request checks the name and the key.
                if self.model and isinstance(error, Refused | UnusableReply) and "HTTP 401" not in str(error):
                    unlisted[url] = {"id": self.model}
                continue
            try:
                listed[url] = card_of(self.model, cards)
            except Refused as error:
                failures[url] = Refused(f"{url}: {error}")
                if self.model and (self._options["engine"] == "openai" or not cards):
                    unlisted[url] = {"id": self.model}
        if not (found := listed or unlisted):
            raise VerifierError("; ".join(map(str, failures.values())))
        for url in (each for each in failures if each not in found):
            warnings.warn(f"a replica is left out: {failures[url]}", VerifierWarning, stacklevel=2)
        self._is_listed = bool(listed)
        return found

    def _listed_now(self) -> dict[str, Card]:
        served = self.engine.served
        return served.pool.survey("models", lambda reply: card_of(served.model, cards_of(reply)))

    @once
    def _dates_its_weights(self) -> bool:
        """Ollama's `created` is when the weights were made. The engines', and some gateways', is just the time."""
        card = self.engine.served.card
        if not isinstance(self.engine, ChatApiEngine) or card.get("owned_by") in _BY_OWNER:
            return False
        if not isinstance(created := card.get("created"), int | float) or abs(created - time.time()) > _DAY_SECONDS:
            return True
        before = self._listed_now()
        time.sleep(1.1)
        return all(
            each.get("created") == before.get(url, {}).get("created") for url, each in self._listed_now().items()
        )
