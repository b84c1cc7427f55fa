"""`RewardClient`: a reward model that lives behind `llmv serve`."""

import json
import logging
import random
import ssl
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx
import tenacity

from ..errors import VerifierError, check_choice, check_count
from ..rewards import Group, GroupScores, RewardModel
from . import wire

logger = logging.getLogger(__name__)

COMPLETIONS_A_REQUEST = 256
REQUESTS_AT_ONCE = 16
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30
# tenacity's own jitter draws from the global generator, and the trainer's random state must not move.
_JITTER = random.SystemRandom()


class _Unavailable(VerifierError):
    """The service is busy or away, so the same request may yet succeed."""


class RewardClient:
    """Takes the place of the verifier in `VerifierReward` or `GuardedReward`, and needs neither torch nor transformers.

    The service decides the judge and the mode. Its token, if it has one, is read from `LLMV_SERVICE_TOKEN`.

    Args:
        url: where `llmv serve` listens, such as "http://127.0.0.1:8100".
        on_error: "raise", or "skip" to give a group that cannot be scored zeros.
        retries: how often a request is sent again if the service is busy or away.
        timeout: the seconds to wait for one answer.
    """

    metrics = staticmethod(RewardModel.metrics)

    def __init__(self, url: str, *, on_error: str = "raise", retries: int = 10, timeout: float = 1800) -> None:
        check_choice("on_error", on_error, ("raise", "skip"))
        check_count("retries", retries, minimum=0)
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc or address.query:
            raise ValueError(f"url must be like http://127.0.0.1:8100, and a token goes in {wire.TOKEN_VARIABLE}")
        self.url = url.rstrip("/")
        self.on_error = on_error
        self.retries = retries
        self.timeout = timeout

        _, service = self._request("/health?probe_judge=false", None, retries=min(retries, 3))
        if service.get("format_version") != wire.FORMAT_VERSION:
            raise VerifierError(f"{self.url} is not a reward service of this version of llmv-rl")
        if not service["authorized"]:
            raise VerifierError(f"{self.url} needs its token; put it in {wire.TOKEN_VARIABLE}")
        self.mode: str = service["mode"]
        self.frames: int = service["frames"]
        self._judge: str = service["judge"]
        self._max_body_bytes: int = service["max_body_bytes"]

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        """Score the groups, in as many requests as the service's limits call for."""
        requests = list(_pack(groups))
        if len(requests) == 1:
            return self._evaluate(requests[0])
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "llmv-client")
        try:
            return [scores for results in pool.map(self._evaluate, requests) for scores in results]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        """Send groups in one request if they fit, and otherwise in halves."""
        writer = wire.GroupWriter()
        body = json.dumps({"judge": self._judge, **writer.write(groups)}).encode()
        sizes = [
            (len(body), self._max_body_bytes, "bytes (the service's --max-body-bytes)"),
            (sum(map(len, groups)), wire.MAX_COMPLETIONS, "completions"),
            (writer.characters, wire.MAX_CHARACTERS, "characters"),
            (writer.pixels, wire.MAX_PIXELS, "pixels"),
        ]
        excess = next((f"{size:,} is over {limit:,} {unit}" for size, limit, unit in sizes if size > limit), None)
        if excess is None:
            return self._send_groups(groups, body)
        del body, writer
        if len(groups) > 1:
            return self._evaluate(groups[: len(groups) // 2]) + self._evaluate(groups[len(groups) // 2 :])
        [group] = groups
        if len(group) == 1 or self.mode == "tournament":
            error = ValueError(f"one {self.mode} does not fit in a request to {self.url}: {excess}")
            return [self._failed(group, error)]
        halves = [self._evaluate([half])[0] for half in (group[: len(group) // 2], group[len(group) // 2 :])]
        return [GroupScores.join(halves)]

    def _send_groups(self, groups: Sequence[Group], body: bytes) -> list[GroupScores]:
        try:
            status, reply = self._request("/v1/group", body, self.retries)
        except VerifierError as error:
            return [self._failed(group, error) for group in groups]
        results = reply.get("results") or [{"status": status, "detail": reply.get("detail")}] * len(groups)
        return [self._read_result(group, result) for group, result in zip(groups, results, strict=True)]

    def _read_result(self, group: Group, result: dict[str, Any]) -> GroupScores:
        if "status" not in result:
            return wire.read_scores(result)
        status = result["status"]
        message = f"the reward service at {self.url} answered {status}: {result['detail'] or 'with no reward'}"
        # These would recur for every group, so they are never skipped.
        if status == 409:
            raise ValueError(f"{message}; restart it as it was, or make a new client and a new reward")
        if status in (400, 401):
            raise (ValueError if status == 400 else VerifierError)(message)
        return self._failed(group, ValueError(message) if status == 413 else VerifierError(message))

    def _failed(self, group: Group, error: Exception) -> GroupScores:
        if self.on_error == "raise":
            raise error
        logger.warning("the verifier failed, so a group of %d gets no reward: %s", len(group), error)
        return GroupScores.unscored(group, str(error))

    def _request(self, path: str, body: bytes | None, retries: int) -> tuple[int, dict[str, Any]]:
        """The status and the reply. A judge's own failure is final, since the service has already retried it."""
        backoff = tenacity.wait_exponential(FIRST_PAUSE_SECONDS, max=LONGEST_PAUSE_SECONDS)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Unavailable),
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=lambda state: backoff(state) * _JITTER.uniform(0.5, 1),
            reraise=True,
        )
        return retrying(self._request_once, path, body)

    def _request_once(self, path: str, body: bytes | None) -> tuple[int, dict[str, Any]]:
        headers = {"Content-Type": "application/json"}
        if token := wire.read_token():
            headers["Authorization"] = f"Bearer {token}"
        try:
            # On a connection of its own, which is safe across threads and forks, and never through a proxy.
            response = httpx.request(
                "GET" if body is None else "POST",
                self.url + path,
                content=body,
                headers=headers,
                timeout=httpx.Timeout(self.timeout, connect=min(self.timeout, 30)),
                verify=_certificates(),
                trust_env=False,
            )
        except httpx.TransportError as error:
            raise _Unavailable(f"the reward service at {self.url} cannot be reached ({error!r})") from None
        reply = response.json() if response.headers.get("content-type") == "application/json" else None
        reply = reply if isinstance(reply, dict) else {}
        is_from_a_proxy = response.is_server_error and not reply.keys() & {"detail", "format_version"}
        if response.status_code in (408, 429) or is_from_a_proxy:
            detail = reply.get("detail", response.reason_phrase)
            raise _Unavailable(f"the reward service at {self.url} answered {response.status_code}: {detail}")
        return response.status_code, reply


def _pack(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Runs of groups, each for one request."""
    packed: list[Group] = []
    completions = 0
    for group in groups:
        if packed and completions + len(group) > COMPLETIONS_A_REQUEST:
            yield packed
            packed, completions = [], 0
        packed.append(group)
        completions += len(group)
    if packed:
        yield packed


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()  # It takes milliseconds to load, so it is made once.
