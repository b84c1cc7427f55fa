"""Real engines as child processes on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

LLAMA_HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "llmv-rl" / "llama.cpp"
LLAMA_SERVER = shutil.which("llama-server") or shutil.which("llama-server", path=LLAMA_HOME / "env" / "bin")

needs_llama_server = pytest.mark.skipif(
    not (LLAMA_SERVER and (LLAMA_HOME / "model.gguf").exists()) and not os.environ.get("LLMV_REQUIRE_LLAMA_SERVER"),
    reason="needs a real llama-server and its model: ./run scripts/setup-llama-server",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """Can be killed, and started again at the same address."""

    def __init__(self, command, environment=None, log=os.devnull):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]
        self._environment, self._log = os.environ | (environment or {}), log

    def start(self):
        with open(self._log, "a") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen(self._command, **options)
        deadline = time.monotonic() + 900
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health", timeout=5).close()
                return self
            except OSError:
                time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"{self._command} did not start; see {self._log}")

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


def llama_server(*flags, context=2048, slots=2):
    """SmolLM2-135M in float32, under the name "smol"."""
    sizes = ["--ctx-size", context * slots, "--parallel", slots, "--threads", os.environ.get("OMP_NUM_THREADS", 2)]
    return Server(
        [LLAMA_SERVER, "-m", LLAMA_HOME / "model.gguf", "--alias", "smol", "--jinja", "--offline", *sizes, *flags]
    )


VLLM_PYTHON = os.environ.get("LLMV_VLLM_PYTHON")
VLLM_ENVIRONMENT = {
    **dict.fromkeys(["VLLM_CPU_KVCACHE_SPACE", "VLLM_NO_USAGE_STATS"], "1"),
    **{"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
}


def vllm_server(model, *flags, log):
    config = Path(__file__).parents[2] / "recipes" / "configs" / "servers" / "vllm.yaml"
    # The CPU build's `vllm serve` fails, as its distribution has another name.
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--config", config]
    return Server([*command, "--dtype=float32", "--enforce-eager", *flags], VLLM_ENVIRONMENT, log)
