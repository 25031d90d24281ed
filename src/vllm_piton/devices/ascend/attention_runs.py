"""Splits a step's requests into the runs that one attention call serves."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

# The fused attention takes no more in one call.
MAX_REQUESTS_PER_CALL = 4096


class RequestRun(NamedTuple):
    """Consecutive short requests, or one long one."""

    tokens: slice
    requests: slice
    is_short: bool


class BlockLimit(NamedTuple):
    """The requests of one call may name at most the KV cache's number of blocks, in sum.

    A block counts once for each request that has it, so a shared prefix can exceed that.
    """

    num_blocks: int
    block_size: int

    def counts(self, seq_lens: Tensor) -> list[int]:
        """The number of blocks that each request names."""
        return [-(-length // self.block_size) or 1 for length in seq_lens.tolist()]


class RequestBatch(NamedTuple):
    """A step's lengths, on the host, and its blocks, as the attention operators are given them."""

    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor

    @classmethod
    def without_cache(cls, query_starts: Tensor) -> "RequestBatch":
        return cls(query_starts, query_starts[:0], query_starts[:0])

    def fits_block_limit(self, rows: int, limit: BlockLimit) -> bool:
        """Whether one call may name the blocks of all the requests of a step of `rows` tokens."""
        count = self.query_starts.tolist().index(rows)
        return sum(limit.counts(self.seq_lens[:count])) <= limit.num_blocks

    def runs(self, rows: int, most_rows: int, limit: BlockLimit | None = None) -> list[RequestRun]:
        """A request is short if it has at most `most_rows` rows. No run exceeds the `limit`."""
        starts, runs = self.query_starts.tolist(), list[RequestRun]()
        count = starts.index(rows)
        blocks = limit.counts(self.seq_lens[:count]) if limit else [0] * count
        num_blocks, named = limit.num_blocks if limit else 0, 0
        for index, (start, end) in enumerate(pairwise(starts[: count + 1])):
            run = RequestRun(slice(start, end), slice(index, index + 1), end - start <= most_rows)
            named += blocks[index]
            has_room = index % MAX_REQUESTS_PER_CALL and named <= num_blocks
            if run.is_short and runs and runs[-1].is_short and has_room:
                earlier = runs.pop()
                run = RequestRun(
                    slice(earlier.tokens.start, end), slice(earlier.requests.start, index + 1), True
                )
            else:
                named = blocks[index]
            runs.append(run)
        return runs

    def tnd_lengths(self, run: RequestRun) -> dict[str, object]:
        """The arguments of the TND layout, for whichever requests own the run's rows now."""
        starts, first = self.query_starts.tolist(), run.requests.start
        stop = starts.index(run.tokens.stop, first)
        return {
            "actual_seq_qlen": [end - run.tokens.start for end in starts[first + 1 : stop + 1]],
            "actual_seq_kvlen": self.seq_lens[first:stop].clamp(min=1).tolist(),
            "block_table": self.block_table[first:stop],
        }
