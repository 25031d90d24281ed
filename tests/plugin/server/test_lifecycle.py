"""`/health`, draining and the exit status of a real `vllm serve`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.plugin.server.support import (
    FAULTS,
    call,
    complete,
    completion,
    connect,
    exit_status,
    half_sent,
    health,
    processes_named,
    tiny_server,
    tokens_of,
    total,
)
from tests.support.server import wait_for
from vllm_piton.plugin.server.liveness import FROZEN_SECONDS

pytestmark = pytest.mark.full

TP = ("--tensor-parallel-size=2",)
DP = "--data-parallel-size=2", "--enable-expert-parallel"
API_SERVERS = ("--api-server-count=2",)
LAYOUTS = pytest.mark.parametrize(
    ("family", "flags"),
    [("llama", ()), ("llama", TP), ("mixtral", DP), ("llama", API_SERVERS)],
    ids=["one process", "TP", "DP and EP", "two API servers"],
)
# The promise of docs/guides/monitoring.md.
SEEN_WITHIN = 30


def stream(server, stack, **options):
    """Return the lines of a stream whose first token has come."""
    body = completion(stream=True, **options)
    response = stack.enter_context(
        server.http.stream("POST", f"{server.url}/v1/completions", json=body)
    )
    lines = filter(None, response.iter_lines())
    next(lines)
    return lines


@LAYOUTS
def test_draining_finishes_what_was_accepted_and_refuses_the_rest(tiny, tmp_path, family, flags):
    flags = *flags, FAULTS, "--shutdown-timeout=120"
    with tiny_server(tiny(family), *flags, log=tmp_path / "log") as server, ExitStack() as stack:
        processes, expected = server.processes(), tokens_of(complete(server).json())
        # Each API server gets every report, but the steps are counted once.
        counted = {"name": "steps_total", "kind": "prefill", "rank": "0"}
        wait_for(lambda: total(server, **counted) == 1)
        call(server, "slow_down_steps", 0.1)
        lines = stream(server, stack, max_tokens=30)
        unread = [stack.enter_context(half_sent(server, completion())) for _ in range(4)]
        server.process.terminate()
        wait_for(lambda: {health(server) for _ in range(8)} == {"draining"})
        server.process.terminate()
        refused = httpx.post(f"{server.url}/v1/completions", json=completion())
        assert (refused.status_code, refused.json()["status"]) == (503, "draining")
        assert refused.headers["Retry-After"] == "1"
        *_, last, done = lines
        assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
        assert [tokens_of(finish()) for finish in unread] == [expected] * 4
        assert exit_status(server, processes) == 0


def test_a_request_that_outlasts_the_timeout_gets_an_error(tiny, tmp_path):
    flags = FAULTS, "--shutdown-timeout=2"
    with tiny_server(tiny("llama"), *flags, log=tmp_path / "log") as server, ExitStack() as stack:
        call(server, "slow_down_steps", 0.5)
        processes, lines = server.processes(), stream(server, stack, max_tokens=200)
        stack.enter_context(half_sent(server, completion()))
        server.process.terminate()
        *tokens, error, _ = lines
        assert len(tokens) > 1
        assert "error" in json.loads(error.removeprefix("data: "))
        assert exit_status(server, processes) == 0


def test_a_draining_prefill_server_waits_until_its_kv_cache_is_fetched(tiny, tmp_path):
    def side(role):
        config = {"kv_connector": "PitonConnector", "kv_role": f"kv_{role}", "kv_port": 0}
        config |= {"kv_load_failure_policy": "fail", "kv_connector_extra_config": {"lease": 100}}
        flags = f"--kv-transfer-config={json.dumps(config)}", "--shutdown-timeout=120"
        return tiny_server(tiny("llama"), *flags, log=tmp_path / role)

    with side("producer") as prefill, side("consumer") as decode:
        processes = prefill.processes()
        answer = complete(prefill, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        prefill.process.terminate()
        # Longer than an engine without transfers would get.
        time.sleep(20)
        assert health(prefill) == "draining"
        params = answer.json()["kv_transfer_params"]
        assert len(tokens_of(complete(decode, kv_transfer_params=params).json())) == 4
        wait_for(lambda: total(decode, "transfer_received_bytes_total") > 0)
        assert exit_status(prefill, processes) == 0


def test_an_idle_server_ends_although_clients_connect_as_it_stops(tiny, tmp_path):
    with tiny_server(tiny("llama"), log=tmp_path / "log") as server, ExitStack() as stack:
        processes = server.processes()
        server.process.terminate()
        # uvicorn misses a connection that it accepts just as it closes the others.
        with suppress(OSError):
            for _ in range(5000):
                stack.enter_context(connect(server))
                time.sleep(0.002)
        assert exit_status(server, processes) == 0


@LAYOUTS
def test_a_server_whose_engine_dies_exits_with_a_failure(tiny, tmp_path, family, flags):
    with tiny_server(tiny(family), *flags, log=tmp_path / "log") as server:
        processes = server.processes()
        processes_named(server, "Worker" if flags == TP else "EngineCore")[-1].kill()
        assert exit_status(server, processes) == 1


def test_a_server_that_outlives_its_engine_says_dead(tiny, tmp_path):
    keep = {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}
    with tiny_server(tiny("llama"), log=tmp_path / "log", **keep) as server:
        processes = server.processes()
        server.engine().kill()
        wait_for(lambda: health(server) == "dead")
        assert complete(server).status_code == 503
        server.process.terminate()
        assert exit_status(server, processes) == 1


@pytest.mark.parametrize("flags", [(), TP], ids=["one process", "TP"])
def test_a_long_step_is_not_frozen_but_a_hang_and_a_stop_in_a_step_are(tiny, tmp_path, flags):
    with (
        tiny_server(tiny("llama"), *flags, FAULTS, log=tmp_path / "log") as server,
        ThreadPoolExecutor() as pool,
    ):
        hang = pool.submit(call, server, "hang", SEEN_WITHIN)
        wait_for(lambda: health(server) == "frozen", SEEN_WITHIN)
        hang.result()
        wait_for(lambda: health(server) == "ready")

        call(server, "lengthen_next_step", 200)
        answer = pool.submit(complete, server)
        for _ in range(FROZEN_SECONDS + 10):
            time.sleep(1)
            assert health(server) == "ready"
        assert not answer.done()

        processes = server.processes()
        server.engine().suspend()
        wait_for(lambda: health(server) == "frozen", SEEN_WITHIN)
        server.process.terminate()
        assert answer.result().status_code == 500
        assert exit_status(server, processes) == 1


@pytest.mark.parametrize(
    ("family", "flags", "name"),
    [("llama", TP, "Worker"), ("llama", DP[:1], "EngineCore"), ("mixtral", DP, "EngineCore")],
    ids=["a TP worker", "a dense DP engine", "an MoE DP engine"],
)
def test_one_stopped_process_of_an_idle_server_is_seen_and_ends_it(
    tiny, tmp_path, family, flags, name
):
    limit = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "10"}
    with tiny_server(tiny(family), *flags, log=tmp_path / "log", **limit) as server:
        processes = server.processes()
        processes_named(server, name)[-1].suspend()
        wait_for(lambda: health(server) == "frozen", SEEN_WITHIN)
        assert exit_status(server, processes) == 1
