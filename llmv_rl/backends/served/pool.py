"""One server or several replicas of it, over HTTP.

A plain HTTP client is used because OpenAI's reads keys and headers from the environment, whatever the address.
"""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import TypeVar

import httpx

from ...errors import VerifierError
from ..base import PromptRefused, Refused
from .dispatch import PerProcess
from .keys import auth_headers
from .replies import Json, TransientError, http_fault, parsing, redact
from .retrying import Retrier

logger = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_SECONDS = 5
RESTING_SECONDS = 30
# These say what is wrong with a replica, such as a model not yet loaded, and not with the request.
_REPLICA_FAULTS = (401, 402, 403, 404, 405, 410, 429, 501)

_ssl_context = cache(httpx.create_ssl_context)  # Reading the certificates is most of what a new client costs.


class Replica:
    """One address, with the key that may be sent to it. `secrets` are all the keys to keep out of messages.

    `ranks` counts the data-parallel engines behind the address, each of which has a prefix cache of its own.
    """

    def __init__(self, url: str, key: str | None, timeout: float, secrets: Collection[str]) -> None:
        self.url = url
        self.ranks = 1
        self.slots: Callable[[], AbstractContextManager[object]] = nullcontext
        self.answered_at = -math.inf
        self.failed_at = -math.inf
        self._headers = {"Content-Type": "application/json", **auth_headers(url, key)}
        self._timeout = timeout
        self._secrets = secrets
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._client = PerProcess(lambda: httpx.Client(verify=_ssl_context(), limits=limits, follow_redirects=False))

    @property
    def is_resting(self) -> bool:
        return self.failed_at > max(self.answered_at, time.monotonic() - RESTING_SECONDS)

    def call(self, route: str, body: Json, parse: Callable[[Json], T], rank: int = 0, timeout: float = 0) -> T:
        """Send one request and parse its JSON."""
        response = self.send(route, body, rank, timeout)
        where = str(response.url)
        with parsing(where, self._secrets, response.text):
            reply = json.loads(response.content)
            if error := _error_within(reply):
                raise http_fault(where, int(error["code"]), redact(error, self._secrets), response.headers)
            return parse(reply)

    def send(self, route: str, body: Json, rank: int = 0, timeout: float = 0) -> httpx.Response:
        """POST `body`, or GET if it is `None`. A route with a leading slash starts beside `/v1`, not under it."""
        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        seconds = timeout or self._timeout
        headers = dict(self._headers)
        if self.ranks > 1:
            headers["X-data-parallel-rank"] = str(rank % self.ranks)
        try:
            response = self._client().request(
                "GET" if body is None else "POST",
                url,
                content=None if body is None else json.dumps(body),
                headers=headers,
                timeout=httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS)),
            )
        except httpx.HTTPError as error:
            raise TransientError(f"{url} gave no answer ({redact(error, self._secrets)})") from None
        if not response.is_success:
            raise http_fault(url, response.status_code, redact(response.text, self._secrets), response.headers)
        return response


class Pool:
    """Sends each group's requests to one replica, where its prefixes are cached, and to the others if that fails."""

    def __init__(self, replicas: Collection[Replica], retries: int) -> None:
        self.replicas = list(replicas)
        self._retries = retries
        self._retriers: dict[str, Retrier] = {}

    @property
    def destinations(self) -> int:
        """Groups whose numbers differ by a multiple of this go to the same prefix cache."""
        return len(self.replicas) * max(replica.ranks for replica in self.replicas)

    def limit(self, open_requests: Mapping[str, int]) -> None:
        """Keep no more requests open on each address than is given for it."""
        for replica in self.replicas:
            replica.slots = _slots(open_requests[replica.url])

    def call(self, route: str, body: Json, parse: Callable[[Json], T], group: int = 0) -> T:
        """Send a request, with retries, and parse its reply. A reply that `parse` cannot read is a fault too."""
        retrier = self._retriers.setdefault(route, Retrier(self._retries))
        return retrier(lambda: self._call_in_turn(route, body, parse, group))

    def survey(self, route: str, parse: Callable[[Json], T]) -> dict[str, T]:
        """GET from every replica once, for what a server need not tell. Those that do not are left out."""
        answers = {}
        for replica in self.replicas:
            if not replica.is_resting:
                with suppress(VerifierError):
                    answers[replica.url] = replica.call(route, None, parse, timeout=CONNECT_SECONDS)
        return answers

    def _call_in_turn(self, route: str, body: Json, parse: Callable[[Json], T], group: int) -> T:
        # Every rank of a trainer numbers its groups from 0.
        rank, home = divmod(group + int(os.environ.get("RANK", 0)), len(self.replicas))
        in_turn = sorted(self.replicas[home:] + self.replicas[:home], key=lambda replica: replica.is_resting)
        failures: list[tuple[Replica, VerifierError]] = []
        for replica in in_turn:
            try:
                with replica.slots():
                    result = replica.call(route, body, parse, rank)
            except VerifierError as error:
                if _lies_with_the_request(error):
                    raise
                failures.append((replica, error))
                continue
            replica.answered_at = time.monotonic()
            for failed, failure in failures:
                if not failed.is_resting:
                    logger.warning("%s; going on with the other replicas", failure)
                failed.failed_at = time.monotonic()
            return result
        # One replica that may come back is worth waiting for, whatever the others said.
        passing = [error for _, error in failures if not isinstance(error, Refused)]
        raise passing[-1] if passing else failures[-1][1]


def _slots(count: int) -> PerProcess[threading.Semaphore]:
    return PerProcess(lambda: threading.Semaphore(count))


def _lies_with_the_request(error: VerifierError) -> bool:
    return isinstance(error, PromptRefused) or (isinstance(error, Refused) and error.status not in _REPLICA_FAULTS)


def _error_within(reply: Json) -> dict[str, Json] | None:
    """Find an error with an HTTP status in a reply of 200. OpenRouter reports so once generation has started."""
    if not isinstance(reply, dict):
        return None
    for holder in [reply, *(reply.get("choices") or [])]:
        error = holder.get("error")
        if isinstance(error, dict) and str(error.get("code")).isdecimal() and 400 <= int(error["code"]) < 600:
            return error
    return None
