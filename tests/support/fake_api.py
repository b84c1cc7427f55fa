"""A loopback HTTP server whose replies come from a function, for faults and for APIs that cannot run here."""

import json
import math
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    """`body` is JSON, or bytes to send as they are. `drop` is "before" or "within" the reply."""

    body: object = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0.0
    drop: str | None = None


class FakeApi(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer, keep_alive=False):
        super().__init__(("127.0.0.1", 0), _KeepingAlive if keep_alive else _Handler)
        self.answer, self.requests, self.headers, self.keys = answer, [], [], set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def posts(self):
        return [body for _, body in self.requests if body is not None]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # A client that timed out has hung up.


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        self.server.requests.append((self.path, body))
        self.server.headers.append(self.headers)
        self.server.keys.add(self.headers.get("Authorization") or self.headers.get("x-goog-api-key"))
        reply = self.server.answer(self.path, body)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        time.sleep(reply.delay)
        if reply.drop == "before":
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(content)} | reply.headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if reply.drop == "within" else content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _KeepingAlive(_Handler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True


def chat_reply(*positions, text=None, usage=None, finish="stop"):
    """Each position is `{token: probability}`, and its first token was the sampled one."""
    content = [
        {"token": next(iter(top)), "top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in top.items()]}
        for top in positions
    ]
    choice = {"message": {"content": text}, "logprobs": {"content": content}, "finish_reason": finish}
    return {"choices": [choice], "usage": usage}


def gemini_reply(*positions, text="A", finish="STOP"):
    tops = [[{"token": t, "logProbability": math.log(p)} for t, p in top.items()] for top in positions]
    logprobs = {"chosenCandidates": [top[0] for top in tops], "topCandidates": [{"candidates": top} for top in tops]}
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": finish, "logprobsResult": logprobs}
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 2}
    return {"candidates": [candidate], "usageMetadata": usage}


def hashed_score(messages):
    return 0.01 + 0.98 * zlib.crc32(json.dumps(messages).encode()) / 2**32


def chat_api(chat=None, model="judge"):
    """By default each conversation has a score of its own."""

    def answer(path, body):
        if path.endswith("/models"):
            return {"data": [{"id": model, "owned_by": "someone"}]}
        if chat is not None and (reply := chat(body)) is not None:
            return reply
        score = hashed_score(body["messages"])
        usage = {"prompt_tokens": 100, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 60}}
        return chat_reply({"A": score, "T": 1 - score}, text=f"analysis {body.get('seed')}", usage=usage)

    return answer
