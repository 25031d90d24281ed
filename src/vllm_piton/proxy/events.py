"""Tells what the server-sent events of a vLLM stream mean for a retry, and for the metrics."""

import json
import re
from enum import Enum, auto
from typing import Any

SEPARATOR = b"\n\n"
_NAME, _DATA = (re.compile(rb"^%s: ?(.*)" % x, re.MULTILINE) for x in (b"event", b"data"))
_OPENING_NAMES = b"response.created", b"response.in_progress", b"message_start"


class Meaning(Enum):
    """What an event says about its stream."""

    # A comment, which only keeps the connection alive.
    COMMENT = auto()
    # It comes before the first token, and also before an error in that token's place.
    OPENING = auto()
    # The server has failed, or has aborted the request. Another server might not.
    FAILURE = auto()
    OUTPUT = auto()


def meaning_of(event: bytes) -> Meaning:
    """Classify one event of a stream that has had no output yet."""
    if not (data := _DATA.search(event)):
        return Meaning.COMMENT
    if (name := _NAME.search(event)) and name[1] in _OPENING_NAMES:
        return Meaning.OPENING
    try:
        return _meaning_of_chunk(json.loads(data[1]))
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return Meaning.OUTPUT


def has_error(events: bytes) -> bool:
    """Return whether a server says in one of these events that it has failed."""
    return b'"error"' in events and any(
        meaning_of(event) is Meaning.FAILURE for event in events.split(SEPARATOR)
    )


def _meaning_of_chunk(chunk: Any) -> Meaning:
    if error := chunk.get("error"):
        is_servers = error.get("type") in ("api_error", "overloaded_error") or error["code"] >= 500
        return Meaning.FAILURE if is_servers else Meaning.OUTPUT
    (choice,) = chunk["choices"]
    if choice.get("finish_reason") == "abort":
        return Meaning.FAILURE
    has_only_role = [name for name, value in choice["delta"].items() if value] == ["role"]
    return Meaning.OPENING if has_only_role and not choice.get("finish_reason") else Meaning.OUTPUT
