"""`RewardClient`: a reward model that lives behind `llmv serve`."""

import http.client
import json
import logging
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from ..errors import VerifierError, check_choice, check_count
from ..rewards import Group, GroupScores, RewardModel
from . import wire

logger = logging.getLogger(__name__)

GROUPS_AT_ONCE = 64
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class RewardClient:
    """Takes the place of the verifier in `VerifierReward` or `GuardedReward`, and needs neither torch nor transformers.

    The service decides the judge and the mode. Its token, if it has one, is read from `LLMV_SERVICE_TOKEN`.

    Args:
        url: where `llmv serve` listens, such as "http://127.0.0.1:8100".
        on_error: "raise", or "skip" to give a group that cannot be scored zeros.
        retries: how often a request is sent again if the service is busy, away or failing.
        timeout: the seconds to wait for one answer.
    """

    metrics = staticmethod(RewardModel.metrics)

    def __init__(self, url: str, *, on_error: str = "raise", retries: int = 10, timeout: float = 1800) -> None:
        check_choice("on_error", on_error, ("raise", "skip"))
        check_count("retries", retries, minimum=0)
        address = urlsplit(url)
        if address.scheme not in _CONNECTIONS or not address.hostname or "@" in address.netloc or address.query:
            raise ValueError(f"url must be like http://127.0.0.1:8100, and a token goes in {wire.TOKEN_VARIABLE}")
        self.url, self.on_error, self.retries, self.timeout = url.rstrip("/"), on_error, retries, timeout
        self._service = self._ask("/health", None, retries=min(retries, 3))
        if self._service.get("format_version") != wire.FORMAT_VERSION:
            raise VerifierError(f"{self.url} is not a reward service of this version of llmv-rl")
        if not self._service.pop("authorized"):
            raise VerifierError(f"{self.url} needs its token; put it in {wire.TOKEN_VARIABLE}")
        self.mode: str = self._service["mode"]
        self.frames, self.reads_thinking = self._service["frames"], self._service["reads_thinking"]
        self.text_shaping = self._service["text_shaping"]

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        with ThreadPoolExecutor(GROUPS_AT_ONCE, "llmv-client") as pool:
            return list(pool.map(self._evaluate, groups))

    def _evaluate(self, group: Group) -> GroupScores:
        body = json.dumps({"service": self._service, **wire.group_to_json(group)}).encode()
        try:
            return wire.result_from_json(self._ask("/v1/group", body, self.retries))
        except VerifierError as error:
            if self.on_error == "raise":
                raise
            logger.warning("the verifier failed, so a group of %d gets no reward: %s", len(group), error)
            return GroupScores.unscored(group, str(error))

    def _ask(self, path: str, body: bytes | None, retries: int) -> dict[str, Any]:
        for attempt in range(retries + 1):
            if attempt:
                time.sleep(min(FIRST_PAUSE_SECONDS * 2 ** min(attempt - 1, 10), LONGEST_PAUSE_SECONDS) * _jitter())
            try:
                status, reply = self._send(path, body)
            except (OSError, http.client.HTTPException) as error:
                fault = f"cannot be reached ({error})"
                continue
            if status == 200 and reply:
                return reply
            fault = f"answered {status}: {reply.get('detail', 'something other than a reward')}"
            if status in (400, 413):
                raise ValueError(f"the reward service at {self.url} {fault}")
            if status < 500 and status not in (408, 429):
                break
        raise VerifierError(f"the reward service at {self.url} {fault}")

    def _send(self, path: str, body: bytes | None) -> tuple[int, dict[str, Any]]:
        """On a connection of its own, which is safe across threads and forks."""
        address, headers = urlsplit(self.url), {"Content-Type": "application/json"}
        if token := os.environ.get(wire.TOKEN_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {wire.checked_token(token)}"
        with closing(_CONNECTIONS[address.scheme](address.netloc, timeout=self.timeout)) as connection:
            connection.request("GET" if body is None else "POST", address.path + path, body, headers)
            response = connection.getresponse()
            content, is_json = response.read(), response.headers.get_content_type() == "application/json"
        reply = json.loads(content) if is_json else None
        return response.status, reply if isinstance(reply, dict) else {}


def _jitter() -> float:
    return random.SystemRandom().uniform(0.5, 1)  # The trainer's own generator must not move.
