"""Score probabilities from an OpenAI-compatible server, by the most exact read that its engine has."""

import json
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import VerifierError, VerifierWarning, check_choice, check_count, needs_extra
from ...scale import Scale
from ..base import Analysis, Prompt, Reading, Refused
from ..check import sample_prompt
from ..encoding import fit
from ..template import PINNED_DATE_SUFFIX
from . import ENGINES
from .dispatch import chains_by_stem, dispatch, locked_property, unchained
from .keys import key_for, keys_in, server_urls, variables_for_a_copy, with_keys, without_keys
from .replies import Json, UnusableReply, as_string

with needs_extra("server"):
    from .chat_api import ChatApiEngine
    from .engine import DEFAULT_MAX_ERROR, Engine, ModelCard, ServedModel
    from .llama_cpp import LlamaCppEngine
    from .pool import Pool, Replica
    from .retrying import check_limits
    from .sglang import SglangEngine
    from .vllm import VllmEngine

RETRIES_AT_START = 4

_EXACT_ENGINES: dict[str, type[Engine]] = {"vllm": VllmEngine, "sglang": SglangEngine, "llamacpp": LlamaCppEngine}
_DAY_SECONDS = 86_400
# These fields of a model's card may change while its weights stay.
_INCIDENTAL_FIELDS = {
    *("object", "permission", "aliases", "tags", "status", "state", "loaded", "active", "running", "description"),
    *("max_model_len", "n_ctx", "context_length", "context_window", "loaded_context_length", "expires_at"),
    *("pricing", "top_provider", "per_request_limits", "supported_parameters", "default_parameters", "benchmarks"),
}


class ServerBackend:
    """A backend, or the `analyst` of another. Nothing is sent until it is first used.

    Args:
        base_url: the server's address, or several of replicas with the same model.
        model: its name there; it may be left out if the server has only one.
        engine: "auto" asks the server. "vllm", "sglang" and "llamacpp" name it, and "openai" reads top-k logprobs.
        api_key: sent to every replica. A pickle leaves it out.
        key_variables: without `api_key`, the first of these that is set has the key.
            `OPENAI_API_KEY` counts only for OpenAI's own host.
        timeout: the seconds that one request may take.
        retries: how often a request is sent again, after waits that double from 0.5 to 8 seconds.
        concurrency: the most open requests on each replica; by default 32, or llama.cpp's slots.
        max_error: a score raises if the logprobs that the server does not show could move it by more.
        max_prompt_tokens: longer prompts are shortened. Without it, a prompt past the server's context raises.
        tokenizer: the model's tokenizer, for an SGLang server whose own path means nothing on this machine.
        extra_body: more fields for each request.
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
        max_error: float = DEFAULT_MAX_ERROR,
        max_prompt_tokens: int | None = None,
        tokenizer: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("engine", engine, ENGINES)
        check_limits(timeout, retries, concurrency, max_error)
        if max_prompt_tokens is not None:
            check_count("max_prompt_tokens", max_prompt_tokens)
        if not isinstance(extra_body or {}, Mapping):
            raise ValueError("extra_body must be a dictionary of fields")
        self.urls = server_urls(base_url)
        self.model = model
        self._engine_name = engine
        self._retries = retries
        self._concurrency = concurrency
        self._max_error = max_error
        self._max_prompt_tokens = max_prompt_tokens
        self._tokenizer = tokenizer
        self._extra_body = with_keys({"extra_body": extra_body or {}})["extra_body"]

        keys = {url: key_for(url, api_key, key_variables) for url in self.urls}
        secrets = {key for key in [*keys.values(), *keys_in(self._extra_body).values()] if key}
        self._replicas = {url: Replica(url, key, timeout, secrets) for url, key in keys.items()}
        self._make_a_copy = partial(
            ServerBackend,
            self.urls,
            model,
            engine=engine,
            key_variables=variables_for_a_copy(api_key, key_variables),
            timeout=timeout,
            retries=retries,
            concurrency=concurrency,
            max_error=max_error,
            max_prompt_tokens=max_prompt_tokens,
            tokenizer=tokenizer,
            extra_body=without_keys(extra_body or {}),
        )

        # What each replica last said of its model and of its weights.
        self._cards: dict[str, ModelCard] = {}
        self._weights: dict[str, Json] = {}
        self._weights_version: str | None = None
        self._is_listed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make_a_copy, ()

    def read(
        self, prompts: Sequence[Prompt], scale: Scale, finished: dict[int, Reading] | None = None
    ) -> list[Reading]:
        engine, open_requests = self.engine, self._open_requests
        engine.check_scale(scale)

        def read_one(index: int) -> Reading:
            fitted = self._fit(prompts[index], reply_tokens=0)
            return replace(engine.read(fitted, scale), shortened=fitted is not prompts[index])

        return dispatch(chains_by_stem(prompts, engine.pool.destinations), read_one, open_requests, finished)

    def analyse(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        seeds: Sequence[int],
        finished: dict[int, Analysis] | None = None,
    ) -> list[Analysis]:
        engine, open_requests = self.engine, self._open_requests

        def analyse_one(index: int) -> Analysis:
            return engine.analyse(self._fit(prompts[index], max_tokens), max_tokens, seeds[index])

        return dispatch(unchained(prompts, engine.pool.destinations), analyse_one, open_requests, finished)

    def connect(self) -> None:
        self.engine  # noqa: B018

    def check_scale(self, scale: Scale) -> None:
        """Read one score, which fails unless the server honours all that is asked of it."""
        with self._explaining_a_missing_route():
            self.engine.check_scale(scale)
            self.engine.read(sample_prompt(scale), scale)

    def check_frames(self) -> None:
        self.engine.check_frames()

    @locked_property
    def engine(self) -> Engine:
        cards = self._find_model()
        card, *other_cards = cards.values()
        if any(_naming_fields(other) != _naming_fields(card) for other in other_cards):
            named = [_naming_fields(each) for each in cards.values()]
            raise VerifierError(f"the replicas differ in their model or engine: {named}")
        self._cards = cards
        owner = card.get("owned_by", "")
        extra_body = self._extra_body
        if card.get("parent") and "sglang" in (self._engine_name, owner):
            # SGLang lists an adapter as a model, but answers with the base model unless it is named in this way.
            extra_body = {"lora_path": card["id"]} | extra_body
        model = ServedModel(self.model or card["id"], card, self._max_error, self._tokenizer, extra_body)
        pool = Pool([self._replicas[url] for url in cards], self._retries)
        engine_class = _EXACT_ENGINES.get(owner if self._engine_name == "auto" else self._engine_name, ChatApiEngine)
        return engine_class(pool, model)

    @locked_property
    def identity(self) -> str:
        engine, model = self.engine, self.engine.model
        # An API says nothing of its weights, so there the address has to stand for them.
        addresses = sorted(self.urls) if isinstance(engine, ChatApiEngine) else None
        reading = {
            "max_error": model.max_error,
            "tokenizer": model.tokenizer,
            "extra_body": without_keys(model.extra_body),
        }
        fields = [_naming_fields(model.card), engine.stored_name, addresses, self._max_prompt_tokens, reading]
        with self._explaining_a_missing_route():
            suffix = PINNED_DATE_SUFFIX if engine.pins_the_date else ""
        return json.dumps(fields, sort_keys=True) + suffix

    def weights_version(self) -> str:
        """Ask the replicas which weights they have now. If those are new, the server is looked at afresh."""
        engine = self.engine
        if self._is_listed:
            self._cards = self._cards | self._current_cards()
        self._weights = self._weights | engine.weights()
        descriptions = {
            json.dumps([_identifying_fields(card, self._dates_its_weights), self._weights.get(url)], sort_keys=True)
            for url, card in self._cards.items()
        }
        version = json.dumps(sorted(descriptions))
        is_another_model = any(
            _naming_fields(card) != _naming_fields(engine.model.card) for card in self._cards.values()
        )
        has_changed = is_another_model or self._weights_version not in (None, version)
        self._weights_version = version
        if has_changed:
            for name in ("engine", "identity", "_open_requests"):  # The tokenizer and the template may be new too.
                vars(self).pop(name, None)
            warnings.warn(f"the server now has other weights for {engine.model.name}", VerifierWarning, stacklevel=2)
        return version

    @locked_property
    def _open_requests(self) -> int:
        """Set each replica's limit on open requests, and give their total."""
        engine = self.engine
        engine.find_ranks()
        limits = {
            replica.url: self._concurrency or engine.concurrency * replica.ranks for replica in engine.pool.replicas
        }
        engine.pool.limit(limits)
        return sum(limits.values())

    def _fit(self, prompt: Prompt, reply_tokens: int) -> Prompt:
        if self._max_prompt_tokens is None:
            return prompt
        return fit(prompt, self._max_prompt_tokens - reply_tokens, self.engine.count_tokens)

    @contextmanager
    def _explaining_a_missing_route(self) -> Iterator[None]:
        engine = self.engine
        try:
            yield
        except (UnusableReply, Refused) as error:
            if isinstance(engine, ChatApiEngine) or (isinstance(error, Refused) and error.status in (401, 403)):
                raise
            raise VerifierError(
                f"the server does not offer its engine's exact read: {error}. Update it and reach it directly, "
                "or settle for top-k logprobs with engine='openai'"
            ) from None

    def _find_model(self) -> dict[str, ModelCard]:
        """Give the model's card on each replica that has it.

        Not every API lists its models. If none does, the first real request checks the name and the key.
        """
        listed: dict[str, ModelCard] = {}
        unlisted: dict[str, ModelCard] = {}
        failures: dict[str, str] = {}
        for url, replica in self._replicas.items():
            try:
                cards = Pool([replica], min(self._retries, RETRIES_AT_START)).call("models", None, _parse_cards)
            except VerifierError as error:
                failures[url] = str(error)
                is_a_wrong_key = isinstance(error, Refused) and error.status == 401
                has_no_list = isinstance(error, Refused | UnusableReply) and not is_a_wrong_key
                # A key may be allowed to chat, and not to list.
                may_serve_it = has_no_list or (is_a_wrong_key and self._engine_name == "openai")
                if is_a_wrong_key and not may_serve_it:
                    failures[url] += ". Give its key in LLMV_API_KEY, or if that may only chat, set engine='openai'"
            else:
                try:
                    listed[url] = _card_of(self.model, cards)
                    continue
                except Refused as error:
                    failures[url] = f"{url}: {error}"
                    may_serve_it = self._engine_name == "openai" or not cards
            if self.model and may_serve_it:
                unlisted[url] = {"id": self.model}

        found = listed or unlisted
        if not found:
            raise VerifierError("; ".join(failures.values()))
        for url, failure in failures.items():
            if url not in found:
                warnings.warn(f"a replica is left out: {failure}", VerifierWarning, stacklevel=2)
        self._is_listed = bool(listed)
        return found

    def _current_cards(self) -> dict[str, ModelCard]:
        name = self.engine.model.name
        return self.engine.pool.survey("models", lambda reply: _card_of(name, _parse_cards(reply)))

    @locked_property
    def _dates_its_weights(self) -> bool:
        """Whether a card's `created` is when the weights were made, as on Ollama, and not just the time."""
        card = self.engine.model.card
        if not isinstance(self.engine, ChatApiEngine) or card.get("owned_by") in _EXACT_ENGINES:
            return False
        created = card.get("created")
        if not isinstance(created, int | float) or abs(created - time.time()) > _DAY_SECONDS:
            return True
        before = self._current_cards()
        time.sleep(1.1)
        after = self._current_cards()
        return all(after[url].get("created") == before.get(url, {}).get("created") for url in after)


def _parse_cards(reply: Json) -> list[ModelCard]:
    cards = reply if isinstance(reply, list) else reply["data"]  # Together's list is bare.
    return [{**card, "id": as_string(card["id"])} for card in cards]


def _card_of(model: str | None, cards: list[ModelCard]) -> ModelCard:
    """Find a model in a server's list. An adapter's card gets its base model's, as `base`."""
    if model is None and len(cards) == 1:
        matches = cards
    else:
        matches = [card for card in cards if model in (card["id"], *(card.get("aliases") or []))]
    if not matches:  # Ollama lists a name with its tag.
        matches = [{"id": model, "ollama": card} for card in cards if card["id"] == f"{model}:latest"]
    if not matches:
        raise Refused(
            f"the server has no model {model!r}; it has {[card['id'] for card in cards[:20]]}. "
            "For a name that it does not list, such as an Azure deployment's, set engine='openai'"
        )
    for card in cards:
        if card["id"] == matches[0].get("parent"):
            return matches[0] | {"base": card}
    return matches[0]


def _naming_fields(card: ModelCard) -> ModelCard:
    """Give the part of a card that names a model. Replicas must agree in it, and stored keys hold it."""
    sizes = {name: value for name, value in (card.get("meta") or {}).items() if name != "n_ctx"}
    return {name: card.get(name) for name in ("id", "root", "owned_by")} | sizes


def _identifying_fields(card: ModelCard, with_date: bool) -> ModelCard:
    """Give all of a card that can tell new weights from old."""
    return {
        name: _identifying_fields(value, with_date) if isinstance(value, dict) else value
        for name, value in card.items()
        if name not in _INCIDENTAL_FIELDS and value is not None and (with_date or name != "created")
    }
