"""The P/D proxy's routing, retries and cancellation, in front of fake servers."""

import asyncio
import io
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import wraps

import aiohttp
import pytest
from aiohttp import web

from tests.support.server import free_port
from vllm_piton.cli.main import main
from vllm_piton.proxy import servers
from vllm_piton.proxy.app import Proxy

COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def fast_health_checks(monkeypatch):
    monkeypatch.setattr(servers, "HEALTH_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(servers, "HEALTH_TIMEOUT_SECONDS", 1)


def async_test(test):
    return wraps(test)(lambda **kwargs: asyncio.run(asyncio.wait_for(test(**kwargs), 30)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class LocalServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def start(self, app):
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        await self._runner.cleanup()


class FakeServer(LocalServer):
    """A stand-in for a vLLM server, with `engines` DP ranks on `/query`.

    It waits for `awake` before any route, `respond` before a response or a stream's first event,
    and `finish_stream` before the last event.
    """

    def __init__(self, engines=0):
        super().__init__()
        self.calls, self.cancelled, self.status, self._engines = [], 0, 200, engines
        self.respond, self.finish_stream, self.awake = (
            asyncio.Event(),
            asyncio.Event(),
            asyncio.Event(),
        )
        for event in (self.respond, self.finish_stream, self.awake):
            event.set()

    async def start(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        await super().start(app)

    async def _handle(self, request):
        await self.awake.wait()
        if request.path == "/health":
            return web.Response()
        if request.path == "/query":
            engines = {str(n): {"engine_id": f"engine {n}"} for n in range(self._engines)}
            return web.json_response(
                engines or {"detail": "Not Found"}, status=200 if engines else 404
            )
        body = await request.json() if request.can_read_body else {}
        self.calls.append((request.path, request.headers, body))
        try:
            return await self._generate(request, body)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def _generate(self, request, body):
        if not body.get("stream") or self.status != 200:
            await self.respond.wait()
            return web.json_response({"by": self.url}, status=self.status, headers={"X-Own": "1"})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event, data in (
            (self.respond, b"data: 1\n\n"),
            (self.finish_stream, b"data: [DONE]\n\n"),
        ):
            await event.wait()
            await response.write(data)
        return response


@asynccontextmanager
async def proxy_client(prefills, decodes):
    async with AsyncExitStack() as stack:
        for server in (*prefills, *decodes):
            await server.start()
            stack.push_async_callback(server.stop)
        proxy = LocalServer()
        await proxy.start(
            Proxy(
                *([server.url for server in group] for group in (prefills, decodes))
            ).application()
        )
        stack.push_async_callback(proxy.stop)
        yield await stack.enter_async_context(aiohttp.ClientSession(proxy.url))


async def post(client, path=COMPLETIONS, headers=None, **body):
    async with client.post(path, json=body, headers=headers) as response:
        return response.status, await response.text()


async def wait_until_healthy(client, **counts):
    while await (await client.get("/health")).json() != counts:
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/chat/completions"])
@async_test
async def test_both_sides_are_called_at_once_with_the_clients_authorization(path):
    prefill, decode = FakeServer(engines=1), FakeServer()
    prefill.respond.clear()
    body = {
        "prompt": "é\ud800",
        "max_completion_tokens": 9,
        "min_tokens": 5,
        "stream": True,
        "n": 2,
    }
    async with proxy_client([prefill], [decode]) as client:
        decode.respond.clear()
        forged = {"kv_transfer_params": {"remote_engine_id": "mine"}, "stream_options": {}}
        call = asyncio.create_task(
            post(client, path, {"Authorization": "Bearer k"}, **body, **forged)
        )
        await until(lambda: prefill.calls and decode.calls)
        decode.respond.set()
        assert await call == (200, "data: 1\n\ndata: [DONE]\n\n")
    (*_, prefill_body), (*_, decode_body) = prefill.calls + decode.calls
    for called_path, headers, _ in prefill.calls + decode.calls:
        assert (called_path, headers["Authorization"]) == (path, "Bearer k")
    transfer_id = {"transfer_id": prefill_body["kv_transfer_params"]["transfer_id"]}
    assert prefill_body.pop("kv_transfer_params") == transfer_id | {"do_remote_decode": True}
    assert prefill_body == {"prompt": "é\ud800", "max_tokens": 1, "stream": False, "n": 2}
    assert decode_body.pop("kv_transfer_params") == transfer_id | {
        "do_remote_prefill": True,
        "remote_engine_id": "engine 0",
    }
    assert decode_body == body | {"stream_options": {}}


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
@async_test
async def test_the_decode_servers_status_and_headers_are_relayed(status, stream):
    prefill, decode = FakeServer(1), FakeServer()
    decode.status = status
    async with proxy_client([prefill], [decode]) as client:
        assert await post(client, stream=stream) == (status, json.dumps({"by": decode.url}))
        models = await client.get("/v1/models")
        assert (models.status, models.headers["X-Own"]) == (status, "1")
        metrics = await (await client.get("/metrics")).text()
    assert f'requests_total{{route="/v1/completions",status="{status}"}} 1.0' in metrics


@async_test
async def test_a_prefill_4xx_is_relayed_and_a_5xx_falls_back_to_decode():
    prefill, decode = FakeServer(1), FakeServer()
    decode.respond.clear()
    async with proxy_client([prefill], [decode]) as client:
        prefill.status = 400
        assert await post(client, stream=True) == (400, json.dumps({"by": prefill.url}))
        prefill.status = 500
        call = asyncio.create_task(post(client))
        await until(lambda: decode.calls and "kv_transfer_params" not in decode.calls[-1][2])
        decode.respond.set()
        assert (await call)[0] == 200


@pytest.mark.parametrize("phase", ["waiting", "streaming"])
@async_test
async def test_a_cancellation_reaches_both_sides(phase):
    prefill, decode = FakeServer(1), FakeServer()
    prefill.respond.clear()
    (decode.respond if phase == "waiting" else decode.finish_stream).clear()
    async with proxy_client([prefill], [decode]) as client:
        call = asyncio.create_task(post(client, stream=True))
        await until(lambda: prefill.calls and decode.calls)
        await asyncio.sleep(0.05)
        call.cancel()
        await until(lambda: prefill.cancelled == decode.cancelled == 1)
        metrics = await (await client.get("/metrics")).text()
    assert {line.split()[-1] for line in metrics.splitlines() if "server_load{" in line} == {"0.0"}


@async_test
async def test_the_least_loaded_engines_are_picked():
    prefill, decodes = FakeServer(engines=2), [FakeServer(), FakeServer()]
    async with proxy_client([prefill], decodes) as client:
        prefill.respond.clear()
        decodes[0].respond.clear()
        long = asyncio.create_task(post(client, prompt="x" * 10_000))
        await until(lambda: prefill.calls)
        decodes[1].respond.clear()
        short = asyncio.create_task(post(client, prompt="x"))
        await until(lambda: len(prefill.calls) == 2)
        decodes[1].respond.set()
        await short
        decodes[1].respond.clear()
        third = asyncio.create_task(post(client, prompt="x"))
        await until(lambda: len(prefill.calls) == 3 and len(decodes[1].calls) == 2)
        assert [headers["X-data-parallel-rank"] for _, headers, _ in prefill.calls] == [
            "0",
            "1",
            "1",
        ]
        assert decodes[1].calls[-1][2]["kv_transfer_params"]["remote_engine_id"] == "engine 1"
        long.cancel()
        third.cancel()


@async_test
async def test_dead_servers_are_dropped_and_used_again_once_healthy():
    prefill, decodes = FakeServer(1), [FakeServer(), FakeServer()]
    async with proxy_client([prefill], decodes) as client:
        await prefill.stop()
        await decodes[0].stop()
        assert await post(client) == (200, json.dumps({"by": decodes[1].url}))
        await wait_until_healthy(client, prefill=0, decode=1)
        await post(client)
        assert "kv_transfer_params" not in decodes[1].calls[-1][2]
        await decodes[1].stop()
        assert (await post(client))[0] == 503
        await wait_until_healthy(client, prefill=0, decode=0)
        assert (await client.get("/health")).status == 503

        for server in (prefill, *decodes):
            await server.start()
        await wait_until_healthy(client, prefill=1, decode=2)
        prefill.respond.clear()
        decodes[0].respond.clear()
        call = asyncio.create_task(post(client))
        await until(lambda: prefill.calls)
        call.cancel()


@async_test
async def test_a_frozen_server_holds_up_no_request():
    prefill, decode = FakeServer(1), FakeServer()
    async with proxy_client([prefill], [decode]) as client:
        prefill.awake.clear()
        decode.respond.clear()
        decode.finish_stream.clear()
        call = asyncio.create_task(post(client, stream=True))
        await until(lambda: len(decode.calls) == 2)
        assert "kv_transfer_params" not in decode.calls[1][2]
        decode.respond.set()
        decode.awake.clear()
        status, text = await call
    assert status == 200 and text.startswith("data: 1") and "The decode server was lost." in text


@async_test
async def test_prompt_logprobs_and_beam_search_go_to_decode_alone():
    prefill, decode = FakeServer(1), FakeServer()
    async with proxy_client([prefill], [decode]) as client:
        for body in (
            {"prompt_logprobs": 0},
            {"echo": True, "logprobs": 0},
            {"use_beam_search": True},
        ):
            await post(client, **body)
            assert decode.calls[-1][2] == body
    assert not prefill.calls


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xff\xff", 400),
        (b"[" * 10**5, 400),
        (None, 413),
        (b"\xef\xbb\xbf{}", 200),
    ],
    ids=["truncated", "list", "not-utf8", "deep", "large", "byte-order-mark"],
)
@async_test
async def test_a_bad_body_gets_a_clear_error(content, status):
    async with proxy_client([], [FakeServer()]) as client:
        response = await client.post(COMPLETIONS, data=io.BytesIO(content or bytes(65 << 20)))
        assert response.status == status
        assert status == 200 or (await response.json())["error"]["code"] == status


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://", "http://a:b", "http://u:p@a", "ftp://a"]
)
def test_a_bad_server_url_is_refused_by_name(url, capsys):
    with pytest.raises(SystemExit):
        main(["proxy", "--decode", url])
    assert f"such as http://HOST:PORT: {url!r}" in capsys.readouterr().err
