"""Which routes pass the proxy, and to which servers."""

import json
import re
from pathlib import Path

import aiohttp
import pytest
import vllm
from aiohttp import WSMsgType, web
from vllm.entrypoints.serve.middleware.authenticate import GUARDED_PREFIX
from yarl import URL

from tests.proxy.fakes import (
    MESSAGES,
    RESPONSES,
    FakeServer,
    async_test,
    client_of,
    metric,
    post,
    proxy_client,
    until_state,
)
from vllm_piton.proxy.api_key import GUARDED_PREFIXES
from vllm_piton.proxy.routes import OWN, Kind, find_route

_ROUTE = re.compile(r'(?:router\.(?:get|post|put|delete|websocket)|add_api_route)\(\s*"(/.*?)"')


def test_every_route_of_the_installed_vllm_is_known():
    folder = Path(vllm.__file__).parent / "entrypoints"
    paths = {x: file for file in folder.rglob("*.py") for x in _ROUTE.findall(file.read_text())}
    assert len(paths) > 60
    for path, file in paths.items():
        kind = find_route("POST", re.sub(r"\{\w+\}", "id", path), ()).kind
        assert kind is not Kind.UNKNOWN or path in OWN, path
        if {"dev", "rl", "lora", "profile"} & set(file.relative_to(folder).parts):
            assert kind is Kind.FORBIDDEN, path


@pytest.mark.parametrize("size", [0, 100, 300_000])
@async_test
async def test_another_route_reaches_one_decode_server_unchanged(size):
    prefill, decode = FakeServer(1), FakeServer()
    content, path = bytes(range(100)) * (size // 100), "/v1/audio/transcriptions?a=%2F+b"
    headers = {"Content-Type": "multipart/form-data; boundary=x", "X-Name": "é"}
    async with proxy_client([prefill], [decode]) as client:
        response = await client.post(URL(path, encoded=True), data=content, headers=headers)
        assert (response.status, await response.text()) == (200, decode.answer)
    (call,) = prefill.calls + decode.calls
    assert (call.path, call.body) == (path, content) and headers.items() <= call.headers.items()


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/load_lora_adapter", 403),
        ("/%73leep", 403),
        ("/adapters/mine", 403),
        ("/sleep/", 404),
        ("/v1/responses/..%2F..%2Fsleep", 404),
        ("/a%0Ab", 404),
    ],
)
@async_test
async def test_an_administrative_or_unknown_route_does_not_pass(path, status):
    decode = FakeServer()
    async with proxy_client([], [decode], allowed_routes={"/wake_up"}) as client:
        response = await client.post(URL(path, encoded=True))
        assert response.status == (await response.json())["error"]["code"] == status
        assert await metric(client, "requests_total", route="other") == (status == 404)
    assert not decode.calls


@async_test
async def test_an_allowed_administrative_route_reaches_every_server():
    servers, path = [FakeServer(1), FakeServer(), FakeServer()], "/v1/load_lora_adapter"
    async with proxy_client(servers[:1], servers[1:], allowed_routes={path, "/plugin"}) as client:
        status, text = await post(client, path, lora_name="a")
        assert status == 200 and [x.calls[0].body for x in servers] == [{"lora_name": "a"}] * 3
        assert [x["body"]["by"] for x in json.loads(text)["servers"]] == [x.url for x in servers]
        assert await post(client, "/plugin") == (200, servers[1].answer)
        await servers[2].stop()
        status, text = await post(client, path)
    assert status == 502 and [x["status"] for x in json.loads(text)["servers"]] == [200, 200, 502]


@async_test
async def test_the_proxys_own_error_is_in_the_format_of_the_routes_api():
    async with client_of(decode=(FakeServer().url,)) as client:
        status, text = await post(client, MESSAGES)
        assert (await client.get("/ping")).status == 503
        assert (await client.get("/live")).status == 200
    error = {"type": "api_error", "message": "No decode server is up."}
    assert (status, json.loads(text)) == (503, {"type": "error", "error": error})


def test_vllm_guards_the_routes_that_the_proxy_leaves_to_it():
    assert set(GUARDED_PREFIXES) <= set(GUARDED_PREFIX)


@pytest.mark.parametrize("path", ["/invocations", "/tokenize", "/sleep", "/plugin"])
@pytest.mark.parametrize(("verdict", "status"), [(200, 200), (401, 401), (500, 503)])
@async_test
async def test_a_route_that_vllm_leaves_open_needs_the_api_key(path, verdict, status):
    async def handle(request, _):
        return web.Response(status=verdict if request.path == "/v1/models" else 200)

    decode = FakeServer()
    decode.handler = handle
    async with proxy_client([], [decode], allowed_routes={"/sleep", "/plugin"}) as client:
        assert (await post(client, path, {"Authorization": "Bearer k"}))[0] == status
    assert [x.path for x in decode.calls] == ["/v1/models", *[path] * (status == 200)]
    assert decode.calls[0].headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize("path", ["/invocations", "/inference/v1/generate", "/cohere/v2/chat"])
@async_test
async def test_a_clients_transfer_params_reach_no_server(path):
    params, body = {"kv_transfer_params": {}}, {"sampling_params": {"extra_args": {"a": 1}}}
    async with proxy_client([], [decode := FakeServer()]) as client:
        assert (await post(client, path, sampling_params={"extra_args": params}))[0] == 400
        assert (await post(client, path, **body, **params))[0] == 200
    assert [x.body for x in decode.calls if x.path == path] == [body]


def storing_server():
    server, stored = FakeServer(), set()

    async def handle(request, body):
        wanted = body.get("previous_response_id") if body else request.path.split("/")[3]
        if wanted and wanted not in stored:
            return web.Response(status=404)
        stored.add(name := body["request_id"] if body else wanted)
        return web.Response(text=name)

    server.handler = handle
    return server


@async_test
async def test_a_stored_response_is_found_by_any_proxy():
    owner, *others = decodes = [storing_server() for _ in range(6)]
    async with proxy_client([], decodes) as first:
        _, name = await post(first, RESPONSES, input="Hi")
        async with client_of(decode=tuple(x.url for x in reversed(decodes))) as client:
            assert (await post(client, RESPONSES, previous_response_id=name))[0] == 200
            assert await (await client.get(f"{RESPONSES}/{name}")).text() == name
            assert not any(x.calls for x in others)

            await post(first, RESPONSES, request_id="mine")
            assert await (await client.post(f"{RESPONSES}/mine/cancel")).text() == "mine"
            assert (await client.get(f"{RESPONSES}/nobodys")).status == 404

            owner.health = {"status": "draining"}
            await until_state(client, owner, "draining")
            assert (await client.get(f"{RESPONSES}/{name}")).status == 200
            assert (await post(client, RESPONSES, previous_response_id=name))[0] == 503


@pytest.mark.parametrize("end", ["closed", "killed", "frozen"])
@async_test
async def test_a_websocket_passes_both_ways_and_ends_with_its_server(end):
    async def echo(request, _):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(request.headers["Authorization"])
        async for message in socket:
            await (socket.send_bytes(message.data) if message.data else socket.close(code=4000))
        return socket

    refusing, decode = FakeServer(), FakeServer()
    refusing.status, decode.handler = 503, echo
    async with proxy_client([], [refusing, decode], frozen_timeout=0.5) as client:
        socket = await client.ws_connect("/v1/realtime", headers={"Authorization": "key"})
        await socket.send_bytes(b"audio")
        assert (await socket.receive_str(), await socket.receive_bytes()) == ("key", b"audio")
        if end == "closed":
            await socket.send_bytes(b"")
        elif end == "killed":
            await decode.stop()
        else:
            decode.health = {"status": "frozen"}
        message = await socket.receive()
        assert (message.type, message.data) == (WSMsgType.CLOSE, 4000 if end == "closed" else 1011)

        refusing.status = 403
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await client.ws_connect("/v1/realtime")
