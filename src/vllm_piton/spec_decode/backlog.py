"""Lets a draft model skip steps while no drafts are needed, and catch up on its KV cache later."""

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Span


class DraftBacklog:
    """The set of KV cache blocks that the target model has written, but the draft model has not.

    It is kept by block id, since a cached prefix outlives its request. At worst, a block that has
    been reallocated in the meantime is computed twice.
    """

    def __init__(self, group: int, tokens_per_block: int) -> None:
        """`group` is the draft model's KV cache group. It must have no sliding window."""
        self._group, self._block_size = group, tokens_per_block
        self._block_ids: set[int] = set()

    def add(self, span: Span) -> None:
        """Mark the blocks that the target model has just written for one request."""
        request = span.request
        self._block_ids.update(self._ids(request, span.first_position, request.num_computed_tokens))

    def remove(self, request: Request, positions: range) -> None:
        """Unmark the blocks that are up to date once the draft model has computed `positions`."""
        block_start = positions.stop - positions.stop % self._block_size
        stop = positions.stop if positions.stop >= request.num_computed_tokens else block_start
        self._block_ids.difference_update(self._ids(request, positions.start, stop))

    def first_missing(self, request: Request) -> int:
        """Return the first position of a request that the draft model still has to compute.

        Blocks that the draft model has filled for another request are skipped.
        """
        position = request.draft_state.num_computed_tokens
        block_ids, block_size = request.block_ids[self._group], self._block_size
        for index in range(position // block_size, request.num_computed_tokens // block_size):
            if block_ids[index] in self._block_ids:
                break
            position = (index + 1) * block_size
        return position

    def _ids(self, request: Request, start: int, stop: int) -> list[int]:
        block_size = self._block_size
        return request.block_ids[self._group][start // block_size : -(-stop // block_size)]
