"""Estimates which prefill engine has a prompt's prefix in its cache, from its JSON text."""

from array import array
from typing import NamedTuple

from xxhash import xxh3_64

from vllm_piton.proxy.json_fields import JsonFields

# Requests that differ in one of these share no KV cache.
_SCOPE_FIELDS = "model", "cache_salt"
# In the order in which a chat template usually writes them.
_PROMPT_FIELDS = "system", "instructions", "tools", "prompt", "messages", "input"
# Prefixes are about one KV block apart at first, and later 3% of their length.
_MIN_STEP_BYTES, _STEPS_PER_LENGTH = 128, 32
_SLOTS = 1 << 16


class Prefix(NamedTuple):
    """The first `size` bytes of a prompt."""

    size: int
    digest: int


def prefixes_of(fields: JsonFields) -> list[Prefix]:
    """Return prefixes of a request's prompt, from short to long. 64 MiB give about 350."""
    prefixes, size, hasher = [], 0, xxh3_64()
    with memoryview(fields.content) as content:
        for span in (fields.spans.get(name, range(0)) for name in _SCOPE_FIELDS):
            hasher.update(content[span.start : span.stop])
            hasher.update(b"\0")
        for span in (fields.spans.get(name, range(0)) for name in _PROMPT_FIELDS):
            start = span.start
            while start < span.stop:
                stop = min(span.stop, start + max(_MIN_STEP_BYTES, size // _STEPS_PER_LENGTH))
                hasher.update(content[start:stop])
                size, start = size + stop - start, stop
                if size >= _MIN_STEP_BYTES:
                    prefixes.append(Prefix(size, hasher.intdigest()))
    return prefixes


class PrefixTable:
    """The prefixes lately sent to one engine, in 512 KiB. A new one overwrites one at random."""

    def __init__(self) -> None:
        self._digests = array("Q", [0]) * _SLOTS

    def add(self, prefixes: list[Prefix]) -> None:
        """Remember all the prefixes of a prompt."""
        for prefix in prefixes:
            self._digests[prefix.digest % _SLOTS] = prefix.digest

    def longest_match(self, prefixes: list[Prefix]) -> int:
        """Return the size of the longest of `prefixes` that is remembered, or 0."""
        known = (x.size for x in reversed(prefixes) if self._digests[x.digest % _SLOTS] == x.digest)
        return next(known, 0)
