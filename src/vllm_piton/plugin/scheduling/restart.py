"""Drops a live request's KV cache, so that the scheduler computes the request again."""

from time import monotonic
from typing import Any

from vllm.distributed.aux_output_connector.connector import AuxOutputConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus


class RestartingScheduler(Scheduler):
    """vLLM's scheduler, with a way to restart a request whose KV cache is no longer valid."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._aux_output_updates: list[AuxOutputConnectorMetadata] = []

    def _restart(self, request: Request, *, drop_stale_output: bool) -> None:
        """Free the request's blocks, so that it is scheduled again from its first token.

        A running request is preempted. `drop_stale_output` discards the tokens of its steps in
        flight, which are otherwise delivered.
        """
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, monotonic(), drop_stale_output=drop_stale_output)
            self._queue_aux_output_update()
        else:
            # A waiting request may hold blocks, as a streaming session does between its turns.
            self._free_caches(request)
            request.num_computed_tokens = 0

    def _free_caches(self, request: Request) -> None:
        """Free the request's KV cache blocks, encoder outputs and routed experts."""
        if self.aux_output_connector:
            self.aux_output_connector.request_finished(request)
            self._queue_aux_output_update()
        self._free_request_blocks(request)
        self.encoder_cache_manager.free(request)

    def _queue_aux_output_update(self) -> None:
        """Tell the worker of a restart apart from the next step, which may resume the request.

        One message of vLLM's auxiliary output connector cannot both end and run a request.
        """
        if connector := self.aux_output_connector:
            update = connector.build_connector_meta(SchedulerOutput.make_empty(), self.requests)
            self._aux_output_updates.append(update)

    def _take_aux_output_updates(self) -> list[AuxOutputConnectorMetadata]:
        updates, self._aux_output_updates = self._aux_output_updates, []
        return updates
