"""A real `vllm serve`, on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from examples.serve_split import free_port

COMMANDS = Path(sys.executable).parent
_SPLIT = Path(__file__).parents[2] / "examples/serve_split.py"


def command_environment(**changes):
    return (
        os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOGGING_LEVEL": "INFO"} | changes
    )


def wait_for(condition, seconds=60, interval=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)


def serve_command(model, *flags):
    port = free_port()
    return [COMMANDS / "vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *flags], port


class Server:
    def __init__(self, process, port, log, socket_file=None):
        self.process, self.log = process, log
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(transport=httpx.HTTPTransport(uds=socket_file), timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-4000:]
        with suppress(httpx.TransportError):
            return self.http.get(f"{self.url}/health").is_success
        return False

    def metric(self, name):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        (value,) = (
            each.value for family in families for each in family.samples if each.name == name
        )
        return value

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def engine(self):
        (engine,) = (each for each in self.processes() if "EngineCore" in " ".join(each.cmdline()))
        return engine

    def interrupt(self):
        """Send SIGINT to the server's process group, as Ctrl-C would."""
        os.killpg(self.process.pid, signal.SIGINT)


@contextmanager
def running(command, log, **environment):
    """Yield a process in a session of its own, and kill that session afterwards."""
    with log.open("w") as output:
        process = psutil.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=command_environment(**environment),
            start_new_session=True,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve(model, *flags, log, within=(), **environment):
    """Yield a running `vllm serve`.

    Under the command prefix `within`, such as `ip netns exec`, the server may be in another network
    namespace, and so listens on a Unix socket.
    """
    socket_file = str(log.with_suffix(".sock")) if within else None
    command, port = serve_command(model, *flags, *[f"--uds={socket_file}"] * bool(within))
    with running([*within, *command], log, **environment) as process:
        server = Server(process, port, log, socket_file)
        wait_for(server.is_up, 600)
        yield server


@contextmanager
def serve_split(model, *flags, log):
    """Yield a prefill server, a decode server and their proxy, as `make serve-split` does."""
    port = free_port()
    with running([sys.executable, _SPLIT, model, f"--port={port}", *flags], log) as process:
        try:
            proxy = Server(process, port, log)
            wait_for(lambda: proxy.is_up() and "Serving on" in log.read_text(), 600)
            ports = re.search(
                r"prefill on \S+:(\d+) and decode on \S+:(\d+)", log.read_text()
            ).groups()
            prefill, decode = (Server(process, int(number), log) for number in ports)
            yield SimpleNamespace(proxy=proxy, prefill=prefill, decode=decode)
        finally:
            # The script must stop its servers, which are in sessions of their own.
            process.send_signal(signal.SIGTERM) if process.poll() is None else None
            process.wait(60)
