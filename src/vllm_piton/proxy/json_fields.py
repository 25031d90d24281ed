"""Finds and replaces the top-level fields of a JSON object, without decoding their values.

Decoded JSON can take twenty times the memory of its text, and a JSON library that leaves values
undecoded refuses what vLLM accepts: `Infinity`, and half of a surrogate pair. So this module only
matches quotes and brackets. The server that gets the request checks the rest.
"""

import asyncio
import json
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.bodies import Parts

MAX_FIELDS, MAX_NAME_BYTES = 256, 256
# The most that is scanned while other requests wait.
_WINDOW_BYTES = 16 << 10
_MAX_VALUE_BYTES = 1024

_CHARACTERS = rb'[^"\\]*(?:\\.[^"\\]*)*'
_IN_STRING = re.compile(_CHARACTERS, re.DOTALL)
# These run up to a bracket, or to a string that ends beyond the window. One also stops at a comma.
_IN_BRACKETS = re.compile(rb'[^"\[\]{}]*(?:"%s"[^"\[\]{}]*)*' % _CHARACTERS, re.DOTALL)
_IN_FIELD = re.compile(rb'[^"\[\]{},]*')
_SPACE = rb"[ \t\r\n]*"
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?%s\{%s" % (_SPACE, _SPACE))
_CLOSING = re.compile(rb"\}%s" % _SPACE)
_NAME = re.compile(rb'%s("(?:[^"\\]|\\.){0,%d}")%s:%s' % (_SPACE, MAX_NAME_BYTES, _SPACE, _SPACE))


class JsonFields(NamedTuple):
    """A JSON object's text, and where the value of each of its fields lies in it."""

    content: bytearray
    spans: dict[str, range]

    def get(self, name: str) -> object:
        """Return a short value, None if it is absent, and `...` if it is long or not JSON."""
        if (span := self.spans.get(name)) is None:
            return None
        if len(span) > _MAX_VALUE_BYTES:
            return ...
        try:
            return json.loads(self.content[span.start : span.stop])
        except (ValueError, RecursionError):
            return ...

    def contains(self, name: str, pattern: re.Pattern[bytes]) -> bool:
        """Return whether `pattern` occurs in the text of a field's value."""
        span = self.spans.get(name, range(0))
        return bool(pattern.search(self.content, span.start, span.stop))

    def edited(self, changes: Mapping[str, object], dropped: Collection[str] = ()) -> Parts:
        """Return the parts of an object with `changes` set, and without the fields `dropped`."""
        values: dict[str, bytes | range] = {k: v for k, v in self.spans.items() if k not in dropped}
        values |= {name: json.dumps(value).encode() for name, value in changes.items()}
        parts: list[bytes | range] = [b"{"]
        for index, (name, value) in enumerate(values.items()):
            parts += b"," * bool(index) + json.dumps(name).encode() + b":", value
        return [*parts, b"}"]


async def find_fields(content: bytearray) -> JsonFields:
    """Locate the fields of a request. Raises RequestError unless it is a JSON object."""
    if not (opening := _OPENING.match(content)):
        raise RequestError(400, "The request must be a JSON object, in UTF-8.")
    spans, position = dict[str, range](), opening.end()
    if not content.startswith(b"}", position):
        for _ in range(MAX_FIELDS):
            name, start = _read_name(content, position)
            position = await _end_of_value(content, start)
            spans[name] = range(start, position)
            if not content.startswith(b",", position):
                break
            position += 1
        else:
            raise RequestError(400, f"The request has more than {MAX_FIELDS} fields.")
    if not _CLOSING.fullmatch(content, position):
        raise RequestError(400, f"The request is not JSON: it goes wrong at byte {position}.")
    return JsonFields(content, spans)


def _read_name(content: bytearray, position: int) -> tuple[str, int]:
    """Return the name of the field at `position`, and where its value starts."""
    try:
        if match := _NAME.match(content, position):
            return json.loads(match[1].decode()), match.end()
    except ValueError:
        pass
    raise RequestError(
        400,
        f"The request is not JSON: byte {position} must start a field's name, "
        f"of at most {MAX_NAME_BYTES} bytes.",
    )


async def _end_of_value(content: bytearray, position: int) -> int:
    """Return the position of the comma or bracket that follows the value at `position`."""
    depth, in_string, window = 0, False, position // _WINDOW_BYTES
    while True:
        pattern = _IN_STRING if in_string else _IN_BRACKETS if depth else _IN_FIELD
        match = pattern.match(content, position, position + _WINDOW_BYTES)
        assert match
        position = match.end()
        if position >= len(content) - 1 and (in_string or depth or position == len(content)):
            raise RequestError(400, "The request is not JSON: it ends too early.")
        if position // _WINDOW_BYTES > window:
            window = position // _WINDOW_BYTES
            await asyncio.sleep(0)
        if (byte := content[position]) in b'"':
            in_string, position = not in_string, position + 1
        elif not in_string:
            if not depth and byte in b",]}":
                return position
            if byte in b"[{]}":
                depth, position = depth + (1 if byte in b"[{" else -1), position + 1
