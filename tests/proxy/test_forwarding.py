"""The P/D proxy's two calls, its load balancing and cancellation, in front of fake servers."""

import asyncio
import json

import pytest

from tests.proxy.fakes import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    FakeServer,
    async_test,
    metric,
    post,
    proxy_client,
    until,
    wait_until_healthy,
)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES])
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


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt_logprobs": 0}),
        (COMPLETIONS, {"echo": True, "logprobs": 0}),
        (COMPLETIONS, {"use_beam_search": True}),
        (CHAT, {"truncate_prompt_tokens": -1}),
        (RESPONSES, {"request_id": "mine", "previous_response_id": "resp_1"}),
        (RESPONSES, {"request_id": "mine", "background": True}),
        (RESPONSES, {"request_id": "mine", "truncation": "auto"}),
        (RESPONSES, {"request_id": "mine", "tools": [{"type": "code_interpreter"}]}),
    ],
)
@async_test
async def test_what_a_prefill_server_cannot_help_with_goes_to_decode_alone(path, body):
    prefill, decode = FakeServer(1), FakeServer()
    async with proxy_client([prefill], [decode]) as client:
        await post(client, path, **body, kv_transfer_params={"do_remote_prefill": True})
    assert (prefill.calls, decode.calls[0].body) == ([], body)


@async_test
async def test_a_response_is_stored_only_on_the_decode_server():
    prefill, decode = FakeServer(1), FakeServer()
    body = {"input": "Hi", "max_output_tokens": 50, "tools": [{"type": "function"}]}
    decode.respond.clear()
    async with proxy_client([prefill], [decode]) as client:
        call = asyncio.create_task(post(client, RESPONSES, **body))
        await until(lambda: prefill.calls)
        decode.respond.set()
        await call
    (prefill_body, decode_body) = (x.calls[0].body for x in (prefill, decode))
    assert prefill_body.pop("kv_transfer_params")["do_remote_decode"]
    assert prefill_body == body | {"max_output_tokens": 1, "store": False, "stream": False}
    assert decode_body.pop("kv_transfer_params")["do_remote_prefill"]
    assert decode_body.pop("request_id").startswith("resp_") and decode_body == body


def document(number, length=4000):
    return f"Document {number}. " + "word " * (length // 5)


async def prefill_of(client, prefills, decode, **body):
    """Send a request, and return the index of the prefill server that got it."""
    before = [len(x.calls) for x in prefills]
    decode.respond.clear()
    call = asyncio.create_task(post(client, CHAT, **body))
    await until(lambda: [len(x.calls) for x in prefills] != before)
    decode.respond.set()
    await call
    return next(i for i, x in enumerate(prefills) if len(x.calls) > before[i])


@pytest.mark.parametrize("affinity", [True, False])
@async_test
async def test_a_conversation_stays_on_the_prefill_server_that_has_its_prefix(affinity):
    prefills, decode = [FakeServer(1) for _ in range(3)], FakeServer()
    chats = [[{"role": "user", "content": document(number)}] for number in range(2)]
    picked = [[], []]
    async with proxy_client(prefills, [decode], prefix_affinity=affinity) as client:
        for turn in range(3):
            for messages, servers in zip(chats, picked, strict=True):
                messages.append({"role": "user", "content": f"Question {turn}"})
                servers.append(await prefill_of(client, prefills, decode, messages=messages))
        matched = await metric(client, "prefill_matched_bytes_total")
        share = matched / await metric(client, "prefill_bytes_total")
    assert picked == ([[0, 0, 0], [1, 1, 1]] if affinity else [[0, 2, 1], [1, 0, 2]])
    assert 0.6 < share < 2 / 3 if affinity else share == 0


@pytest.mark.parametrize("change", ["cache_salt", "model", "restart"])
@async_test
async def test_a_prefix_counts_only_where_its_kv_cache_could_be_used(change):
    prefills, decode = [FakeServer(1), FakeServer(1)], FakeServer()
    async with proxy_client(prefills, [decode]) as client:
        for _ in range(2):
            assert await prefill_of(client, prefills, decode, prompt=document(0)) == 0
        if change == "restart":
            prefills[0].health = {"status": "draining"}
            await wait_until_healthy(client, prefill=1)
            prefills[0].health, prefills[0].engine_name = None, "new"
            await wait_until_healthy(client, prefill=2)
        matched = await metric(client, "prefill_matched_bytes_total")
        await prefill_of(client, prefills, decode, prompt=document(0), **{change: "other"})
        assert await metric(client, "prefill_matched_bytes_total") == matched > 4000


@async_test
async def test_a_long_queue_outweighs_a_prefix():
    prefills, decode = [FakeServer(1), FakeServer(1)], FakeServer()
    for server in (*prefills, decode):
        server.respond.clear()
    async with proxy_client(prefills, [decode]) as client:
        calls = []
        for number in range(8):
            prompt = document(0, 1000) + document(number, 1000)
            calls.append(asyncio.create_task(post(client, prompt=prompt)))
            await until(lambda: sum(len(x.calls) for x in prefills) == len(calls))
        assert [len(x.calls) for x in prefills] == [4, 4]
        decode.respond.set()
        await asyncio.gather(*calls)
