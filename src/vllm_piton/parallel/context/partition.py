"""Index arithmetic for PCP and DCP: which rank computes a token, caches it, and what it reads.

Tokens are interleaved: token i of rank r is token i * pcp_size + r after an all-gather. In that
gathered order a request occupies the same range as without PCP, and only the order within the range
differs. So no request is padded, and the ranks' token counts differ by at most one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, groupby
from typing import NamedTuple


class KVShard(NamedTuple):
    """One DCP rank's part of each request's KV cache. Ranks take `interleave` tokens in turn."""

    rank: int = 0
    size: int = 1
    interleave: int = 1

    def num_local_tokens(self, seq_len: int) -> int:
        """Return how many of a request's first `seq_len` tokens this rank caches."""
        rounds, rest = divmod(seq_len, self.size * self.interleave)
        partial = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return rounds * self.interleave + partial

    def local_index(self, position: int) -> int | None:
        """Return the index of `position` in this rank's shard, or None if another rank has it."""
        run, offset = divmod(position, self.interleave)
        round_index, holder = divmod(run, self.size)
        return round_index * self.interleave + offset if holder == self.rank else None


class Chunks(NamedTuple):
    """The positions of one request that one PCP rank computes.

    Pairing an early head with a late tail balances the work of causal attention.
    """

    head: range
    tail: range

    @property
    def num_tokens(self) -> int:
        """The number of positions in both chunks."""
        return len(self.head) + len(self.tail)


class TokenIndex(NamedTuple):
    """A token, by its request's index in the step and its position in that request."""

    request: int
    position: int


class KVRead(NamedTuple):
    """`query_len` consecutive tokens that attend to the first `kv_len` keys of `request`."""

    request: int
    query_len: int
    kv_len: int


def _chunks_of(positions: range, query_start: int, pcp_size: int) -> list[Chunks]:
    counts = [
        len(range((r - query_start) % pcp_size, len(positions), pcp_size)) for r in range(pcp_size)
    ]
    heads = accumulate((count // 2 for count in counts), initial=positions.start)
    tails = accumulate((count // 2 - count for count in counts), initial=positions.stop)
    return [
        Chunks(range(start, start + count // 2), range(stop - count + count // 2, stop))
        for count, start, stop in zip(counts, heads, tails, strict=False)
    ]


class TokenPartition:
    """The assignment of one step's tokens to the PCP ranks."""

    def __init__(self, requests: Sequence[range], pcp_size: int, max_decode_len: int = 1) -> None:
        """`requests` has the positions that the step computes for each request.

        A request of up to `max_decode_len` tokens is a decode: its keys are written to the KV cache
        before it attends, and it does not use the ring.
        """
        self._requests, self._pcp_size, self._max_decode_len = requests, pcp_size, max_decode_len
        self._query_start_loc = list(accumulate(map(len, requests), initial=0))
        self._chunks = [
            _chunks_of(positions, query_start, pcp_size)
            for positions, query_start in zip(requests, self._query_start_loc, strict=False)
        ]

    def tokens_of(self, rank: int) -> list[TokenIndex]:
        """Return the tokens that `rank` computes, in its local order."""
        return [
            TokenIndex(request, position)
            for request, chunks in enumerate(self._chunks)
            for position in chain(*chunks[rank])
        ]

    @cached_property
    def gathered(self) -> list[TokenIndex]:
        """All tokens, in their order after an all-gather over the PCP ranks."""
        by_rank = [self.tokens_of(rank) for rank in range(self._pcp_size)]
        return [
            by_rank[index % self._pcp_size][index // self._pcp_size]
            for index in range(self._query_start_loc[-1])
        ]

    def restore_indices(self) -> list[int]:
        """Return each token's index in `gathered`, in the step's original token order."""
        return sorted(range(len(self.gathered)), key=self.gathered.__getitem__)

    def unsharded_reads(self, rank: int) -> list[KVRead]:
        """Return the causal reads of `rank` from an unsharded KV cache with this step's keys."""
        return [
            KVRead(request, len(chunk), chunk.stop)
            for request, chunks in enumerate(self._chunks)
            for chunk in chunks[rank]
            if chunk
        ]

    def cached_reads(
        self, tokens: Sequence[TokenIndex], shard: KVShard, causal: bool = True
    ) -> list[KVRead]:
        """Return, for the queries `tokens`, which keys of one KV shard they attend to with no mask.

        A prefill reads the keys of earlier steps here, and gets this step's through ring attention.
        Each decode token has a read of its own, which ends at that token if `causal`, and otherwise
        at the end of its request.
        """
        reads = []
        for request, request_tokens in groupby(tokens, lambda token: token.request):
            if self._is_decode(request):
                ends = (
                    token.position + 1 if causal else self._requests[request].stop
                    for token in request_tokens
                )
                reads += [KVRead(request, 1, shard.num_local_tokens(end)) for end in ends]
            else:
                earlier = shard.num_local_tokens(self._requests[request].start)
                reads.append(KVRead(request, len(list(request_tokens)), earlier))
        return reads

    def ring_kv_lens(self, source: int) -> list[int]:
        """Return, per request, how many keys of rank `source` are read from the ring."""
        return [
            0 if self._is_decode(request) else chunks[source].num_tokens
            for request, chunks in enumerate(self._chunks)
        ]

    def ring_reads(self, rank: int, source: int) -> list[KVRead]:
        """Return the reads by the tokens of `rank` from the ring keys of `source`, in token order.

        They are causal if `source == rank`, and otherwise unmasked. Adjacent empty reads are
        merged.
        """
        reads = list[KVRead]()
        for read in self._ring_reads(rank, source):
            if reads and not read.kv_len and not reads[-1].kv_len:
                read = read._replace(query_len=read.query_len + reads.pop().query_len)
            reads += [read] * (read.query_len > 0)
        return reads

    def _ring_reads(self, rank: int, source: int) -> Iterator[KVRead]:
        for request, chunks in enumerate(self._chunks):
            local, remote = chunks[rank], chunks[source]
            if self._is_decode(request):
                yield KVRead(request, local.num_tokens, 0)
            elif source == rank:
                yield KVRead(request, local.num_tokens, local.num_tokens)
            elif source < rank:
                yield KVRead(request, local.num_tokens, len(remote.head))
            else:
                yield KVRead(request, len(local.head), 0)
                yield KVRead(request, len(local.tail), remote.num_tokens)

    def _is_decode(self, request: int) -> bool:
        return len(self._requests[request]) <= self._max_decode_len
