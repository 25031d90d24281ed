"""Clients that send requests, disconnect early and send bad bodies, and check every answer."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter

import aiohttp

from tests.soak.catalog import BAD, COMPLETIONS, SMOL

CLIENTS = 16
# Seconds after which a request counts as hung.
TIMEOUT = 180


def _session(url, seconds):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(seconds)
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout)


def _fresh(case):
    """Return the case's body with a new `cache_salt`, so that it misses the prefix cache."""
    return case.body | {"cache_salt": secrets.token_hex(8)}


async def _complete(session, case, body):
    async with session.post(case.path, json=body) as response:
        assert response.status == 200, await response.text()
        choices = (await response.json())["choices"]
    assert [each["token_ids"] for each in choices] == case.tokens, (case, choices)


async def _streamed(session, case, body, max_chunks=None):
    tokens, chunks = [[] for _ in case.tokens], 0
    async with session.post(case.path, json=body | {"stream": True}) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                tokens[choice["index"]] += choice.get("token_ids") or ()
            if (chunks := chunks + 1) == max_chunks:
                assert tokens == [
                    x[: len(received)] for x, received in zip(case.tokens, tokens, strict=True)
                ]
                return response.close()
    assert tokens == case.tokens, (case, tokens)
    return None


async def _abandoned(session, case, body, seconds):
    """Cancel a request while it is queued, in prefill, or in its KV transfer."""
    _, open_requests = await asyncio.wait(
        [task := asyncio.create_task(_complete(session, case, body))], timeout=seconds
    )
    task.cancel() if open_requests else task.result()


async def _bad(session, body):
    content = body if isinstance(body, bytes) else json.dumps({"model": SMOL} | body)
    headers = {"Content-Type": "application/json"}
    async with session.post(COMPLETIONS, data=content, headers=headers) as response:
        assert 400 <= response.status < 500, (body, response.status, await response.text())


async def _client(session, cases, rng, until, tally):
    while time.monotonic() < until:
        case = rng.choice(cases)
        arguments = session, case, rng.choice((case.body, _fresh(case)))
        (kind,) = rng.choices(("whole", "streamed", "left", "abandoned", "bad"), (3, 3, 2, 1, 1))
        match kind:
            case "whole":
                await _complete(*arguments)
            case "streamed":
                await _streamed(*arguments)
            case "left":
                await _streamed(*arguments, rng.randint(1, 6))
            case "abandoned":
                await _abandoned(*arguments, rng.expovariate(1))
            case "bad":
                await _bad(session, rng.choice(BAD))
        tally[kind] += 1


async def load(url, cases, seconds, seed):
    """Run all clients for `seconds`, and return the number of requests of each kind."""
    tally, until = Counter(), time.monotonic() + seconds
    rngs = (random.Random(seed * CLIENTS + index) for index in range(CLIENTS))
    async with _session(url, TIMEOUT) as session:
        await asyncio.gather(*(_client(session, cases, rng, until, tally) for rng in rngs))
    return tally


async def seconds_to_drain(url, case, count):
    began = time.monotonic()
    async with _session(url, 10 * TIMEOUT) as session:
        await asyncio.gather(*(_complete(session, case, _fresh(case)) for _ in range(count)))
    return time.monotonic() - began
