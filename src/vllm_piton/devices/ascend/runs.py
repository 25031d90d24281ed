"""Splits a step's requests into the runs that one attention call serves."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

# The fused attention takes no more in one call.
MOST_REQUESTS = 4096


class Run(NamedTuple):
    """Consecutive short requests, or one long one."""

    rows: slice
    requests: slice
    is_short: bool


class Requests(NamedTuple):
    """A step's lengths, on the host, and its blocks, as the attention operators are given them."""

    query_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor

    @classmethod
    def without_cache(cls, query_starts: Tensor) -> "Requests":
        return cls(query_starts, query_starts[:0], query_starts[:0])

    def runs(self, rows: int, most_rows: int) -> list[Run]:
        """A request is short if it has at most `most_rows` rows."""
        starts, runs = self.query_starts.tolist(), list[Run]()
        for index, (start, end) in enumerate(pairwise(starts[: starts.index(rows) + 1])):
            run = Run(slice(start, end), slice(index, index + 1), end - start <= most_rows)
            if run.is_short and runs and runs[-1].is_short and index % MOST_REQUESTS:
                earlier = runs.pop()
                run = Run(
                    slice(earlier.rows.start, end), slice(earlier.requests.start, index + 1), True
                )
            runs.append(run)
        return runs

    def packed(self, run: Run) -> dict[str, object]:
        """The arguments of the TND layout, for whichever requests own the run's rows now."""
        starts, first = self.query_starts.tolist(), run.requests.start
        stop = starts.index(run.rows.stop, first)
        return {
            "actual_seq_qlen": [end - run.rows.start for end in starts[first + 1 : stop + 1]],
            "actual_seq_kvlen": self.seq_lens[first:stop].clamp(min=1).tolist(),
            "block_table": self.block_table[first:stop],
        }
