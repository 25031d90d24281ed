"""The corpus for suffix decoding: an engine's latest outputs, indexed by n-gram."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence

# The indexed n-gram sizes. The longer goes first: a common short n-gram has too many occurrences.
_NGRAM_SIZES = 6, 2
_MAX_CHAIN_STEPS = 32
_SEPARATOR = -1


class SuffixCorpus:
    """A ring buffer of output tokens, with a chained hash table for each n-gram size.

    An output is found only within its scope (`Request.draft_scope`), which is part of the hash.
    """

    def __init__(self, max_num_tokens: int, max_num_outputs: int) -> None:
        self._size = max_num_tokens
        self._ring = array("i", [_SEPARATOR]) * max_num_tokens
        self._scopes = array("q", [0]) * max_num_tokens
        # By hash, the position after the latest n-gram; by position, the previous with that hash.
        self._latest = {n: array("q", [-1]) * max_num_tokens for n in _NGRAM_SIZES}
        self._previous = {n: array("q", [-1]) * max_num_tokens for n in _NGRAM_SIZES}
        self._starts: deque[int] = deque(maxlen=max_num_outputs)
        # Positions count from the first token that was ever added, and do not wrap.
        self._end = 0

    def add(self, output: Sequence[int], scope: int) -> None:
        """Append one request's output tokens, overwriting the oldest if the corpus is full."""
        self._starts.append(start := self._end)
        for position, token in enumerate((*output, _SEPARATOR), start):
            self._ring[position % self._size], self._scopes[position % self._size] = token, scope
        self._end += len(output) + 1
        for n in _NGRAM_SIZES:
            latest, previous = self._latest[n], self._previous[n]
            ngrams = zip(*(output[offset:-1] for offset in range(n)), strict=False)
            for position, ngram in enumerate(ngrams, start + n):
                slot = hash((scope, *ngram)) % self._size
                previous[position % self._size], latest[slot] = latest[slot], position

    def continuations(
        self, tokens: Sequence[int], count: int, scope: int
    ) -> tuple[int, list[Sequence[int]]]:
        """Find the longest suffix of `tokens` that occurs in `scope`.

        Returns its length, and up to `count` tokens after each occurrence, the latest first.
        """
        for n in (size for size in _NGRAM_SIZES if size <= len(tokens)):
            positions = self._positions_after(tokens[-n:], scope)
            matches = [(self._match_length(tokens, position), position) for position in positions]
            if (longest := max(matches, default=(0, 0))[0]) >= n:
                return longest, [self._read(p, count) for length, p in matches if length == longest]
        return 0, []

    @property
    def _oldest(self) -> int:
        return max(self._starts[0] if self._starts else 0, self._end - self._size)

    def _positions_after(self, ngram: Sequence[int], scope: int) -> Iterator[int]:
        """Yield the positions that follow an n-gram with the same hash, the latest first."""
        position = self._latest[len(ngram)][hash((scope, *ngram)) % self._size]
        oldest = self._oldest
        for _ in range(_MAX_CHAIN_STEPS):
            if position < oldest:
                return
            if self._scopes[position % self._size] == scope:
                yield position
            position = self._previous[len(ngram)][position % self._size]

    def _match_length(self, tokens: Sequence[int], position: int) -> int:
        """Count how many of the last `tokens` equal those before `position`."""
        n, limit = 0, min(len(tokens), position - self._oldest)
        while n < limit and self._ring[(position - 1 - n) % self._size] == tokens[-1 - n]:
            n += 1
        return n

    def _read(self, start: int, count: int) -> list[int]:
        tokens = [self._ring[position % self._size] for position in range(start, start + count)]
        return tokens[: tokens.index(_SEPARATOR)] if _SEPARATOR in tokens else tokens
