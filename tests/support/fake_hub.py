"""A loopback imitation of the Hub's file routes, for the real huggingface_hub client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

GATED = object()


def size_of(content):
    return content if isinstance(content, int) else len(json.dumps(content))


@contextlib.contextmanager
def fake_hub(repositories, cache, monkeypatch):
    """Each repository is GATED, or maps its files to their JSON or, for weights, to their size. Yields the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            name, file = re.fullmatch(r"(?:/api/\w+)?/([^/]+/[^/]+)/(?:resolve/\w+/)?(.+)", self.path).groups()
            files = repositories.get(name)
            if files is None or files is GATED:
                return self.reply(401, {"X-Error-Code": "GatedRepo" if files else "RepoNotFound"})
            if file == "auth-check":
                return self.reply(200, {})
            if file.startswith("tree/"):
                listing = [{"type": "file", "path": path, "size": size_of(files[path]), "oid": "0"} for path in files]
                return self.reply(200, {"Content-Length": size_of(listing)}, json.dumps(listing).encode())
            if file not in files:
                return self.reply(404, {"X-Error-Code": "EntryNotFound"})
            body = json.dumps(files[file]).encode()
            self.reply(200, {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": size_of(files[file])}, body)

        do_HEAD = do_GET

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for header, value in ({"Content-Length": 0, "X-Repo-Commit": "0" * 40} | headers).items():
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield requests
        finally:
            server.shutdown()
