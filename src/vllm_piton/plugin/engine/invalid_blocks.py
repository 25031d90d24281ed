"""Keeps requests from reading KV cache blocks that another request has left wrong or unwritten.

The scheduler puts a request's blocks into the prefix cache as soon as it has scheduled them. It
learns that they are invalid only from that step's output, when it may have sent the next step.
"""

from collections.abc import Sequence
from itertools import chain

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_piton.plugin.forward.request_table import RequestTable


class InvalidBlocks:
    """Tracks the blocks of failed and skipped requests until the scheduler has evicted them."""

    def __init__(self, block_sizes: Sequence[int]) -> None:
        """`block_sizes` has the block size of each KV cache group."""
        self._block_sizes = block_sizes
        # By request id, until the scheduler has preempted or finished the request.
        self._block_ids: dict[str, set[int]] = {}

    def skip_readers(self, scheduled: SchedulerOutput, requests: RequestTable) -> set[int]:
        """Set `is_skipped` on the step's new requests whose cached prefix has an invalid block.

        Returns the ids of all the invalid blocks.
        """
        admitted = {new.req_id for new in scheduled.scheduled_new_reqs}
        # In the order of scheduling, so that a block's writer comes before its readers.
        for request in map(requests.__getitem__, scheduled.num_scheduled_tokens):
            if self._block_ids and request.id in admitted:
                groups = zip(request.block_ids, self._block_sizes, strict=True)
                prefix = {
                    block_id
                    for block_ids, block_size in groups
                    for block_id in block_ids[: request.num_computed_tokens // block_size]
                }
                request.is_skipped |= any(prefix & invalid for invalid in self._block_ids.values())
            if request.has_invalid_blocks:
                # Block 0 is the null block, which stands for any that a request does not have.
                self._block_ids[request.id] = set(chain(*request.block_ids)) - {0}
            elif self._block_ids:
                self._block_ids.pop(request.id, None)
        all_invalid = set[int]().union(*self._block_ids.values())
        # Last, since a request may have been aborted before the scheduler learned of its blocks.
        for request_id in chain(scheduled.finished_req_ids, scheduled.preempted_req_ids or ()):
            if request_id not in admitted:
                self._block_ids.pop(request_id, None)
        return all_invalid
