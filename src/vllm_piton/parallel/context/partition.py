"""From lengths and ranks to indices: who computes a token, who caches it, and what it reads.

The ranks' rows are dealt like cards: row i of rank r is row i * ranks + r once they are gathered.
There, a request has the same rows as in an unsplit step, and only their order differs. So no
request is padded, and the ranks' counts differ by one at most.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, groupby
from typing import NamedTuple


class Shard(NamedTuple):
    """A rank's part of every request's cache: runs of `interleave` tokens go to each in turn."""

    rank: int = 0
    size: int = 1
    interleave: int = 1

    def among_first(self, tokens: int) -> int:
        """How many of a request's first tokens it holds."""
        turns, rest = divmod(tokens, self.size * self.interleave)
        begun = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return turns * self.interleave + begun

    def index_of(self, position: int) -> int | None:
        """Among the tokens that it holds, if it holds this one."""
        run, offset = divmod(position, self.interleave)
        turn, holder = divmod(run, self.size)
        return turn * self.interleave + offset if holder == self.rank else None


class Chunks(NamedTuple):
    """The positions that one rank computes of one request. An early head goes with a late tail."""

    head: range
    tail: range

    @property
    def rows(self) -> int:
        return len(self.head) + len(self.tail)


class Row(NamedTuple):
    request: int
    position: int


class Read(NamedTuple):
    """Consecutive rows, and how many of their request's keys they attend to."""

    request: int
    rows: int
    keys: int


def _chunks_of(positions: range, first_row: int, ranks: int) -> list[Chunks]:
    counts = [len(range((r - first_row) % ranks, len(positions), ranks)) for r in range(ranks)]
    heads = accumulate((count // 2 for count in counts), initial=positions.start)
    tails = accumulate((count // 2 - count for count in counts), initial=positions.stop)
    return [
        Chunks(range(start, start + count // 2), range(stop - count + count // 2, stop))
        for count, start, stop in zip(counts, heads, tails, strict=False)
    ]


class Split:
    """One step on `ranks` ranks. `requests` are the positions that it computes of each."""

    def __init__(self, requests: Sequence[range], ranks: int, short: int = 1) -> None:
        """A request of up to `short` rows decodes: its keys are cached before it reads any."""
        self._requests, self._ranks, self._short = requests, ranks, short
        self._first_rows = list(accumulate(map(len, requests), initial=0))
        self._chunks = [
            _chunks_of(positions, first_row, ranks)
            for positions, first_row in zip(requests, self._first_rows, strict=False)
        ]

    def rows_of(self, rank: int) -> list[Row]:
        return [
            Row(request, position)
            for request, chunks in enumerate(self._chunks)
            for position in chain(*chunks[rank])
        ]

    @cached_property
    def gathered(self) -> list[Row]:
        own = [self.rows_of(rank) for rank in range(self._ranks)]
        return [own[row % self._ranks][row // self._ranks] for row in range(self._first_rows[-1])]

    def restoring(self) -> list[int]:
        """For each row of the unsplit step, its place among the gathered ones."""
        return sorted(range(len(self.gathered)), key=self.gathered.__getitem__)

    def whole_reads(self, rank: int) -> list[Read]:
        """Causal, of a cache that is not sharded and already has the step's keys."""
        return [
            Read(request, len(chunk), chunk.stop)
            for request, chunks in enumerate(self._chunks)
            for chunk in chunks[rank]
            if chunk
        ]

    def cached_reads(self, rows: Sequence[Row], shard: Shard, causal: bool = True) -> list[Read]:
        """Unmasked, of one shard: all that these rows see and that does not go round the ring."""
        reads = []
        for request, own in groupby(rows, lambda row: row.request):
            if self._is_short(request):
                ends = (row.position + 1 if causal else self._requests[request].stop for row in own)
                reads += [Read(request, 1, shard.among_first(end)) for end in ends]
            else:
                earlier = shard.among_first(self._requests[request].start)
                reads.append(Read(request, len(list(own)), earlier))
        return reads

    def ring_keys(self, source: int) -> list[int]:
        """For each request, how many of the keys that `source` computes are read off the ring."""
        return [
            0 if self._is_short(request) else chunks[source].rows
            for request, chunks in enumerate(self._chunks)
        ]

    def ring_reads(self, rank: int, source: int) -> list[Read]:
        """Of those keys, in the order of their rows. Causal for a rank's own, or else unmasked."""
        reads = list[Read]()
        for read in self._ring_reads(rank, source):
            if reads and not read.keys and not reads[-1].keys:
                read = read._replace(rows=read.rows + reads.pop().rows)
            reads += [read] * (read.rows > 0)
        return reads

    def _ring_reads(self, rank: int, source: int) -> Iterator[Read]:
        for request, chunks in enumerate(self._chunks):
            own, theirs = chunks[rank], chunks[source]
            if self._is_short(request):
                yield Read(request, own.rows, 0)
            elif source == rank:
                yield Read(request, own.rows, own.rows)
            elif source < rank:
                yield Read(request, own.rows, len(theirs.head))
            else:
                yield Read(request, len(own.head), 0)
                yield Read(request, len(own.tail), theirs.rows)

    def _is_short(self, request: int) -> bool:
        return len(self._requests[request]) <= self._short
