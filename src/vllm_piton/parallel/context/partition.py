"""From lengths and ranks to indices: who computes a token, who caches it, and what it reads.

The ranks' rows are dealt like cards: row i of rank r is row i * ranks + r once they are gathered.
There, a request has the same rows as in an unsplit step, and only their order differs. So no
request is padded, and the ranks' counts differ by one at most.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, groupby
from typing import NamedTuple


class KVShard(NamedTuple):
    """A rank's part of every request's cache: runs of `interleave` tokens go to each in turn."""

    rank: int = 0
    size: int = 1
    interleave: int = 1

    def num_local_tokens(self, tokens: int) -> int:
        """How many of a request's first tokens it holds."""
        turns, rest = divmod(tokens, self.size * self.interleave)
        begun = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return turns * self.interleave + begun

    def local_index(self, position: int) -> int | None:
        """Among the tokens that it holds, if it holds this one."""
        run, offset = divmod(position, self.interleave)
        turn, holder = divmod(run, self.size)
        return turn * self.interleave + offset if holder == self.rank else None


class Chunks(NamedTuple):
    """The positions that one rank computes of one request. An early head goes with a late tail."""

    head: range
    tail: range

    @property
    def num_tokens(self) -> int:
        return len(self.head) + len(self.tail)


class TokenIndex(NamedTuple):
    request: int
    position: int


class KVRead(NamedTuple):
    """Consecutive rows, and how many of their request's keys they attend to."""

    request: int
    query_len: int
    kv_len: int


def _chunks_of(positions: range, first_row: int, ranks: int) -> list[Chunks]:
    counts = [len(range((r - first_row) % ranks, len(positions), ranks)) for r in range(ranks)]
    heads = accumulate((count // 2 for count in counts), initial=positions.start)
    tails = accumulate((count // 2 - count for count in counts), initial=positions.stop)
    return [
        Chunks(range(start, start + count // 2), range(stop - count + count // 2, stop))
        for count, start, stop in zip(counts, heads, tails, strict=False)
    ]


class TokenPartition:
    """One step on `ranks` ranks. `requests` are the positions that it computes of each."""

    def __init__(self, requests: Sequence[range], ranks: int, short: int = 1) -> None:
        """A request of up to `short` rows decodes: its keys are cached before it reads any."""
        self._requests, self._pcp_size, self._max_decode_len = requests, ranks, short
        self._query_starts = list(accumulate(map(len, requests), initial=0))
        self._chunks = [
            _chunks_of(positions, first_row, ranks)
            for positions, first_row in zip(requests, self._query_starts, strict=False)
        ]

    def tokens_of(self, rank: int) -> list[TokenIndex]:
        return [
            TokenIndex(request, position)
            for request, chunks in enumerate(self._chunks)
            for position in chain(*chunks[rank])
        ]

    @cached_property
    def gathered(self) -> list[TokenIndex]:
        own = [self.tokens_of(rank) for rank in range(self._pcp_size)]
        return [
            own[row % self._pcp_size][row // self._pcp_size]
            for row in range(self._query_starts[-1])
        ]

    def restore_indices(self) -> list[int]:
        """For each row of the unsplit step, its place among the gathered ones."""
        return sorted(range(len(self.gathered)), key=self.gathered.__getitem__)

    def unsharded_reads(self, rank: int) -> list[KVRead]:
        """Causal, of a cache that is not sharded and already has the step's keys."""
        return [
            KVRead(request, len(chunk), chunk.stop)
            for request, chunks in enumerate(self._chunks)
            for chunk in chunks[rank]
            if chunk
        ]

    def cached_reads(
        self, rows: Sequence[TokenIndex], shard: KVShard, causal: bool = True
    ) -> list[KVRead]:
        """Unmasked, of one shard: all that these rows see and that does not go round the ring."""
        reads = []
        for request, own in groupby(rows, lambda row: row.request):
            if self._is_decode(request):
                ends = (row.position + 1 if causal else self._requests[request].stop for row in own)
                reads += [KVRead(request, 1, shard.num_local_tokens(end)) for end in ends]
            else:
                earlier = shard.num_local_tokens(self._requests[request].start)
                reads.append(KVRead(request, len(list(own)), earlier))
        return reads

    def ring_kv_lens(self, source: int) -> list[int]:
        """For each request, how many of the keys that `source` computes are read off the ring."""
        return [
            0 if self._is_decode(request) else chunks[source].num_tokens
            for request, chunks in enumerate(self._chunks)
        ]

    def ring_reads(self, rank: int, source: int) -> list[KVRead]:
        """Of those keys, in the order of their rows. Causal for a rank's own, or else unmasked."""
        reads = list[KVRead]()
        for read in self._ring_reads(rank, source):
            if reads and not read.kv_len and not reads[-1].kv_len:
                read = read._replace(query_len=read.query_len + reads.pop().query_len)
            reads += [read] * (read.query_len > 0)
        return reads

    def _ring_reads(self, rank: int, source: int) -> Iterator[KVRead]:
        for request, chunks in enumerate(self._chunks):
            own, theirs = chunks[rank], chunks[source]
            if self._is_decode(request):
                yield KVRead(request, own.num_tokens, 0)
            elif source == rank:
                yield KVRead(request, own.num_tokens, own.num_tokens)
            elif source < rank:
                yield KVRead(request, own.num_tokens, len(theirs.head))
            else:
                yield KVRead(request, len(own.head), 0)
                yield KVRead(request, len(own.tail), theirs.num_tokens)

    def _is_decode(self, request: int) -> bool:
        return len(self._requests[request]) <= self._max_decode_len
