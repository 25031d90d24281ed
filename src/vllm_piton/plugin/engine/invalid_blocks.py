"""Keeps requests from reading KV cache blocks that another request has left wrong or unwritten.

The scheduler offers a request's blocks as a cached prefix as soon as it has scheduled them. It
hears that the request is void only from that step's output, when it may have planned the next.
"""

from collections.abc import Sequence
from itertools import chain

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_piton.plugin.forward.request_table import RequestTable


class InvalidBlocks:
    def __init__(self, block_sizes: Sequence[int]) -> None:
        """`block_sizes` has one for each KV cache group."""
        self._block_sizes = block_sizes
        # Of each void request that the scheduler has not yet preempted or finished.
        self._blocks: dict[str, set[int]] = {}

    def skip_readers(self, scheduled: SchedulerOutput, requests: RequestTable) -> None:
        """Skips the step's new requests whose cached prefix has a void block."""
        admitted = {new.req_id for new in scheduled.scheduled_new_reqs}
        # In the order of scheduling, so that a block's writer comes before its readers.
        for request in map(requests.__getitem__, scheduled.num_scheduled_tokens):
            if self._blocks and request.id in admitted:
                groups = zip(request.block_ids, self._block_sizes, strict=True)
                prefix = {
                    x
                    for blocks, size in groups
                    for x in blocks[: request.num_computed_tokens // size]
                }
                request.is_skipped |= any(prefix & void for void in self._blocks.values())
            if request.has_invalid_blocks:
                # Block 0 stands for any that a request does not have.
                self._blocks[request.id] = set(chain(*request.block_ids)) - {0}
            elif self._blocks:
                self._blocks.pop(request.id, None)
        # Only now, since a request may have been aborted before the scheduler has heard of it.
        for request_id in chain(scheduled.finished_req_ids, scheduled.preempted_req_ids or ()):
            if request_id not in admitted:
                self._blocks.pop(request_id, None)
