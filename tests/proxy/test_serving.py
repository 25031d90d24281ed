"""`make serve-split` with a real model, through `piton proxy` and through vllm-router."""

import os
import re
import signal

import anthropic
import httpx
import psutil
import pytest

from tests.support.engines import SMOL
from tests.support.server import COMMANDS, Server, free_port, running, serve_split, wait_for

full = pytest.mark.full
FLAGS = "--dtype=float32", "--max-model-len=1024", "--kv-cache-memory-bytes=256M", "--api-key=none"
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman and his cat. " * 3
LOADS = "vllm:piton_transfer_seconds_count"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        with serve_split(SMOL, *FLAGS, log=tmp_path_factory.mktemp("split") / "log") as started:
            yield started


def chat(server, question, stream):
    messages = [{"role": "user", "content": question}]
    response = server.client.chat.completions.create(
        model=SMOL, messages=messages, temperature=0, max_tokens=8, stream=stream
    )
    if stream:
        return "".join(x.choices[0].delta.content or "" for x in response)
    return response.choices[0].message.content


def complete(server, prompt, stream=False, **options):
    body = {"model": SMOL, "prompt": prompt, "temperature": 0, "max_tokens": 8} | options
    response = server.client.completions.create(**body, stream=stream)
    if stream:
        return "".join(x.choices[0].text for x in response)
    return [x.text for x in response.choices]


def respond(server, question, stream, **options):
    response = server.client.responses.create(
        model=SMOL, input=question, temperature=0, max_output_tokens=8, stream=stream, **options
    )
    if stream:
        return "".join(x.delta for x in response if x.type == "response.output_text.delta")
    return response.output_text


def message(server, question, stream):
    client = anthropic.Anthropic(base_url=server.url, auth_token="none", max_retries=0)
    messages, greedy = [{"role": "user", "content": question}], {"temperature": 0}
    response = client.messages.create(
        model=SMOL, messages=messages, max_tokens=8, stream=stream, extra_body=greedy
    )
    if stream:
        return "".join(x.delta.text for x in response if x.type == "content_block_delta")
    return response.content[0].text


def assert_transfers(servers, router, send, loads=1):
    """Check that `send` gives the prefill server's own text through `router`, by KV transfer."""
    before = servers.decode.metric(LOADS)
    assert (output := send(router)) and output == send(servers.prefill)
    wait_for(lambda: servers.decode.metric(LOADS) == before + loads, 5)
    wait_for(lambda: servers.prefill.metric("vllm:kv_cache_usage_perc") == 0, 5)
    assert servers.decode.metric("vllm:piton_transfer_failures_total") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endpoint", [chat, complete, respond, message])
def test_the_proxy_gives_a_single_servers_output(servers, endpoint, stream):
    prompt = f"{endpoint.__name__}, {stream}: {STORY}"
    assert_transfers(servers, servers.proxy, lambda server: endpoint(server, prompt, stream))


def test_a_stored_response_is_read_and_continued(servers):
    def converse(server):
        first = server.client.responses.create(
            model=SMOL, input=f"Stored: {STORY}", temperature=0, max_output_tokens=8
        )
        assert server.client.responses.retrieve(first.id).output_text == first.output_text
        return respond(server, "Who lived there?", stream=False, previous_response_id=first.id)

    assert_transfers(servers, servers.proxy, converse)


def test_a_background_response_completes(servers):
    responses = servers.proxy.client.responses
    queued = responses.create(model=SMOL, input="Hi", max_output_tokens=2, background=True)
    wait_for(lambda: responses.retrieve(queued.id).output_text, 20)


def test_other_routes_pass_as_they_are(servers):
    body, key = {"model": SMOL, "prompt": STORY}, {"Authorization": "Bearer none"}
    for method, path in (("POST", "/tokenize"), ("GET", "/version"), ("GET", "/v1/completions")):
        ours, direct = (
            httpx.request(method, x.url + path, json=body, headers=key)
            for x in (servers.proxy, servers.decode)
        )
        assert (ours.status_code, ours.content) == (direct.status_code, direct.content)


def test_the_proxys_health_checks_stay_out_of_the_servers_logs(servers):
    httpx.get(f"{servers.decode.url}/health?from=test")
    wait_for(lambda: "/health?from=test" in servers.decode.log.read_text(), 5)
    assert not re.search(r'from=piton-proxy HTTP/1.1" 200', servers.decode.log.read_text())


def test_the_api_key_also_guards_the_routes_that_vllm_leaves_open(servers):
    body = {"model": SMOL, "prompt": "Hi", "max_tokens": 1}
    for path in ("/invocations", "/tokenize"):
        assert httpx.post(servers.decode.url + path, json=body).status_code == 200
        for headers, status in (
            ({}, 401),
            ({"Authorization": "Bearer wrong"}, 401),
            ({"Authorization": "Bearer none"}, 200),
        ):
            response = httpx.post(servers.proxy.url + path, json=body, headers=headers)
            assert response.status_code == status


def test_several_prompts_with_several_choices(servers):
    options = {"n": 2, "temperature": 1, "seed": 3}
    prompts = [f"Story {i}: {STORY}" for i in range(2)]
    assert_transfers(servers, servers.proxy, lambda server: complete(server, prompts, **options), 4)


def test_client_errors_pass_through(servers):
    url, key = servers.proxy.url, {"Authorization": "Bearer none"}
    assert httpx.get(f"{url}/v1/models").status_code == 401
    assert servers.proxy.client.models.list().data[0].id == SMOL
    for changes, status in (({"max_tokens": 5000}, 400), ({"model": "other"}, 404)):
        body = {"model": SMOL, "prompt": "Hi"} | changes
        assert httpx.post(f"{url}/v1/completions", json=body, headers=key).status_code == status


def test_a_client_disconnect_frees_both_servers_blocks(servers):
    body = {"model": SMOL, "prompt": STORY * 9, "max_tokens": 400}
    with pytest.raises(httpx.ReadTimeout):
        key = {"Authorization": "Bearer none"}
        httpx.post(f"{servers.proxy.url}/v1/completions", json=body, headers=key, timeout=0.3)
    before = servers.decode.metric("vllm:generation_tokens_total")
    # This request runs after the cancelled one, so that one is over by then.
    complete(servers.proxy, "Hello there")
    for server in (servers.prefill, servers.decode):
        wait_for(lambda server=server: server.metric("vllm:kv_cache_usage_perc") == 0, 10)
    assert servers.decode.metric("vllm:generation_tokens_total") == before + 8


@pytest.mark.parametrize("mode", ["nixl", "mooncake"])
def test_vllm_router_works_in_place_of_the_proxy(servers, tmp_path, mode):
    port, prefill = free_port(), servers.prefill.url
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1"
    flags += f" --prometheus-port {free_port()}"
    flags += f" --vllm-pd-disaggregation --kv-connector {mode} --decode {servers.decode.url}"
    flags += f" --prefill {prefill} {prefill.rpartition(':')[2]}"
    with running(
        [COMMANDS / "vllm-router", *flags.split()], log := tmp_path / "log", OPENAI_API_KEY="none"
    ) as process:
        wait_for((router := Server(process, port, log)).is_up)
        assert_transfers(
            servers, router, lambda server: chat(server, f"{mode}: {STORY}", stream=True)
        )


def assert_ctrl_c_stops_all(proxy, others=()):
    started = [*proxy.processes(), *others]
    proxy.interrupt()
    assert proxy.process.wait(60) == 0

    def is_gone(process):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    wait_for(lambda: all(map(is_gone, started)), 10)


def test_decode_goes_on_without_prefill_and_ctrl_c_stops_the_rest(servers):
    expected = complete(servers.prefill, f"Alone: {STORY}")
    (prefill,) = (
        p for p in servers.proxy.process.children() if "kv_producer" in " ".join(p.cmdline())
    )
    os.killpg(prefill.pid, signal.SIGKILL)
    assert complete(servers.proxy, f"Alone: {STORY}") == expected
    assert_ctrl_c_stops_all(servers.proxy)


@full
def test_the_example_starts_and_stops_a_store(tmp_path):
    with serve_split(SMOL, *FLAGS, "--transport=datasystem", log=tmp_path / "log") as servers:
        assert_transfers(servers, servers.proxy, lambda server: complete(server, STORY))
        store = psutil.Process(int(re.search(r"PID: (\d+)", servers.proxy.log.read_text())[1]))
        assert_ctrl_c_stops_all(servers.proxy, [store])
