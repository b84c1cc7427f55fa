"""Serve the reward over HTTP, in front of any backend."""

import argparse
import ipaddress
import signal
import socket
from dataclasses import asdict, dataclass

from ..criteria import load_criteria
from ..errors import needs_extra
from ..flags import add_options, default_of, from_options, option
from ..rewards import MODES, RewardModel
from ..service.server import MAX_BODY_BYTES, MAX_QUEUE, Columns, build_app
from ..service.wire import TOKEN_VARIABLE, read_token
from ..trainers.common import load_tokenizer
from ..verifier import TournamentConfig, VerifierConfig

with needs_extra("service"):
    import uvicorn

# Each caller holds a file until it gets its 429, so a burst that was accepted whole could use them all up.
ACCEPTED_AT_ONCE = 32


@dataclass(frozen=True)
class ServiceConfig:
    mode: str = option(default_of(RewardModel, "mode"), "a tournament needs whole groups", choices=MODES)
    max_steps: int = option(16, "of a text, in the process mode", minimum=2)
    reference_column: str | None = option(None, "a required column; by default 'reference', if a body has it")
    criteria_column: str | None = option(None, "a required column; by default 'criteria', if a body has it")
    evidence_column: str | None = option(None, "a required column; by default 'evidence', if a body has it")
    policy_tokenizer: str | None = option(None, "for /openrlhf: takes the policy's chat template off the prompts")
    host: str = option("127.0.0.1", f"any but loopback needs a token in {TOKEN_VARIABLE}")
    port: int = option(8100, "0 takes a free one", minimum=0, maximum=65_535)
    max_body_bytes: int = option(MAX_BODY_BYTES, "a larger body gets 413", minimum=1)
    max_queue: int = option(MAX_QUEUE, "one more open request gets 429", minimum=1)


def add_flags(parser: argparse.ArgumentParser) -> None:
    for kind in (ServiceConfig, VerifierConfig, TournamentConfig):
        add_options(parser, kind)


def run(args: argparse.Namespace) -> int:
    service = from_options(ServiceConfig, vars(args))
    verifier = from_options(VerifierConfig, vars(args))
    tournament = from_options(TournamentConfig, vars(args))
    if verifier.criteria is not None:
        load_criteria(verifier.criteria)  # A wrong name should not wait for a server.
    token = read_token()
    with _bound(service.host, service.port, has_token=bool(token)) as listener:
        tokenizer = load_tokenizer(service.policy_tokenizer)
        model = RewardModel(verifier.load(), service.mode, frames=service.max_steps, **asdict(tournament))
        columns = Columns(service.reference_column, service.criteria_column, service.evidence_column)
        app = build_app(model, columns, token, service.max_body_bytes, service.max_queue, tokenizer)
        server = _Server(uvicorn.Config(app, log_level="warning", backlog=ACCEPTED_AT_ONCE))
        # uvicorn finishes the open requests and then passes the signal on, to this.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(socket.SOMAXCONN)
        host = f"[{service.host}]" if ":" in service.host else service.host
        print(f"Serving {service.mode} rewards at http://{host}:{listener.getsockname()[1]}", flush=True)
        server.run([listener])
    return 0


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio's `backlog` has also shortened the system's queue of callers.
            listener.listen(socket.SOMAXCONN)


def _bound(host: str, port: int, has_token: bool) -> socket.socket:
    """Before the model loads, so that a port in use shows at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(f"--host {host} is open to other machines, so it needs a token in {TOKEN_VARIABLE}")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen at {host}:{port}: {error.strerror}") from None
    return listener
