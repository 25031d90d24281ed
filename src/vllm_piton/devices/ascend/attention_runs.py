"""Splits a step's requests into runs, each of which one attention call can serve.

FIA is fused infer attention, the vendor's attention operator.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

# The most requests that FIA takes in one call.
MAX_REQUESTS_PER_CALL = 4096


class RequestRun(NamedTuple):
    """Consecutive requests that are all short or all long, as slices of the step."""

    tokens: slice
    requests: slice
    is_short: bool
    # True for a long request without keys, such as padding. It is a run of its own.
    is_empty: bool = False


class BlockLimit(NamedTuple):
    """CANN's limit that one FIA call references no more blocks than the KV cache has.

    A block counts once for each request that uses it, so a shared prefix can exceed the limit.
    """

    num_blocks: int
    block_size: int

    def counts(self, seq_lens: np.ndarray) -> np.ndarray:
        """Return the number of blocks that each request references, at least one."""
        return np.maximum(-(-seq_lens // self.block_size), 1)


class RequestBatch(NamedTuple):
    """A step's query starts and sequence lengths (on the host), and its block table."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor

    @classmethod
    def without_cache(cls, query_start_loc: Tensor) -> "RequestBatch":
        """Describe requests that have no KV cache, as in encoder attention or an SSM scan."""
        return cls(query_start_loc, query_start_loc[:0], query_start_loc[:0])

    def is_one_call(self, num_tokens: int, max_query_len: int, limit: BlockLimit | None) -> bool:
        """Whether `runs` would give a single run of short requests. It is much faster."""
        starts = self.query_start_loc.numpy()
        num_reqs = int((starts == num_tokens).argmax())
        query_lens = starts[1 : num_reqs + 1] - starts[:num_reqs]
        seq_lens, longest = self.seq_lens.numpy()[:num_reqs], query_lens.max()
        return (
            num_reqs <= MAX_REQUESTS_PER_CALL
            and longest <= max_query_len
            and not (longest > 1 and len(seq_lens) and ((seq_lens == 0) & (query_lens > 1)).any())
            and not (limit and limit.counts(seq_lens).sum() > limit.num_blocks)
        )

    def runs(
        self,
        num_tokens: int,
        max_query_len: int,
        limit: BlockLimit | None = None,
        max_context: int = 0,
    ) -> list[RequestRun]:
        """Group the requests of the first `num_tokens` tokens into runs.

        A request is short if its query has at most `max_query_len` tokens. A short run stays within
        `limit`. A long run is one request, or has at most `max_context` keys if each request is
        padded to the longest.
        """
        starts, runs = self.query_start_loc.tolist(), list[RequestRun]()
        num_reqs = starts.index(num_tokens)
        seq_lens = self.seq_lens.numpy()[:num_reqs]
        blocks = limit.counts(seq_lens).tolist() if limit else [0] * num_reqs
        num_blocks, referenced, longest = limit.num_blocks if limit else 0, 0, 0
        for index, (start, end) in enumerate(pairwise(starts[: num_reqs + 1])):
            seq_len = int(seq_lens[index]) if len(seq_lens) else end - start
            is_short = end - start <= (max_query_len if seq_len else min(max_query_len, 1))
            is_empty = not (is_short or seq_len)
            run = RequestRun(slice(start, end), slice(index, index + 1), is_short, is_empty)
            referenced, longest = referenced + blocks[index], max(longest, seq_len)
            last = runs[-1] if runs and index % MAX_REQUESTS_PER_CALL else None
            if last and last.is_short == is_short and not (is_empty or last.is_empty):
                count = index + 1 - last.requests.start
                if referenced <= num_blocks if is_short else count * longest <= max_context:
                    tokens, requests = last.tokens.start, last.requests.start
                    runs[-1] = RequestRun(slice(tokens, end), slice(requests, index + 1), is_short)
                    continue
            referenced, longest = blocks[index], seq_len
            runs.append(run)
        return runs

    def lengths(self, run: RequestRun) -> tuple[np.ndarray, np.ndarray]:
        """Return the query length and the sequence length of each of the run's requests."""
        starts = self.query_start_loc.numpy()[run.requests.start : run.requests.stop + 1]
        query_lens = np.diff(starts)
        return query_lens, self.seq_lens.numpy()[run.requests] if len(self.seq_lens) else query_lens

    def tnd_lengths(self, run: RequestRun) -> dict[str, object]:
        """Return FIA's TND lengths and block table for the requests that now hold `run.tokens`."""
        starts, first = self.query_start_loc.tolist(), run.requests.start
        stop = starts.index(run.tokens.stop, first)
        return {
            "actual_seq_qlen": [end - run.tokens.start for end in starts[first + 1 : stop + 1]],
            "actual_seq_kvlen": self.seq_lens[first:stop].clamp(min=1).tolist(),
            "block_table": self.block_table[first:stop],
        }
