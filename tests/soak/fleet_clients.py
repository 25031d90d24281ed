"""The clients of the fleet's soak. They use all four P/D routes, and never retry."""

import asyncio
import json
import random
import secrets
from collections import Counter
from typing import NamedTuple

from tests.soak.catalog import CHAT, COMPLETIONS, TEXT

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
MODEL, CLIENTS = "tiny", 8
# Seconds after which a request counts as hung.
TIMEOUT = 120
SHORT, LONG = 4, 200


class Case(NamedTuple):
    path: str
    body: dict
    # What one server answers on its own.
    text: str


def _body(path, prompt, tokens, stream):
    body = {"model": MODEL, "temperature": 0, "stream": stream}
    if path == RESPONSES:
        return body | {"input": prompt, "max_output_tokens": tokens}
    if path == COMPLETIONS:
        return body | {"prompt": prompt, "max_tokens": tokens}
    return body | {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}


def _text_of(item):
    """Return the generated text in an answer or an event of any of the APIs."""
    match item:
        case (
            {"choices": [{"text": text} | {"message": {"content": text}}]}
            | {"choices": [{"delta": {"content": text}}]}
            | {"output": [{"content": [{"text": text}]}]}
            | {"type": "response.output_text.delta", "delta": text}
            | {"content": [{"text": text}]}
            | {"delta": {"text": text}}
        ):
            return text or ""
    return ""


async def _events(response):
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


async def cases_from(session, url, count=32):
    """Send each request to one server, without P/D, and return the cases."""
    rng, cases = random.Random(0), []
    for index in range(count):
        path, stream = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)[index % 4], index % 8 < 4
        start = rng.randrange(len(TEXT) - 200)
        prompt = " ".join(TEXT[start : start + rng.choice((3, 40, 100))])
        body = _body(path, prompt, LONG if index < 4 else SHORT, stream)
        async with session.post(url + path, json=body, raise_for_status=True) as response:
            items = [x async for x in _events(response)] if stream else [await response.json()]
        cases.append(Case(path, body, "".join(map(_text_of, items))))
    assert len({case.text for case in cases} - {""}) == count
    return cases


class Clients:
    """Keeps up a load. Only a stream that is open on the server `victim` may fail."""

    def __init__(self, session, url, cases):
        self._session, self._url, self._cases = session, url, cases
        self.tally, self.open_streams, self.victim = Counter(), Counter(), None
        self._is_stopping, self._long_streams = False, set()

    async def run(self):
        await asyncio.gather(*(self._client(random.Random(seed)) for seed in range(CLIENTS)))
        await asyncio.gather(*self._long_streams)

    def stop(self):
        self._is_stopping = True

    async def long_stream_on(self, name):
        """Return just after a long stream of each API has begun on a decode server."""

        async def open_one(case):
            while True:
                server = asyncio.Future()
                self._long_streams.add(
                    task := asyncio.create_task(self._stream(case, server, name))
                )
                await asyncio.wait([task, server], return_when=asyncio.FIRST_COMPLETED)
                if server.done() and server.result() == name:
                    return
                await task

        await asyncio.gather(*map(open_one, self._cases[:4]))

    async def _client(self, rng):
        while not self._is_stopping:
            case = rng.choice(self._cases[4:] if rng.random() < 0.99 else self._cases[:4])
            if rng.random() < 0.5:
                # A new salt misses the prefix cache, so the whole KV cache is transferred.
                case = case._replace(body=case.body | {"cache_salt": secrets.token_hex(8)})
            request = self._stream(case) if case.body["stream"] else self._whole(case)
            patience = rng.expovariate(10) if rng.random() < 0.05 else None
            await asyncio.wait([task := asyncio.create_task(request)], timeout=patience)
            if task.cancel():
                self.tally["left"] += 1
            else:
                task.result()
            await asyncio.sleep(rng.expovariate(5))

    async def _whole(self, case):
        async with self._session.post(self._url + case.path, json=case.body) as response:
            assert response.status == 200, (case.path, await response.text())
            assert _text_of(answer := await response.json()) == case.text, (case, answer)
        self.tally["whole"] += 1

    async def _stream(self, case, begun=None, wanted=None):
        """Check a stream. `begun` gets its server's name. It is left unless that is `wanted`."""
        async with self._session.post(self._url + case.path, json=case.body) as response:
            assert response.status == 200, (case.path, await response.text())
            first = await anext(events := _events(response))
            assert "error" not in first, (case.path, first)
            server = (first.get("response") or first.get("message") or first)["model"]
            if begun:
                begun.set_result(server)
                if server != wanted:
                    self.tally["left"] += 1
                    return
            self.open_streams[server] += 1
            try:
                items = [first, *[x async for x in events]]
            finally:
                self.open_streams[server] -= 1
        text = "".join(map(_text_of, items))
        if is_cut := bool(items[-1].get("error")):
            assert server == self.victim and case.text.startswith(text), (server, items[-1])
        else:
            assert text == case.text, (case, server, text, items[-1])
        self.tally["cut" if is_cut else "streamed"] += 1
