"""What the proxy does about servers that drain, fail, fall behind or freeze."""

import asyncio
import json

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.proxy.fakes import (
    CHAT,
    COMPLETIONS,
    DONE,
    FIRST,
    MESSAGES,
    RESPONSES,
    WHOLE_STREAM,
    FakeServer,
    async_test,
    metric,
    open_stream,
    post,
    proxy_client,
    until,
    until_metric,
    until_state,
)
from vllm_piton.proxy import servers

LOST = "The decode server was lost."


def event(data, name=None):
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n").encode()


ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}]})
CREATED = event({"type": "response.created", "sequence_number": 0}, "response.created")
ERROR = event({"error": {"message": "No KV cache", "type": "InternalServerError", "code": 500}})


@pytest.fixture
def soon_late(monkeypatch):
    monkeypatch.setattr(servers, "LATE_SECONDS", 0.5)


@pytest.mark.parametrize("health", [{"status": "draining"}, {}], ids=["piton", "plain vllm"])
@async_test
async def test_a_draining_server_gets_no_new_work_and_finishes_its_streams(health):
    leaving, other = FakeServer(), FakeServer()
    leaving.finish_stream.clear()
    async with proxy_client([], [leaving, other]) as client:
        stream = await open_stream(client)
        leaving.health = health
        await until_state(client, leaving, "draining" if health else "down")
        for _ in range(3):
            assert await post(client) == (200, other.answer)
        leaving.finish_stream.set()
        assert await stream.read() == DONE and len(leaving.calls) == 1


@async_test
async def test_a_server_that_has_stopped_listening_finishes_its_streams():
    leaving = FakeServer()
    leaving.finish_stream.clear()
    async with proxy_client([], [leaving]) as client:
        stream = await open_stream(client)
        await leaving.site.stop()
        await until_state(client, leaving, "down")
        leaving.finish_stream.set()
        assert await stream.read() == DONE


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("stream", [False, True])
@async_test
async def test_a_refusal_or_an_error_is_retried_on_another_server(status, stream):
    bad, good = FakeServer(), FakeServer()
    bad.status = status
    async with proxy_client([], [bad, good]) as client:
        assert await post(client, stream=stream) == (200, WHOLE_STREAM if stream else good.answer)
        assert await metric(client, "retries_total", role="decode") == len(bad.calls) == 1


@pytest.mark.parametrize("max_retries", [0, 2])
@async_test
async def test_retries_are_bounded(max_retries):
    decodes = [FakeServer() for _ in range(5)]
    for server in decodes:
        server.status = 500
    async with proxy_client([], decodes, max_retries=max_retries) as client:
        assert await post(client) == (500, decodes[max_retries].answer)
    assert sum(len(x.calls) for x in decodes) == max_retries + 1


@async_test
async def test_the_last_retry_needs_no_prefill_server():
    prefills, decode = [FakeServer(1) for _ in range(5)], FakeServer()
    for server in prefills:
        server.status = 503

    async def wait_for_kv_cache(_, body):
        await asyncio.sleep(60 * ("kv_transfer_params" in body))
        return web.Response(text="alone")

    decode.handler = wait_for_kv_cache
    async with proxy_client(prefills, [decode]) as client:
        assert await post(client) == (200, "alone")
    assert sum(len(x.calls) for x in prefills) == 3


@pytest.mark.parametrize(
    ("path", "failure"),
    [
        (COMPLETIONS, None),
        (COMPLETIONS, ERROR + DONE),
        (COMPLETIONS, event({"choices": [{"text": "", "finish_reason": "abort"}]}) + DONE),
        (CHAT, ROLE + ERROR + DONE),
        (MESSAGES, event({}, "message_start") + event({"error": {"type": "api_error"}}, "error")),
        (RESPONSES, CREATED),
    ],
    ids=["status", "event", "abort", "chat", "messages", "responses"],
)
@async_test
async def test_a_failed_kv_transfer_is_retried_without_that_prefill_server(path, failure):
    async def fail_to_load(request, body):
        if "kv_transfer_params" not in body:
            return web.Response(body=FIRST + DONE, content_type="text/event-stream")
        if failure is None:
            return web.Response(status=500)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(failure)
        if path == RESPONSES:
            request.transport.close()
        return response

    decode = FakeServer()
    decode.handler = fail_to_load
    async with proxy_client([FakeServer(1)], [decode]) as client:
        assert await post(client, path, stream=True) == (200, WHOLE_STREAM)


@async_test
async def test_a_clients_error_in_a_stream_is_not_retried_and_the_last_failure_is_relayed():
    first, second = FakeServer(), FakeServer()
    first.first = event({"error": {"message": "Bad grammar", "code": 400}})
    async with proxy_client([], [first, second]) as client:
        assert await post(client, stream=True) == (200, (first.first + DONE).decode())
        assert not second.calls
        first.first = second.first = ERROR
        assert await post(client, stream=True) == (200, (ERROR + DONE).decode())


@pytest.mark.parametrize(
    ("tokens", "is_stopping", "is_retried"), [(0, False, True), (3, True, True), (3, False, False)]
)
@async_test
async def test_an_abort_is_retried_unless_it_is_the_operators(tokens, is_stopping, is_retried):
    aborted = {"choices": [{"finish_reason": "abort"}], "usage": {"completion_tokens": tokens}}

    async def abort(*_):
        first.health = {"status": "draining"} if is_stopping else None
        return web.json_response(aborted)

    first, second = FakeServer(), FakeServer()
    first.handler = abort
    async with proxy_client([], [first, second]) as client:
        assert await post(client) == (200, second.answer if is_retried else json.dumps(aborted))


@pytest.mark.parametrize("status", [200, 400])
@async_test
async def test_a_keep_alive_comment_reaches_the_client_and_still_allows_a_retry(status):
    first, second = FakeServer(), FakeServer()
    first.opening, second.status = b": keep-alive\n\n" + ROLE, status
    first.respond.clear()
    async with proxy_client([], [first, second]) as client:
        response = await client.post(CHAT, json={"stream": True})
        assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        await first.stop()
        rest = await response.text()
    assert rest == WHOLE_STREAM if status == 200 else '"code": 400' in rest


@async_test
async def test_a_background_streams_first_event_is_not_held_back():
    decode = FakeServer()
    decode.opening = CREATED
    decode.respond.clear()
    async with proxy_client([], [decode]) as client:
        response = await client.post(RESPONSES, json={"stream": True, "background": True})
        assert await response.content.readuntil(b"\n\n") == CREATED
        response.close()


@pytest.mark.usefixtures("soon_late")
@async_test
async def test_a_late_health_check_stops_only_new_work():
    busy, other = FakeServer(), FakeServer()
    async with proxy_client([], [busy, other]) as client:
        busy.finish_stream.clear()
        stream = await open_stream(client)
        other.status = 503
        busy.respond.clear()
        heavy = asyncio.create_task(post(client))
        await until(lambda: len(busy.calls) == 2)
        other.status = 200
        busy.awake.clear()
        await until_state(client, busy, "late")
        assert await post(client) == (200, other.answer)

        other.health = {"status": "draining"}
        await until_state(client, other, "draining")
        assert (await client.get("/health")).status == 200
        waiting = asyncio.create_task(post(client))
        await asyncio.sleep(0.3)
        for gate in (busy.awake, busy.respond, busy.finish_stream):
            gate.set()
        assert await stream.read() == DONE
        assert await heavy == await waiting == (200, busy.answer)
    assert (busy.cancelled, len(busy.calls)) == (0, 3)


@pytest.mark.usefixtures("soon_late")
@pytest.mark.parametrize("verdict", ["frozen", "dead", "silence"])
@async_test
async def test_a_frozen_server_ends_its_streams_and_its_other_requests_move(verdict):
    frozen, other = FakeServer(), FakeServer()
    other.health = {"status": "draining"}
    seconds = 600 if verdict == "dead" else 1.5
    async with proxy_client([], [frozen, other], frozen_timeout=seconds) as client:
        frozen.finish_stream.clear()
        stream = await open_stream(client)
        frozen.respond.clear()
        not_begun = [asyncio.create_task(post(client, stream=x)) for x in (False, True)]
        await until(lambda: len(frozen.calls) == 3)
        other.health = None
        await until_state(client, other, "up")
        if verdict == "silence":
            frozen.awake.clear()
        else:
            frozen.health = {"status": verdict}
        assert LOST in await stream.text()
        assert await asyncio.gather(*not_begun) == [(200, other.answer), (200, WHOLE_STREAM)]
        assert await metric(client, "cut_responses_total") == 1

        frozen.health, other.health = None, {"status": "draining"}
        frozen.awake.set()
        frozen.respond.set()
        await until_state(client, frozen, "up")
        await until_state(client, other, "draining")
        assert await post(client) == (200, frozen.answer)


@pytest.mark.full
@pytest.mark.usefixtures("soon_late")
@async_test
async def test_a_server_that_still_streams_is_not_frozen():
    async def trickle(request, _):
        busy.awake.clear()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(25):
            await response.write(FIRST)
            await asyncio.sleep(0.1)
        return response

    busy = FakeServer()
    busy.handler = trickle
    async with proxy_client([], [busy], frozen_timeout=1.5) as client:
        assert await post(client, stream=True) == (200, FIRST.decode() * 25)


@async_test
async def test_an_engine_that_recovers_from_a_freeze_keeps_its_requests():
    slow, other = FakeServer(), FakeServer()
    slow.finish_stream.clear()
    async with proxy_client([], [slow, other]) as client:
        stream = await open_stream(client)
        slow.health = {"status": "frozen"}
        await until_state(client, slow, "frozen")
        for _ in range(2):
            assert await post(client) == (200, other.answer)
        slow.health = None
        await until_state(client, slow, "up")
        slow.finish_stream.set()
        assert await stream.read() == DONE


@async_test
async def test_keep_alive_comments_do_not_hide_a_frozen_engine():
    async def only_comments(request, _):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(FIRST)
        frozen.health = {"status": "frozen"}
        while True:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.02)

    frozen = FakeServer()
    frozen.handler = only_comments
    async with proxy_client([], [frozen], frozen_timeout=0.5) as client:
        assert LOST in (await post(client, stream=True))[1]


@async_test
async def test_a_frozen_prefill_server_holds_up_no_request():
    prefill, decode = FakeServer(1), FakeServer()
    prefill.respond.clear()
    decode.respond.clear()
    async with proxy_client([prefill], [decode], frozen_timeout=0.5) as client:
        call = asyncio.create_task(post(client))
        await until(lambda: prefill.calls and decode.calls)
        prefill.health = {"status": "frozen"}
        await until(lambda: "kv_transfer_params" not in decode.calls[-1].body)
        decode.respond.set()
        assert await call == (200, decode.answer)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@async_test
async def test_each_apis_own_client_raises_for_a_stream_that_is_lost_within_an_event(path):
    output = {
        CHAT: event({"choices": [{"delta": {"content": "Hi"}}]}),
        RESPONSES: event({"type": "response.output_text.delta", "sequence_number": 6}, "x"),
        MESSAGES: event({"type": "content_block_stop", "index": 0}, "content_block_stop"),
    }
    decode = FakeServer()
    decode.first = output[path] + b'data: {"half'
    decode.finish_stream.clear()
    async with proxy_client([], [decode]) as client:
        url = (await client.get("/live")).url.origin()
        if path == MESSAGES:
            sdk = anthropic.AsyncAnthropic(base_url=str(url), api_key="none")
            stream = sdk.messages.create(model="m", messages=[], max_tokens=1, stream=True)
        else:
            sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
            stream = (
                sdk.responses.create(model="m", input="", stream=True)
                if path == RESPONSES
                else sdk.chat.completions.create(model="m", messages=[], stream=True)
            )
        async with sdk:
            await anext(events := await stream)
            raw = await client.post(path, json={"stream": True})
            await decode.stop()
            with pytest.raises((openai.APIError, anthropic.APIError), match=LOST):
                await anext(events)
        if path == RESPONSES:
            last = (await raw.text()).rpartition("data: ")[2]
            assert (
                openai.types.responses.ResponseErrorEvent.model_validate_json(last).sequence_number
                == 7
            )


@async_test
async def test_a_large_answer_that_is_lost_does_not_look_complete():
    async def half_an_answer(request, _):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(bytes(2 << 20))
        await asyncio.Event().wait()

    decode = FakeServer()
    decode.handler = half_an_answer
    async with proxy_client([], [decode]) as client:
        response = await client.post(COMPLETIONS, json={})
        await decode.stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


@async_test
async def test_a_stream_that_its_server_ends_with_an_error_counts_as_cut():
    decode = FakeServer()
    async with proxy_client([], [decode]) as client:
        decode.first = b'data: {"choices": [{"text": "error"}]}\n\n'
        await post(client, stream=True)
        assert await metric(client, "cut_responses_total") == 0
        decode.first += b'data: {"error": {"code": 500}}\n\n'
        assert await post(client, stream=True) == (200, (decode.first + DONE).decode())
        await until_metric(client, 1, "cut_responses_total")
