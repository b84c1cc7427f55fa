"""The real reward service on loopback, in a thread of this process."""

import importlib
import json
import os
import socket
import threading
import urllib.error
import urllib.request
import zlib
from contextlib import contextmanager

import pytest
import uvicorn

from llmv_rl import Verifier
from llmv_rl.service.server import build_app
from support.scripted import ScriptedBackend

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(model, **settings):
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = uvicorn.Server(uvicorn.Config(build_app(model, **settings), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            while not server.started:
                thread.join(0.01)
        finally:
            server.should_exit = True
            thread.join()


def post(url, body, **headers):
    """The status and the reply."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    try:
        with _DIRECT.open(urllib.request.Request(url, data, headers), timeout=120) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def fussy_judge(**settings):
    """Any change to a prompt changes its score."""

    def score(prompt):
        shown = [prompt.text, prompt.prefill, *(frame.digest for frame in prompt.frames)]
        return zlib.crc32(ascii(shown).encode()) / 2**32

    return Verifier(ScriptedBackend(score), "answer", **settings)


def trainer(module):
    """`scripts/check-trainers` has it installed, and there its absence is a failure."""
    if os.environ.get("LLMV_REQUIRE_TRAINER"):
        return importlib.import_module(module)
    return pytest.importorskip(module, reason="opt-in: scripts/check-trainers")
