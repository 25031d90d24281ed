"""The proxy, before small servers whose answers the tests decide."""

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
def quick_checks(monkeypatch):
    monkeypatch.setattr(servers, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(servers, "ANSWER_SECONDS", 1)


def in_a_loop(test):
    return wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), 30)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


class Served:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def start(self, app):
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        await self._runner.cleanup()


class Backend(Served):
    """It answers once `go` is set. A stream gives its first event before `go_on`."""

    def __init__(self, engines=0):
        super().__init__()
        self.calls, self.cancelled, self.status, self._engines = [], 0, 200, engines
        self.go, self.go_on, self.awake = asyncio.Event(), asyncio.Event(), asyncio.Event()
        for each in (self.go, self.go_on, self.awake):
            each.set()

    async def start(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._answer)
        await super().start(app)

    async def _answer(self, request):
        await self.awake.wait()
        if request.path == "/health":
            return web.Response()
        if request.path == "/query":
            cards = {str(n): {"engine_id": f"card {n}"} for n in range(self._engines)}
            return web.json_response(cards or {"detail": "Not Found"}, status=200 if cards else 404)
        body = await request.json() if request.can_read_body else {}
        self.calls.append((request.path, request.headers, body))
        try:
            return await self._generate(request, body)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def _generate(self, request, body):
        if not body.get("stream") or self.status != 200:
            await self.go.wait()
            return web.json_response({"by": self.url}, status=self.status, headers={"X-Own": "1"})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event, data in ((self.go, b"data: 1\n\n"), (self.go_on, b"data: [DONE]\n\n")):
            await event.wait()
            await response.write(data)
        return response


@asynccontextmanager
async def proxied(prefills, decodes):
    async with AsyncExitStack() as stack:
        for each in (*prefills, *decodes):
            await each.start()
            stack.push_async_callback(each.stop)
        front = Served()
        await front.start(
            Proxy(*([each.url for each in own] for own in (prefills, decodes))).application()
        )
        stack.push_async_callback(front.stop)
        yield await stack.enter_async_context(aiohttp.ClientSession(front.url))


async def post(client, path=COMPLETIONS, headers=None, **body):
    async with client.post(path, json=body, headers=headers) as answer:
        return answer.status, await answer.text()


async def alive(client, **counts):
    while await (await client.get("/health")).json() != counts:
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/chat/completions"])
@in_a_loop
async def test_both_sides_are_called_at_once_with_the_clients_authorization(path):
    prefill, decode = Backend(engines=1), Backend()
    prefill.go.clear()
    asked = {
        "prompt": "é\ud800",
        "max_completion_tokens": 9,
        "min_tokens": 5,
        "stream": True,
        "n": 2,
    }
    async with proxied([prefill], [decode]) as client:
        decode.go.clear()
        forged = {"kv_transfer_params": {"remote_engine_id": "mine"}, "stream_options": {}}
        call = asyncio.create_task(
            post(client, path, {"Authorization": "Bearer k"}, **asked, **forged)
        )
        await until(lambda: prefill.calls and decode.calls)
        decode.go.set()
        assert await call == (200, "data: 1\n\ndata: [DONE]\n\n")
    (*_, first), (*_, second) = prefill.calls + decode.calls
    for own, headers, _ in prefill.calls + decode.calls:
        assert (own, headers["Authorization"]) == (path, "Bearer k")
    name = {"transfer_id": first["kv_transfer_params"]["transfer_id"]}
    assert first.pop("kv_transfer_params") == name | {"do_remote_decode": True}
    assert first == {"prompt": "é\ud800", "max_tokens": 1, "stream": False, "n": 2}
    assert second.pop("kv_transfer_params") == name | {
        "do_remote_prefill": True,
        "remote_engine_id": "card 0",
    }
    assert second == asked | {"stream_options": {}}


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_status_is_passed_on(status, stream):
    prefill, decode = Backend(1), Backend()
    decode.status = status
    async with proxied([prefill], [decode]) as client:
        assert await post(client, stream=stream) == (status, json.dumps({"by": decode.url}))
        models = await client.get("/v1/models")
        assert (models.status, models.headers["X-Own"]) == (status, "1")
        metrics = await (await client.get("/metrics")).text()
    assert f'requests_total{{route="/v1/completions",status="{status}"}} 1.0' in metrics


@in_a_loop
async def test_a_refusal_by_prefill_is_passed_on_and_its_failure_is_not():
    prefill, decode = Backend(1), Backend()
    decode.go.clear()
    async with proxied([prefill], [decode]) as client:
        prefill.status = 400
        assert await post(client, stream=True) == (400, json.dumps({"by": prefill.url}))
        prefill.status = 500
        call = asyncio.create_task(post(client))
        await until(lambda: decode.calls and "kv_transfer_params" not in decode.calls[-1][2])
        decode.go.set()
        assert (await call)[0] == 200


@pytest.mark.parametrize("stage", ["waiting", "streaming"])
@in_a_loop
async def test_a_cancellation_reaches_both_sides(stage):
    prefill, decode = Backend(1), Backend()
    prefill.go.clear()
    (decode.go if stage == "waiting" else decode.go_on).clear()
    async with proxied([prefill], [decode]) as client:
        call = asyncio.create_task(post(client, stream=True))
        await until(lambda: prefill.calls and decode.calls)
        await asyncio.sleep(0.05)
        call.cancel()
        await until(lambda: prefill.cancelled == decode.cancelled == 1)
        metrics = await (await client.get("/metrics")).text()
    assert {line.split()[-1] for line in metrics.splitlines() if "server_load{" in line} == {"0.0"}


@in_a_loop
async def test_the_least_loaded_engines_are_picked():
    prefill, decodes = Backend(engines=2), [Backend(), Backend()]
    async with proxied([prefill], decodes) as client:
        prefill.go.clear()
        decodes[0].go.clear()
        long = asyncio.create_task(post(client, prompt="x" * 10_000))
        await until(lambda: prefill.calls)
        decodes[1].go.clear()
        short = asyncio.create_task(post(client, prompt="x"))
        await until(lambda: len(prefill.calls) == 2)
        decodes[1].go.set()
        await short
        decodes[1].go.clear()
        third = asyncio.create_task(post(client, prompt="x"))
        await until(lambda: len(prefill.calls) == 3 and len(decodes[1].calls) == 2)
        assert [headers["X-data-parallel-rank"] for _, headers, _ in prefill.calls] == [
            "0",
            "1",
            "1",
        ]
        assert decodes[1].calls[-1][2]["kv_transfer_params"]["remote_engine_id"] == "card 1"
        long.cancel()
        third.cancel()


@in_a_loop
async def test_dead_servers_are_dropped_and_taken_back():
    prefill, decodes = Backend(1), [Backend(), Backend()]
    async with proxied([prefill], decodes) as client:
        await prefill.stop()
        await decodes[0].stop()
        assert await post(client) == (200, json.dumps({"by": decodes[1].url}))
        await alive(client, prefill=0, decode=1)
        await post(client)
        assert "kv_transfer_params" not in decodes[1].calls[-1][2]
        await decodes[1].stop()
        assert (await post(client))[0] == 503
        await alive(client, prefill=0, decode=0)
        assert (await client.get("/health")).status == 503

        for each in (prefill, *decodes):
            await each.start()
        await alive(client, prefill=1, decode=2)
        prefill.go.clear()
        decodes[0].go.clear()
        call = asyncio.create_task(post(client))
        await until(lambda: prefill.calls)
        call.cancel()


@in_a_loop
async def test_a_frozen_server_holds_up_no_request():
    prefill, decode = Backend(1), Backend()
    async with proxied([prefill], [decode]) as client:
        prefill.awake.clear()
        decode.go.clear()
        decode.go_on.clear()
        call = asyncio.create_task(post(client, stream=True))
        await until(lambda: len(decode.calls) == 2)
        assert "kv_transfer_params" not in decode.calls[1][2]
        decode.go.set()
        decode.awake.clear()
        status, text = await call
    assert status == 200 and text.startswith("data: 1") and "The decode server was lost." in text


@in_a_loop
async def test_what_prefill_cannot_help_with_goes_to_decode_alone():
    prefill, decode = Backend(1), Backend()
    async with proxied([prefill], [decode]) as client:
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
    ids=["cut", "list", "bytes", "deep", "large", "marked"],
)
@in_a_loop
async def test_a_bad_body_gets_a_clear_error(content, status):
    async with proxied([], [Backend()]) as client:
        answer = await client.post(COMPLETIONS, data=io.BytesIO(content or bytes(65 << 20)))
        assert answer.status == status
        assert status == 200 or (await answer.json())["error"]["code"] == status


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://", "http://a:b", "http://u:p@a", "ftp://a"]
)
def test_a_bad_address_is_named(url, capsys):
    with pytest.raises(SystemExit):
        main(["proxy", "--decode", url])
    assert f"such as http://HOST:PORT: {url!r}" in capsys.readouterr().err
