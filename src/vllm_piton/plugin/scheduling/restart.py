"""Drops a live request's KV cache, so that the scheduler computes the request again."""

from time import monotonic

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus


class RestartingScheduler(Scheduler):
    """vLLM's scheduler, with a way to restart a request whose KV cache is no longer valid."""

    def _restart(self, request: Request, *, drop_stale_output: bool) -> None:
        """Free the request's blocks, so that it is scheduled again from its first token.

        A running request is preempted. `drop_stale_output` discards the tokens of its steps in
        flight, which are otherwise delivered.
        """
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, monotonic(), drop_stale_output=drop_stale_output)
        else:
            # A waiting request may hold blocks, as a streaming session does between its turns.
            self._free_caches(request)
            request.num_computed_tokens = 0

    def _free_caches(self, request: Request) -> None:
        """Free the request's KV cache blocks and its references to encoder outputs."""
        self._free_request_blocks(request)
        self.encoder_cache_manager.free(request)
