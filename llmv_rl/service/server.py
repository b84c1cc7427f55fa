"""The service's routes, with its token, its limits and its statuses. Whatever fails is an error, and never a number."""

import asyncio
import hashlib
import hmac
import json
import logging
import resource
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from ..backends import PromptRefused
from ..completions.reward import VerifierReward
from ..errors import VerifierError, check_count, needs_extra
from ..rewards import Group, GroupScores, RewardModel
from ..trainers.openrlhf import read_queries, write_reply
from . import wire
from .batching import Batcher

with needs_extra("service"):
    from fastapi import FastAPI, HTTPException, Request, Response
    from pydantic import Field, ValidationError, create_model
    from starlette.requests import ClientDisconnect

    from .bodies import Column, GroupReader, GroupsBody, OpenRlhfBody, RewardsBody, TooLarge

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 64_000_000
MAX_QUEUE = 1024
# The open requests together may hold this many bodies of the largest size.
LARGEST_BODIES_AT_ONCE = 16
UPLOAD_SECONDS = 60
PROBE_SECONDS = 5

Route = Callable[[Any, threading.Event], dict[str, Any]]


@dataclass(frozen=True)
class Columns:
    """A column that is named here must be in every body. Otherwise one of its usual name is used if it is there."""

    reference: str | None = None
    criteria: str | None = None
    evidence: str | None = None


class Routes:
    """What each route makes of a body. A route runs in its request's own thread, and waits there for the batcher."""

    def __init__(self, model: RewardModel, batcher: Batcher, columns: Columns, policy_tokenizer: Any) -> None:
        self._model, self._batcher = model, batcher
        self._columns, self._policy_tokenizer = columns, policy_tokenizer
        self.fingerprint = _fingerprint(model)
        named = filter(None, asdict(columns).values())
        fields: dict[str, Any] = {
            name if name in RewardsBody.model_fields else f"column_{index}": (Column, Field(alias=name))
            for index, name in enumerate(named)
        }
        self._rewards_body = create_model("RewardsBody", __base__=RewardsBody, **fields)

    def rewards(self, given: Any, caller_left: threading.Event) -> dict[str, Any]:
        self._rewards_body.model_validate(given)
        return {"rewards": self._pay({name: value for name, value in given.items() if value is not None}, caller_left)}

    def openrlhf(self, given: Any, caller_left: threading.Event) -> dict[str, Any]:
        body = OpenRlhfBody.model_validate(given)
        if self._model.mode == "tournament":
            raise ValueError("OpenRLHF sends one sample at a time, so start the service with --mode outcome")
        advice = "start the service with --policy-tokenizer"
        batch = read_queries(body.query, body.prompts, self._policy_tokenizer, advice)
        if self._columns.reference and body.labels is not None:
            batch[self._columns.reference] = body.labels
        scores = self._pay(batch, caller_left)
        return write_reply(scores, scores, scores)

    def groups(self, given: Any, caller_left: threading.Event) -> dict[str, Any]:
        """Each group gets its own scores, or its own status."""
        body = GroupsBody.model_validate(given)
        if body.judge != self.fingerprint:
            raise HTTPException(409, "it has come back with another model, criteria or mode than this client first met")
        groups = GroupReader(body).read()
        for name, column in asdict(self._columns).items():
            if column and any(all(getattr(member, name) is None for member in group) for group in groups):
                raise ValueError(f"the service has --{name}-column, but got no {name}; name it in the reward too")
        results = []
        for scores in self._batcher.submit(groups, caller_left):
            try:
                results.append(wire.write_scores(scores.result()))
            except (ValueError, VerifierError) as error:
                refusal = _refusal(error)
                logger.warning("a group got %d: %.300a", refusal.status_code, refusal.detail)
                results.append({"status": refusal.status_code, "detail": refusal.detail})
        return {"results": results}

    def _pay(self, batch: dict[str, Any], caller_left: threading.Event) -> list[float]:
        def column(named: str | None, usual: str) -> str | None:
            return named or (usual if usual in batch else None)

        reward = VerifierReward(
            _Queued(self._model, self._batcher, caller_left),
            reference_column=column(self._columns.reference, "reference"),
            criteria_column=self._columns.criteria,
            evidence=column(self._columns.evidence, "evidence"),
            tools=column(None, "tools"),
            max_steps=self._model.frames,
            gather=False,
        )
        return reward(**batch)


class _Queued:
    """The service's model as one request's `RewardSource`."""

    def __init__(self, model: RewardModel, batcher: Batcher, caller_left: threading.Event) -> None:
        self.mode, self.metrics = model.mode, model.metrics
        self._batcher, self._caller_left = batcher, caller_left

    def evaluate(self, groups: Sequence[Group]) -> list[GroupScores]:
        if self.mode == "tournament" and any(len(group) == 1 for group in groups):
            raise ValueError("a tournament needs whole groups in one request, and a group here has one completion")
        return [scores.result() for scores in self._batcher.submit(groups, self._caller_left)]


class _Admission:
    """Counts the open requests and their bytes. Only the event loop's thread uses it."""

    def __init__(self, max_requests: int, max_body_bytes: int) -> None:
        self._max_requests, self._max_body_bytes = max_requests, max_body_bytes
        self._requests = self._bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Read a request's body, and hold its place until the block ends."""
        too_large = HTTPException(413, f"a body may have {self._max_body_bytes:,} bytes at most (--max-body-bytes)")
        busy = HTTPException(429, "too many requests are open", {"Retry-After": "1", "Connection": "close"})
        if int(request.headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        if self._requests >= self._max_requests:
            raise busy
        body = bytearray()
        self._requests += 1
        try:
            try:
                async with asyncio.timeout(UPLOAD_SECONDS):  # Or a node that dies as it sends would keep its place.
                    async for chunk in request.stream():
                        body += chunk
                        self._bytes += len(chunk)
                        if len(body) > self._max_body_bytes:
                            raise too_large
                        if self._bytes > LARGEST_BODIES_AT_ONCE * max(self._max_body_bytes, MAX_BODY_BYTES):
                            raise busy
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from None
            yield body
        finally:
            self._requests -= 1
            self._bytes -= len(body)


class _JudgeProbe:
    """Sends a served judge one short prompt, to learn whether it answers. Callers share the probe that is under way."""

    def __init__(self, model: RewardModel) -> None:
        self._verifier = model.verifier
        self._answer: Future[str | None] | None = None

    async def fault(self) -> str | None:
        if self._answer is None or self._answer.done():
            self._answer = Future()
            threading.Thread(target=self._ask, args=(self._answer,), name="llmv-probe", daemon=True).start()
        done, _ = await asyncio.wait([asyncio.wrap_future(self._answer)], timeout=PROBE_SECONDS)
        return done.pop().result() if done else f"the judge did not answer within {PROBE_SECONDS} seconds"

    def _ask(self, answer: Future[str | None]) -> None:
        try:
            self._verifier.check_alive()
        except Exception as error:
            answer.set_result(str(error))
        else:
            answer.set_result(None)


def build_app(
    model: RewardModel,
    columns: Columns | None = None,
    token: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_queue: int = MAX_QUEUE,
    policy_tokenizer: Any = None,
) -> FastAPI:
    """The service as an ASGI app. `max_queue` is the most requests that may be open at once."""
    check_count("max_body_bytes", max_body_bytes)
    check_count("max_queue", max_queue)
    if model.on_error != "raise":
        raise ValueError("a service never gives a number for a failure; leave on_error to its clients")
    if model.mode == "process" and not model.pays_differences:
        raise ValueError(f"shaping={model.shaping!r} would pay for more steps; leave it at its default")
    # Each open request holds a file. Leave as many again for the judge's connections and for callers who get a 429.
    max_queue = min(max_queue, _raise_file_limit() // 2)
    batcher, probe = Batcher(model), _JudgeProbe(model)
    routes = Routes(model, batcher, columns or Columns(), policy_tokenizer)
    admission, threads = _Admission(max_queue, max_body_bytes), ThreadPoolExecutor(max_queue, "llmv-request")

    def is_allowed(request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return not token or (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode()))

    def posted(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            if not is_allowed(request):
                raise HTTPException(401, "this service needs its bearer token", {"WWW-Authenticate": "Bearer"})
            async with admission.body_of(request) as body:
                caller_left = threading.Event()
                # After the body, all that can still arrive is the news that the connection has closed.
                closed = asyncio.ensure_future(request.receive())
                closed.add_done_callback(lambda _: caller_left.set())
                try:
                    return await asyncio.get_running_loop().run_in_executor(threads, _answer, route, body, caller_left)
                finally:
                    closed.cancel()

        return respond

    async def health(request: Request, probe_judge: bool = True) -> Response:
        fault = batcher.fault
        # A probe may cost money, and would only queue behind a batch.
        if probe_judge and is_allowed(request) and model.verifier.is_served and not batcher.is_busy:
            fault = await probe.fault()
        reply = {
            "status": "the judge is failing" if fault else "ok",
            "format_version": wire.FORMAT_VERSION,
            "mode": model.mode,
            "frames": model.frames,
            "judge": routes.fingerprint,
            "max_body_bytes": max_body_bytes,
            "authorized": is_allowed(request),
        }
        if fault and is_allowed(request):
            reply["detail"] = fault
        return _json_response(reply, 503 if fault else 200)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        threads.shutdown()
        batcher.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _refuse})
    app.get("/health")(health)
    app.post("/v1/rewards")(posted(routes.rewards))
    app.post("/v1/group")(posted(routes.groups))
    app.post("/openrlhf")(posted(routes.openrlhf))
    return app


def _answer(route: Route, body: bytearray, caller_left: threading.Event) -> Response:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is no JSON: {error}") from None
    try:
        return _json_response(route(given, caller_left))
    except CancelledError:
        return Response(status_code=204)  # Nobody is there to read it.
    except (ValueError, VerifierError) as error:
        raise _refusal(error) from None
    except (TypeError, LookupError, AttributeError, RecursionError) as error:  # The judge's faults are VerifierErrors.
        raise HTTPException(400, f"the body is not laid out as expected ({error!r:.200})") from None


def _refusal(error: ValueError | VerifierError) -> HTTPException:
    if isinstance(error, ValidationError):
        problems = error.errors(include_input=False, include_url=False)[:3]
        detail = "; ".join(f"{'.'.join(map(str, each['loc'])) or 'the body'!r:.80}: {each['msg']}" for each in problems)
        return HTTPException(413 if problems[0]["type"] == "too_long" else 400, detail)
    if isinstance(error, ValueError):
        return HTTPException(413 if isinstance(error, TooLarge) else 400, str(error))
    return HTTPException(422 if isinstance(error, PromptRefused) else 502, str(error))


async def _refuse(request: Request, refusal: Any) -> Response:
    """It is logged too, since some trainers say nothing of a reward that failed."""
    if refusal.status_code != 429:
        logger.warning("%s got %d: %.300a", request.url.path, refusal.status_code, refusal.detail)
    return _json_response({"detail": refusal.detail}, refusal.status_code, refusal.headers)


def _json_response(reply: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Starlette's own class writes UTF-8, which cannot hold a lone surrogate.
    return Response(json.dumps(reply), status, headers, "application/json")


def _fingerprint(model: RewardModel) -> str:
    """A digest of all that decides a score, so that a client can tell a service that came back changed."""
    verifier = model.verifier
    judge = [
        verifier.identity(),
        verifier.settings,
        verifier.scale.tokens,
        verifier.criteria and asdict(verifier.criteria),
    ]
    scoring = [model.mode, model.weight, model.frames, model.shaping, model.gamma, asdict(model.rules)]
    return hashlib.sha256(json.dumps([judge, scoring], sort_keys=True).encode()).hexdigest()


def _raise_file_limit() -> int:
    """Let this process open as many files as the system allows it, and say how many that is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):  # macOS may allow fewer than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
