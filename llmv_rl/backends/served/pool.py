"""One server or several replicas of it, reached through the `openai` client."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import openai

from ...errors import VerifierError
from .replies import Refused, Result, is_passing, parsing, refusal, summary, until_usable

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 5
RESTING_SECONDS = 30


@dataclass
class _Replica:
    url: str
    client: openai.OpenAI
    answered_at: float = -math.inf
    failed_at: float = -math.inf

    @property
    def is_resting(self) -> bool:
        return self.failed_at > max(self.answered_at, time.monotonic() - RESTING_SECONDS)


class Pool:
    def __init__(self, urls: Sequence[str], key: str | None, timeout: float, retries: int) -> None:
        patience = openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        self._replicas = [
            _Replica(url, openai.OpenAI(base_url=url, api_key=key or "none", timeout=patience)) for url in urls
        ]
        self._key = key
        self.retries = retries

    def call(self, route: str, body: Any, parse: Callable[[Any], Result], group: int = 0) -> Result:
        """POST `body`, or GET if it is `None`. A route with a leading slash starts beside `/v1`, not under it.

        A group keeps to one replica, where its prefixes are cached. If that fails, each other one gets a try,
        and then each gets all its retries, beginning with the one that answered last.
        """
        attempt = partial(self._attempt, route, body, parse)
        failures = []
        if len(self._replicas) > 1:
            home = (group + int(os.environ.get("RANK", 0))) % len(self._replicas)
            for replica in (each for each in self._replicas[home:] + self._replicas[:home] if not each.is_resting):
                try:
                    return attempt(replica, 0)
                except Refused:
                    raise
                except VerifierError as error:
                    if not replica.is_resting:
                        logger.warning("%s; going on with the other replicas", error)
                    replica.failed_at = time.monotonic()
        for replica in sorted(self._replicas, key=lambda each: -each.answered_at):
            try:
                return until_usable(partial(attempt, replica, self.retries), self.retries)
            except Refused:
                raise
            except VerifierError as error:
                failures.append(error)
        raise type(failures[0])(f"{'; '.join(map(str, failures))}, after {self.retries} retries")

    def _attempt(
        self, route: str, body: Any, parse: Callable[[Any], Result], replica: _Replica, retries: int
    ) -> Result:
        url = replica.url.removesuffix("/v1") + route if route.startswith("/") else f"{replica.url}/{route}"
        send = replica.client.get if body is None else partial(replica.client.post, body=body)
        try:
            reply = send(url, cast_to=bytes, options={"max_retries": retries})
        except openai.APIStatusError as error:
            status, message = error.status_code, summary(error.body or error.message, self._key)
            if is_passing(status):
                raise VerifierError(f"{url} failed (HTTP {status}: {message})") from None
            raise refusal(url, status, message) from None
        except openai.APIError as error:
            raise VerifierError(f"{url} gave no answer ({summary(error.__cause__ or error, self._key)})") from None
        with parsing(url, self._key):
            result = parse(json.loads(reply))
        replica.answered_at = time.monotonic()
        return result
