"""One server or several replicas of it, reached through the `openai` client."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import openai

from ...errors import VerifierError
from .replies import Refused, Result, is_passing, parsing, refusal, summary
from .retrying import Busy, with_retries

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 5
RESTING_SECONDS = 30


@dataclass
class _Replica:
    url: str
    client: openai.OpenAI
    room: AbstractContextManager[Any] = field(default_factory=nullcontext)
    answered_at: float = -math.inf
    failed_at: float = -math.inf

    @property
    def is_resting(self) -> bool:
        return self.failed_at > max(self.answered_at, time.monotonic() - RESTING_SECONDS)


class Pool:
    def __init__(self, urls: Sequence[str], key: str | None, timeout: float, retries: int) -> None:
        patience = openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        connect = partial(openai.OpenAI, api_key=key or "none", timeout=patience, max_retries=0)
        self._replicas = [_Replica(url, connect(base_url=url)) for url in urls]
        self._key = key
        self.retries = retries

    def limit(self, open_requests: int) -> int:
        """Allow so many on each replica, and give the total."""
        for replica in self._replicas:
            replica.room = threading.Semaphore(open_requests)
        return open_requests * len(self._replicas)

    def call(self, route: str, body: Any, parse: Callable[[Any], Result], group: int = 0) -> Result:
        """POST `body`, or GET if it is `None`. A route with a leading slash starts beside `/v1`, not under it.

        A group keeps to one replica, where its prefixes are cached. If that fails, the others are tried in turn.
        """
        return with_retries(partial(self._ask_in_turn, route, body, parse, group), self.retries)

    def _ask_in_turn(self, route: str, body: Any, parse: Callable[[Any], Result], group: int) -> Result:
        home = (group + int(os.environ.get("RANK", 0))) % len(self._replicas)
        *others, last = sorted(self._replicas[home:] + self._replicas[:home], key=lambda each: each.is_resting)
        for replica in others:
            try:
                return self._ask(route, body, parse, replica)
            except Refused:
                raise
            except VerifierError as error:
                if not replica.is_resting:
                    logger.warning("%s; going on with the other replicas", error)
                replica.failed_at = time.monotonic()
        return self._ask(route, body, parse, last)

    def _ask(self, route: str, body: Any, parse: Callable[[Any], Result], replica: _Replica) -> Result:
        url = replica.url.removesuffix("/v1") + route if route.startswith("/") else f"{replica.url}/{route}"
        send = replica.client.get if body is None else partial(replica.client.post, body=body)
        try:
            with replica.room:
                reply = send(url, cast_to=bytes)
        except openai.APIStatusError as error:
            status, message = error.status_code, summary(error.body or error.message, self._key)
            if is_passing(status):
                raise Busy(f"{url} failed (HTTP {status}: {message})", error.response.headers) from None
            raise refusal(url, status, message) from None
        except openai.APIError as error:
            raise VerifierError(f"{url} gave no answer ({summary(error.__cause__ or error, self._key)})") from None
        with parsing(url, self._key):
            result = parse(json.loads(reply))
        replica.answered_at = time.monotonic()
        return result
