"""Clients that ask, leave and blunder, and check every answer."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter

import aiohttp

from tests.soak.catalog import BAD, COMPLETIONS, SMOL

CLIENTS = 16
# A request that takes longer hangs.
PATIENCE = 180


def _session(url, seconds):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(seconds)
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout)


def _fresh(case):
    """No prefix cache has it."""
    return case.body | {"cache_salt": secrets.token_hex(8)}


async def _whole(session, case, body):
    async with session.post(case.path, json=body) as response:
        assert response.status == 200, await response.text()
        choices = (await response.json())["choices"]
    assert [each["token_ids"] for each in choices] == case.tokens, (case, choices)


async def _streamed(session, case, body, most_chunks=None):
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
            if (chunks := chunks + 1) == most_chunks:
                assert tokens == [x[: len(own)] for x, own in zip(case.tokens, tokens, strict=True)]
                return response.close()
    assert tokens == case.tokens, (case, tokens)
    return None


async def _abandoned(session, case, body, seconds):
    """While it waits, is prefilled, or its cache is on the way."""
    _, open_requests = await asyncio.wait(
        [task := asyncio.create_task(_whole(session, case, body))], timeout=seconds
    )
    task.cancel() if open_requests else task.result()


async def _bad(session, given):
    content = given if isinstance(given, bytes) else json.dumps({"model": SMOL} | given)
    headers = {"Content-Type": "application/json"}
    async with session.post(COMPLETIONS, data=content, headers=headers) as response:
        assert 400 <= response.status < 500, (given, response.status, await response.text())


async def _client(session, cases, chance, until, tally):
    while time.monotonic() < until:
        case = chance.choice(cases)
        given = session, case, chance.choice((case.body, _fresh(case)))
        (kind,) = chance.choices(("whole", "streamed", "left", "abandoned", "bad"), (3, 3, 2, 1, 1))
        match kind:
            case "whole":
                await _whole(*given)
            case "streamed":
                await _streamed(*given)
            case "left":
                await _streamed(*given, chance.randint(1, 6))
            case "abandoned":
                await _abandoned(*given, chance.expovariate(1))
            case "bad":
                await _bad(session, chance.choice(BAD))
        tally[kind] += 1


async def load(url, cases, seconds, seed):
    """Gives how many requests there were of each kind."""
    tally, until = Counter(), time.monotonic() + seconds
    chances = (random.Random(seed * CLIENTS + nth) for nth in range(CLIENTS))
    async with _session(url, PATIENCE) as session:
        await asyncio.gather(*(_client(session, cases, own, until, tally) for own in chances))
    return tally


async def seconds_to_drain(url, case, count):
    began = time.monotonic()
    async with _session(url, 10 * PATIENCE) as session:
        await asyncio.gather(*(_whole(session, case, _fresh(case)) for _ in range(count)))
    return time.monotonic() - began
