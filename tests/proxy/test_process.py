"""`piton proxy` as a process: its flags, its signals and its memory."""

import asyncio
import io
import json
import re
import signal
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.proxy.fakes import (
    COMPLETIONS,
    DONE,
    FakeServer,
    async_test,
    open_stream,
    post,
    started,
    until,
    wait_until_healthy,
)
from tests.support.server import COMMANDS, free_port, running
from vllm_piton.cli.main import main

full = pytest.mark.full


@asynccontextmanager
async def proxy_process(folder, *flags, **environment):
    port, log = free_port(), folder / "log"
    command = [COMMANDS / "piton", "proxy", f"--port={port}", *flags]
    with running(command, log, **environment) as process:
        await until(lambda: "listens on" in log.read_text() or process.poll() is not None)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
            yield process, client
    assert "Traceback" not in log.read_text()


async def exit_status(process):
    await until(lambda: process.poll() is not None)
    return process.returncode


@async_test
async def test_sigterm_lets_open_requests_finish(tmp_path):
    decode = FakeServer()
    flags = "--decode", decode.url, "--shutdown-timeout=600"
    async with started(decode), proxy_process(tmp_path, *flags) as (process, client):
        decode.finish_stream.clear()
        stream = await open_stream(client)
        decode.respond.clear()
        call = asyncio.create_task(post(client))
        await until(lambda: len(decode.calls) == 2)
        process.terminate()
        await wait_until_healthy(client, status="draining")
        assert (await client.get("/health")).status == (await post(client))[0] == 503
        assert (await client.get("/live")).status == 200
        decode.respond.set()
        assert await call == (200, decode.answer)
        decode.finish_stream.set()
        assert await stream.read() == DONE
        assert await exit_status(process) == 0


@pytest.mark.parametrize(
    ("seconds", "signals"),
    [
        (0.2, [signal.SIGTERM]),
        pytest.param(600, [signal.SIGTERM] * 2, marks=full),
        pytest.param(600, [signal.SIGINT], marks=full),
    ],
)
@async_test
async def test_requests_that_outlast_the_drain_end_with_an_error(tmp_path, seconds, signals):
    decode = FakeServer()
    flags = "--decode", decode.url, f"--shutdown-timeout={seconds}"
    async with started(decode), proxy_process(tmp_path, *flags) as (process, client):
        decode.finish_stream.clear()
        stream = await open_stream(client)
        decode.respond.clear()
        call = asyncio.create_task(post(client))
        await until(lambda: len(decode.calls) == 2)
        for number in signals:
            process.send_signal(number)
            await until(lambda: "Draining" in (tmp_path / "log").read_text())
        status, text = await call
        assert status == 503 and "shutting down" in text and "shutting down" in await stream.text()
        assert await exit_status(process) == 0


def kibibytes(process, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.parametrize(
    ("start", "unit", "end"),
    [
        (b"[", b"1234,", b"1]"),
        pytest.param('"😀'.encode(), b"word\\n", b'"', marks=full),
        pytest.param(b"[", b'{"role":"user","content":"Hi"},', b"{}]", marks=full),
    ],
    ids=["token ids", "text", "messages"],
)
@async_test
async def test_a_body_costs_at_most_four_times_its_size(tmp_path, start, unit, end):
    content = b'{"prompt":' + start + unit * (60_000_000 // len(unit)) + end + b"}"
    sizes = []

    async def count(request):
        if request.method == "POST":
            sizes.append(sum([len(piece) async for piece in request.content.iter_any()]))
            await until(lambda: len(sizes) == 2)
        return web.Response()

    prefill, decode = FakeServer(), FakeServer()
    prefill._handle = decode._handle = count
    flags = "--prefill", prefill.url, "--decode", decode.url
    async with started(prefill, decode), proxy_process(tmp_path, *flags) as (process, client):
        before = kibibytes(process, "VmRSS")
        assert (await client.post(COMPLETIONS, data=io.BytesIO(content))).status == 200
        cost = (kibibytes(process, "VmHWM") - before) * 1024 / len(content)
    print(f"The body cost {cost:.2f} times its size.")
    assert min(sizes) > len(content) and cost <= 4


@full
@async_test
async def test_a_tls_server_from_dns_is_checked_against_its_name(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    command += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    await (decode := FakeServer()).start(ssl_context=context)
    flags = f"--decode=dns+https://localhost:{decode.port}"
    async with proxy_process(tmp_path, flags, SSL_CERT_FILE=str(certificate)) as (_, client):
        assert await post(client) == (200, decode.answer)
    await decode.stop()


@pytest.mark.parametrize(
    "url",
    ["localhost:8000", "http://", "http://a:b", "http://u:p@a", "ftp://a", "dns+a", "http://a..b"],
)
def test_a_bad_server_url_is_refused_by_name(url, capsys):
    with pytest.raises(SystemExit):
        main(["proxy", "--decode", url])
    assert f"such as http://HOST:PORT: {url!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --decode URL or --servers-file"),
        ("--port 65536", "not a port"),
        ("--shutdown-timeout nan", "not 0 or more seconds"),
        ("--frozen-timeout inf", "not 5 or more seconds"),
        ("--max-retries -1", "not 0 or more"),
        ("--allow-route sleep", "not a path"),
        ("--servers-file {file} --max-body-size 300", "more than --max-open-bodies 256"),
        ("--servers-file {file}", "not a server's address"),
        ("--servers-file {file}.absent", "it is not a file"),
    ],
)
def test_a_bad_flag_is_refused_with_the_way_out(flags, message, tmp_path, capsys):
    (file := tmp_path / "servers.json").write_text(json.dumps({"decode": ["localhost"]}))
    with suppress(SystemExit):
        assert main(["proxy", *flags.format(file=file).split()]) == 1
    assert message in capsys.readouterr().err
