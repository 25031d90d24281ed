"""Start P/D disaggregation on this host: a prefill server, a decode server and the proxy.

Ctrl-C stops all three.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BIN_DIR, HOST = Path(sys.executable).parent, "127.0.0.1"
_used_ports: set[int] = set()


def free_port() -> int:
    """Return a free port, never the same one twice.

    It lies below Linux's ephemeral ports, any of which a connection could take before it is bound.
    """
    while True:
        if (port := random.SystemRandom().randrange(20000, 32768)) not in _used_ports:
            _used_ports.add(port)
            with suppress(OSError), socket.create_server((HOST, port)):
                return port


@contextmanager
def store_worker() -> Iterator[str]:
    """Run an openYuanrong store worker, and yield its address."""
    address, dscli = f"{HOST}:{free_port()}", BIN_DIR / "dscli"
    start = [dscli, "start", "-w", "--worker_address", address, "--shared_memory_size_mb", "2048"]
    start += ["--start_metastore_service", "true", "--metastore_address", f"{HOST}:{free_port()}"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(start, cwd=folder, check=True, start_new_session=True)
            yield address
        finally:
            stop = [dscli, "stop", "--worker_address", address]
            subprocess.run(stop, cwd=folder, check=False, start_new_session=True)


@contextmanager
def started(command: list, cores: list[int]) -> Iterator[subprocess.Popen]:
    """Run a command on the given cores, and end its whole process group on exit."""

    def prepare() -> None:
        os.sched_setaffinity(0, cores)

    with subprocess.Popen(command, preexec_fn=prepare, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until_up(url: str, process: subprocess.Popen) -> None:
    """Wait until the server's /health answers. Exit if its process ends first."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.5)
    sys.exit(f"The server for {url} has ended. Its log is above.")


def serve(model: str, transport: str, port: int, flags: list[str], stack: ExitStack) -> None:
    """Start the two servers on half of the cores each, then the proxy, and wait for it to end."""
    extra = {"transport": transport}
    if transport == "datasystem":
        extra["store"] = stack.enter_context(store_worker())
    cores, servers = sorted(os.sched_getaffinity(0)), {}
    halves = cores[: len(cores) // 2] or cores, cores[len(cores) // 2 :]
    for role, half in zip(("kv_producer", "kv_consumer"), halves, strict=True):
        transfer = {"kv_connector": "PitonConnector", "kv_role": role, "kv_port": 0}
        transfer |= {"kv_load_failure_policy": "recompute", "kv_connector_extra_config": extra}
        command = [
            BIN_DIR / "vllm",
            "serve",
            model,
            "--host",
            HOST,
            "--port",
            str(server_port := free_port()),
        ]
        command += ["--kv-transfer-config", json.dumps(transfer), *flags]
        servers[f"http://{HOST}:{server_port}"] = stack.enter_context(started(command, half))
    for url, process in servers.items():
        wait_until_up(url, process)

    prefill, decode = servers
    command = [
        BIN_DIR / "piton",
        "proxy",
        "--prefill",
        prefill,
        "--decode",
        decode,
        "--port",
        str(port),
        # Ctrl-C is meant to stop all three at once.
        "--shutdown-timeout=0",
    ]
    proxy = stack.enter_context(started(command, cores))
    wait_until_up(url := f"http://{HOST}:{port}", proxy)
    print(f"Serving on {url}, with prefill on {prefill} and decode on {decode}", flush=True)
    sys.exit(proxy.wait())


def main() -> None:
    """Parse the arguments, and serve until a signal arrives."""
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to both servers.", allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--transport", choices=["tcp", "mooncake", "datasystem"], default="tcp")
    parser.add_argument("--port", type=int, default=8000)
    arguments, flags = parser.parse_known_args()

    stop_signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def stop(*_: object) -> None:
        # A second Ctrl-C would interrupt the clean-up, and leave servers running.
        for number in stop_signals:
            signal.signal(number, signal.SIG_IGN)
        sys.exit(0)

    for number in stop_signals:
        signal.signal(number, stop)
    with ExitStack() as stack:
        serve(arguments.model, arguments.transport, arguments.port, flags, stack)


if __name__ == "__main__":
    main()
