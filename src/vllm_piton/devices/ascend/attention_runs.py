"""Splits a step's requests into runs, each of which one attention call can serve.

FIA is fused infer attention, the vendor's attention operator.
"""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

# The most requests that FIA takes in one call.
MAX_REQUESTS_PER_CALL = 4096


class RequestRun(NamedTuple):
    """Consecutive short requests, or one long request, as slices of the step."""

    tokens: slice
    requests: slice
    is_short: bool


class BlockLimit(NamedTuple):
    """CANN's limit that one FIA call references no more blocks than the KV cache has.

    A block counts once for each request that uses it, so a shared prefix can exceed the limit.
    """

    num_blocks: int
    block_size: int

    def counts(self, seq_lens: Tensor) -> list[int]:
        """Return the number of blocks that each request references, at least one."""
        return [-(-length // self.block_size) or 1 for length in seq_lens.tolist()]


class RequestBatch(NamedTuple):
    """A step's query starts and sequence lengths (on the host), and its block table."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor

    @classmethod
    def without_cache(cls, query_start_loc: Tensor) -> "RequestBatch":
        """Describe requests that have no KV cache, as in encoder attention or an SSM scan."""
        return cls(query_start_loc, query_start_loc[:0], query_start_loc[:0])

    def fits_block_limit(self, num_tokens: int, limit: BlockLimit) -> bool:
        """Whether one call may reference the blocks of all requests in a step of `num_tokens`."""
        num_reqs = self.query_start_loc.tolist().index(num_tokens)
        return sum(limit.counts(self.seq_lens[:num_reqs])) <= limit.num_blocks

    def runs(
        self, num_tokens: int, max_query_len: int, limit: BlockLimit | None = None
    ) -> list[RequestRun]:
        """Group the requests of the first `num_tokens` tokens into runs that stay within `limit`.

        A request is short if its query has at most `max_query_len` tokens.
        """
        starts, runs = self.query_start_loc.tolist(), list[RequestRun]()
        num_reqs = starts.index(num_tokens)
        blocks = limit.counts(self.seq_lens[:num_reqs]) if limit else [0] * num_reqs
        num_blocks, referenced = limit.num_blocks if limit else 0, 0
        for index, (start, end) in enumerate(pairwise(starts[: num_reqs + 1])):
            run = RequestRun(
                slice(start, end), slice(index, index + 1), end - start <= max_query_len
            )
            referenced += blocks[index]
            has_room = index % MAX_REQUESTS_PER_CALL and referenced <= num_blocks
            if run.is_short and runs and runs[-1].is_short and has_room:
                earlier = runs.pop()
                run = RequestRun(
                    slice(earlier.tokens.start, end), slice(earlier.requests.start, index + 1), True
                )
            else:
                referenced = blocks[index]
            runs.append(run)
        return runs

    def tnd_lengths(self, run: RequestRun) -> dict[str, object]:
        """Return FIA's TND lengths and block table for the requests that now hold `run.tokens`."""
        starts, first = self.query_start_loc.tolist(), run.requests.start
        stop = starts.index(run.tokens.stop, first)
        return {
            "actual_seq_qlen": [end - run.tokens.start for end in starts[first + 1 : stop + 1]],
            "actual_seq_kvlen": self.seq_lens[first:stop].clamp(min=1).tolist(),
            "block_table": self.block_table[first:stop],
        }
