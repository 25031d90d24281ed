"""Run `llama-server` of llama.cpp or of ik_llama.cpp on loopback, and time chats on it."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from vllm.utils.network_utils import get_open_port

from benchmarks.engines import BASELINES_DIR, BUILD_DIR, THREADS, Chat
from benchmarks.llama_cpp import program


class LlamaServer:
    """A running server."""

    def __init__(self, url: str) -> None:
        self.url = url

    def chat_rate(self, chat: Chat) -> float:
        """Answer the one message, and return the tokens per second by the server's own clock."""
        (message,) = chat.messages
        # Its defaults cut the vocabulary down before it samples, and vLLM's do not.
        body = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, **chat.sampling}
        body["messages"] = [{"role": "user", "content": message}]
        reply = requests.post(f"{self.url}/v1/chat/completions", json=body)
        reply.raise_for_status()
        return reply.json()["timings"]["predicted_per_second"]

    def is_ready(self) -> bool:
        """Return whether the model has been loaded."""
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health").ok
        return False


@contextmanager
def llama_server(engine: str, file: Path, *flags: object) -> Iterator[LlamaServer]:
    """Serve a GGUF file with one slot."""
    port, log = get_open_port(), BUILD_DIR / f"bench/{engine}-server.log"
    command = program("llama-server", engine), "-m", file, "-t", THREADS, "-c", 4096, "-np", 1
    command += "--host", "127.0.0.1", "--port", port, *flags
    with (
        log.open("w") as output,
        subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, cwd=BASELINES_DIR
        ) as process,
    ):
        try:
            server = LlamaServer(f"http://127.0.0.1:{port}")
            while not server.is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"The server stopped. See {log}.")
                time.sleep(0.5)
            yield server
        finally:
            process.kill()
