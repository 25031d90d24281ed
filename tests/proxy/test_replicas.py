"""`piton proxy` in front of two real replicas of a tiny model."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.plugin.server.support import FAULTS, call, completion, tiny_server
from tests.support.server import COMMANDS, Server, free_port, running, wait_for

pytestmark = pytest.mark.full
LONG = 20_000


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    logs, port = tmp_path_factory.mktemp("replicas"), free_port()
    longer = json.dumps({"max_position_embeddings": 2 * LONG})
    flags = FAULTS, f"--hf-overrides={longer}", f"--max-model-len={2 * LONG}"
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(tiny_server(tiny("llama"), *flags, log=logs / name))
            for name in "ab"
        ]
        command = [COMMANDS / "piton", "proxy", f"--port={port}", "--decode"]
        command += [*(x.url for x in replicas), "--allow-route=/reset_prefix_cache"]
        proxy = Server(stack.enter_context(running(command, logs / "proxy")), port, logs / "proxy")
        wait_for(lambda: proxy.is_up() and httpx.get(f"{proxy.url}/health").json()["decode"] == 2)
        yield SimpleNamespace(proxy=proxy, replicas=replicas)


def test_an_administrative_route_reaches_every_replica(fleet):
    assert httpx.post(f"{fleet.proxy.url}/reset_prefix_cache").status_code == 200
    for replica in fleet.replicas:
        wait_for(lambda x=replica: "Successfully reset prefix cache" in x.log.read_text(), 5)


def test_streams_outlive_a_heavy_request_and_a_late_health_check(fleet):
    url = f"{fleet.proxy.url}/v1/completions"
    for replica in fleet.replicas:
        call(replica, "slow_down_steps", 0.1)

    def last_events():
        text = httpx.post(url, json=completion(200, stream=True), timeout=300).text
        return text.strip().split("\n\n")[-2:]

    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(last_events) for _ in range(4)]
        wait_for(lambda: all(x.metric("vllm:num_requests_running") for x in fleet.replicas))
        # How long the request below blocks a server depends on the CPU, so this one is stopped.
        fleet.replicas[0].process.suspend()
        wait_for(lambda: "is late" in fleet.proxy.log.read_text(), 15)
        time.sleep(2)
        fleet.replicas[0].process.resume()
        heavy = completion(1, prompt=[3 + i % 100 for i in range(LONG)], prompt_logprobs=20)
        (choice,) = httpx.post(url, json=heavy, timeout=300).json()["choices"]
        assert len(choice["prompt_logprobs"]) == LONG
        for last, done in (stream.result() for stream in streams):
            assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
