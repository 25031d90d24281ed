"""The latest answers of an engine, indexed by their runs of tokens."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence

# The lengths of the runs. A common short run has too many places to look at them all.
_KEYS = 6, 2
_PLACES = 32
_END = -1


class SuffixCorpus:
    """A ring of tokens. Each place is chained to the one before it whose run has the same hash.

    An answer is found only within its scope, which the hash covers too.
    """

    def __init__(self, tokens: int, answers: int) -> None:
        self._size = tokens
        self._ring = array("i", [_END]) * tokens
        self._scopes = array("q", [0]) * tokens
        self._latest = {key: array("q", [-1]) * tokens for key in _KEYS}
        self._earlier = {key: array("q", [-1]) * tokens for key in _KEYS}
        self._starts: deque[int] = deque(maxlen=answers)
        # Places count from the first token that was ever added.
        self._end = 0

    def add(self, answer: Sequence[int], scope: int) -> None:
        self._starts.append(start := self._end)
        for place, token in enumerate((*answer, _END), start):
            self._ring[place % self._size], self._scopes[place % self._size] = token, scope
        self._end += len(answer) + 1
        for key in _KEYS:
            latest, earlier = self._latest[key], self._earlier[key]
            runs = zip(*(answer[offset:-1] for offset in range(key)), strict=False)
            for place, run in enumerate(runs, start + key):
                slot = hash((scope, *run)) % self._size
                earlier[place % self._size], latest[slot] = latest[slot], place

    def continuations(
        self, tail: Sequence[int], count: int, scope: int
    ) -> tuple[int, list[Sequence[int]]]:
        """The longest end of `tail` that it has, and what followed there, the latest first."""
        for key in (each for each in _KEYS if each <= len(tail)):
            places = self._places(tail[-key:], scope)
            matches = [(self._matched(tail, place), place) for place in places]
            if (longest := max(matches, default=(0, 0))[0]) >= key:
                return longest, [self._from(at, count) for n, at in matches if n == longest]
        return 0, []

    @property
    def _oldest(self) -> int:
        return max(self._starts[0] if self._starts else 0, self._end - self._size)

    def _places(self, run: Sequence[int], scope: int) -> Iterator[int]:
        place, oldest = self._latest[len(run)][hash((scope, *run)) % self._size], self._oldest
        for _ in range(_PLACES):
            if place < oldest:
                return
            if self._scopes[place % self._size] == scope:
                yield place
            place = self._earlier[len(run)][place % self._size]

    def _matched(self, tail: Sequence[int], place: int) -> int:
        length, most = 0, min(len(tail), place - self._oldest)
        while length < most and self._ring[(place - 1 - length) % self._size] == tail[-1 - length]:
            length += 1
        return length

    def _from(self, place: int, count: int) -> list[int]:
        tokens = [self._ring[at % self._size] for at in range(place, place + count)]
        return tokens[: tokens.index(_END)] if _END in tokens else tokens
