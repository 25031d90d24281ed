"""Servers that join and leave a running proxy, by a watched file and by DNS."""

import json
import socket

import pytest
import uvloop

from tests.proxy.fakes import (
    DONE,
    FakeServer,
    async_test,
    client_of,
    metric,
    open_stream,
    post,
    started,
    until,
    wait_until_healthy,
)


@async_test
async def test_servers_join_and_leave_by_a_file(tmp_path, caplog):
    prefill, old, new, file = FakeServer(1), FakeServer(), FakeServer(), tmp_path / "servers.json"
    file.write_text(json.dumps({"decode": [old.url]}))
    old.finish_stream.clear()
    async with (
        started(prefill, old, new),
        client_of(servers_file=file, frozen_timeout=0.5) as client,
    ):
        streams = [await open_stream(client) for _ in range(2)]
        file.write_text('{"decode": [')
        await until(lambda: "The servers stay as they were" in caplog.text)
        assert await post(client) == (200, old.answer)

        file.write_text(json.dumps({"prefill": [prefill.url], "decode": [f"{new.url}/v1"]}))
        await wait_until_healthy(client, prefill=1, decode=1)
        for _ in range(2):
            assert await post(client) == (200, new.answer)
        assert await metric(client, "server_state", url=old.url) == 0
        # A server that has left is still watched, for the sake of its streams.
        old.health = {"status": "frozen"}
        for stream in streams:
            assert "was lost" in await stream.text()


@async_test
async def test_servers_join_and_leave_by_dns(monkeypatch, caplog):
    first = FakeServer()
    second = FakeServer(host="127.0.0.2", port=first.port)
    answer, resolve = socket.gaierror(socket.EAI_NONAME, "unknown"), uvloop.Loop.getaddrinfo

    async def getaddrinfo(loop, name, port, **options):
        if name == "decode.test" and isinstance(answer, OSError):
            raise answer
        hosts = answer if name == "decode.test" else [name]
        return [entry for host in hosts for entry in await resolve(loop, host, port, **options)]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", getaddrinfo)
    first.finish_stream.clear()
    url = f"dns+http://decode.test:{first.port}"
    async with started(first, second), client_of(decode=(url,)) as client:
        assert (await post(client))[0] == 503
        answer = [first.host]
        await wait_until_healthy(client, decode=1)
        stream = await open_stream(client)
        answer = [first.host, second.host]
        await wait_until_healthy(client, decode=2)

        answer = socket.gaierror(socket.EAI_AGAIN, "the resolver is away")
        await until(lambda: "the resolver is away" in caplog.text)
        assert await post(client) == (200, second.answer)
        answer = socket.gaierror(socket.EAI_NONAME, "unknown")
        await wait_until_healthy(client, decode=0)
        first.finish_stream.set()
        assert await stream.read() == DONE


@pytest.mark.parametrize("prefix", ["", "dns+"])
@async_test
async def test_a_name_works_with_the_systems_resolver(prefix):
    decode = FakeServer()
    url = f"{prefix}http://localhost:{decode.port}"
    async with started(decode), client_of(decode=(url,)) as client:
        await wait_until_healthy(client, decode=1)
        assert await post(client) == (200, decode.answer)
