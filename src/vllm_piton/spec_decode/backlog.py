"""Lets a draft model fall behind while it is not wanted, and tells what it has to catch up on."""

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Span


class DraftBacklog:
    """The blocks that have the target's keys and lack the drafter's.

    It goes by block, since a prefix outlives its request. A block that has since been given out
    anew at worst gets its keys twice.
    """

    def __init__(self, group: int, tokens_in_block: int) -> None:
        """The group's blocks must stay with their request, as a sliding window's do not."""
        self._group, self._size = group, tokens_in_block
        self._blocks: set[int] = set()

    def add(self, span: Span) -> None:
        self._blocks.update(
            self._of(span.request, span.first_position, span.request.num_computed_tokens)
        )

    def remove(self, request: Request, positions: range) -> None:
        whole = positions.stop - positions.stop % self._size
        stop = positions.stop if positions.stop >= request.num_computed_tokens else whole
        self._blocks.difference_update(self._of(request, positions.start, stop))

    def first_lacking(self, request: Request) -> int:
        """It skips the blocks that the drafter has filled for another request."""
        known, blocks = request.draft_state.num_computed_tokens, request.block_ids[self._group]
        for index in range(known // self._size, request.num_computed_tokens // self._size):
            if blocks[index] in self._blocks:
                break
            known = (index + 1) * self._size
        return known

    def _of(self, request: Request, start: int, stop: int) -> list[int]:
        return request.block_ids[self._group][start // self._size : -(-stop // self._size)]
