"""Servers of a tiny model, requests that stay open, and faults for their workers."""

import json
import os
import re
import socket
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import SMOL
from tests.support.server import serve, wait_for

_ROOT = Path(__file__).parents[3]
_ALARMING = re.compile(
    r"\b(WARNING|ERROR|CRITICAL|Traceback|Exception)\b|Warning:|\b[WE]\d{3,4} |\[transformers\]"
)
MODEL = "tiny"
SMALL = "--kv-cache-memory-bytes=64M", "--max-model-len=256", "--max-num-seqs=4"
FAULTS = f"--worker-extension-cls={__name__}.Faults"


class Faults:
    """Methods for the workers, which `call` reaches if the server has the flag `FAULTS`."""

    def hang(self, seconds):
        time.sleep(float(seconds))

    def lengthen_next_step(self, seconds):
        forward = self.runner.forward

        def run(*args):
            del forward.run
            deadline, matrix = time.monotonic() + float(seconds), torch.ones(256, 256)
            while time.monotonic() < deadline:
                matrix @ matrix
            return forward.run(*args)

        forward.run = run

    def slow_down_steps(self, seconds):
        run = self.runner.forward.run
        self.runner.forward.run = lambda *args: time.sleep(float(seconds)) or run(*args)


def tiny_server(folder, *flags, log, **environment):
    if FAULTS in flags:
        paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(_ROOT))))
        environment |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": paths}
    named = f"--served-model-name={MODEL}", f"--tokenizer={SMOL}"
    return serve(folder, *named, *SMALL, *flags, log=log, **environment)


def call(server, method, *args):
    body = {"method": method, "args": list(map(str, args))}
    server.http.post(f"{server.url}/collective_rpc", json=body).raise_for_status()


def completion(max_tokens=4, **options):
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return (
        {"model": MODEL, "prompt": list(range(3, 43)), "max_tokens": max_tokens} | greedy | options
    )


def complete(server, **options):
    return server.http.post(f"{server.url}/v1/completions", json=completion(**options))


def tokens_of(answer):
    return answer["choices"][0]["token_ids"]


def health(server):
    """Return what `/health` says on a new connection: "ready", another status, or "closed"."""
    try:
        response = httpx.get(f"{server.url}/health")
    except httpx.TransportError:
        return "closed"
    assert response.status_code in (200, 503)
    return "ready" if response.status_code == 200 else response.json()["status"]


def samples(server):
    families = text_string_to_metric_families(server.http.get(f"{server.url}/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(server, name, **labels):
    """Return the sum of the series of `vllm:piton_<name>` that have these labels."""
    matching = [
        sample.value
        for sample in samples(server)
        if sample.name == f"vllm:piton_{name}" and labels.items() <= sample.labels.items()
    ]
    assert matching
    return sum(matching)


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)


@contextmanager
def half_sent(server, body):
    """Yield a function that sends the body of an accepted request, and returns the answer."""
    content = json.dumps(body).encode()
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        f"Expect: 100-continue\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    with connect(server) as connection, connection.makefile("rb") as replies:
        connection.sendall(head.encode())
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"

        def finish():
            connection.sendall(content)
            return json.loads(replies.read().partition(b"\r\n\r\n")[2])

        yield finish


def processes_named(server, name):
    return [process for process in server.processes() if name in " ".join(process.cmdline())]


def _has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def warnings_in(log):
    """Return the lines that warn or report an error, in vLLM's, torch's or Python's format.

    vLLM's line on the host's limit of open files is left out: its advice is sound.
    """
    lines = log.read_text().splitlines()
    return [line for line in lines if _ALARMING.search(line) and "Found ulimit of" not in line]


def exit_status(server, processes):
    """Wait until the server and all of its `processes` have ended, and return its exit status."""
    status = server.process.wait(60)
    for process in processes:
        wait_for(partial(_has_ended, process))
    return status
