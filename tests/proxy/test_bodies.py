"""Request bodies at the proxy: how it finds their fields, and its limits on them."""

import asyncio
import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.proxy.fakes import (
    COMPLETIONS,
    FakeServer,
    async_test,
    open_stream,
    post,
    proxy_client,
    until_metric,
)
from vllm_piton.proxy import bodies, json_fields
from vllm_piton.proxy.apis import RequestError

TEXT = st.text('"\\{}[],: aé😀\ud800\n', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def edited(content, changes, dropped=()):
    parts = asyncio.run(json_fields.find_fields(bytearray(content))).edited(changes, dropped)
    return json.loads(b"".join(content[x.start : x.stop] if type(x) is range else x for x in parts))


@given(st.dictionaries(TEXT, VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(2, 40))
def test_fields_are_edited_as_in_the_decoded_object(body, indent, window):
    content, dropped = json.dumps(body, indent=indent).encode(), list(body)[:1]
    with mock.patch.object(json_fields, "_WINDOW_BYTES", window):
        expected = {k: v for k, v in body.items() if k not in dropped} | {"a": 1}
        assert edited(content, {"a": 1}, dropped) == expected
        with pytest.raises(RequestError):
            edited(content[: window % len(content)], {})


def test_a_field_is_dropped_however_it_is_spelled():
    assert edited(b'{"ab": 1, "\\u0061b": 2, "c": 3, "c": 4}', {}, ["ab"]) == {"c": 4}


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"{} {}", 400),
        (b"\xff\xff\xff", 400),
        (b'{"a": ' + b"[" * 10**5, 400),
        (json.dumps(dict.fromkeys(range(300))).encode(), 400),
        (None, 413),
        (b"\xef\xbb\xbf{}", 200),
        (b'{"logit_bias": {"1": -Infinity}}', 200),
    ],
    ids=["truncated", "list", "two", "not-utf8", "deep", "wide", "large", "bom", "infinity"],
)
@async_test
async def test_a_bad_body_gets_a_clear_error(content, status):
    async with proxy_client([], [FakeServer()]) as client:
        response = await client.post(COMPLETIONS, data=io.BytesIO(content or bytes(65 << 20)))
        assert response.status == status
        assert status == 200 or (await response.json())["error"]["code"] == status


@async_test
async def test_a_compressed_body_counts_at_its_full_size():
    async with proxy_client([], [decode := FakeServer()], max_body_bytes=10**5) as client:
        for size, status in ((10**4, 200), (10**7, 413)):
            content = gzip.compress(json.dumps({"prompt": "x" * size}).encode())
            headers = {"Content-Encoding": "gzip"}
            assert (await client.post(COMPLETIONS, data=content, headers=headers)).status == status
    assert [x.body for x in decode.calls] == [{"prompt": "x" * 10**4}]


@async_test
async def test_open_bodies_are_bounded_in_sum_and_a_stream_holds_none():
    prefill, decode, prompt = FakeServer(1), FakeServer(), "x" * 400_000
    decode.finish_stream.clear()
    async with proxy_client([prefill], [decode], max_open_body_bytes=10**6) as client:
        streams = []
        for _ in range(3):
            streams.append(await open_stream(client, prompt=prompt))
            await until_metric(client, 0, "open_body_bytes")
        decode.respond.clear()
        held = [asyncio.create_task(post(client, prompt=prompt)) for _ in range(2)]
        await until_metric(client, 2 * len(json.dumps({"prompt": prompt})), "open_body_bytes")
        refused = await client.post(COMPLETIONS, json={"prompt": prompt})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        held.pop().cancel()
        decode.respond.set()
        assert (await held[0])[0] == (await post(client, prompt=prompt))[0] == 200
        await until_metric(client, 0, "open_body_bytes")
    assert {x.body["prompt"] for x in prefill.calls + decode.calls} == {prompt}


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 100\r\n\r\n{", b"408"),
        (b"X-Name: \xe9\r\nContent-Length: 2\r\n\r\n{}", b"400"),
        (b"Content-Encoding: gzip\r\nContent-Length: 20\r\n\r\n" + b"x" * 20, b"400"),
    ],
    ids=["stalled", "header", "encoding"],
)
@async_test
async def test_a_stalled_or_garbled_request_ends(rest, status, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_TIMEOUT_SECONDS", 0.2)
    async with proxy_client([], [FakeServer()]) as client:
        url = (await client.get("/live")).url
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: proxy\r\n" + rest)
        assert (await reader.readline()).split()[1] == status
        writer.close()
        await until_metric(client, 0, "open_body_bytes")


@async_test
async def test_a_trickling_upload_ends(monkeypatch):
    async def trickle():
        while True:
            yield b" "
            await asyncio.sleep(0.02)

    monkeypatch.setattr(bodies, "UPLOAD_TIMEOUT_SECONDS", 0.3)
    async with proxy_client([], [FakeServer()]) as client:
        async with client.post(COMPLETIONS, data=trickle()) as response:
            assert response.status == 408
        await until_metric(client, 0, "open_body_bytes")


@async_test
async def test_large_bodies_leave_room_for_small_ones():
    decode, content = FakeServer(), b"{}".ljust(2 << 20)
    decode.respond.clear()
    limits = {"max_body_bytes": len(content), "max_open_body_bytes": 2 * len(content)}
    async with proxy_client([], [decode], **limits) as client:
        held = asyncio.create_task(client.post(COMPLETIONS, data=io.BytesIO(content)))
        await until_metric(client, len(content), "open_body_bytes")
        assert (await client.post(COMPLETIONS, data=io.BytesIO(content))).status == 503
        small = asyncio.create_task(post(client))
        await until_metric(client, len(content) + 2, "open_body_bytes")
        decode.respond.set()
        assert (await held).status == (await small)[0] == 200
