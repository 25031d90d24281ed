"""Watches an API server's engines: collects their ranks' reports, and calls their main loops."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.monitoring.report import Report
from vllm_piton.plugin.server.inbox import Inbox, host_for_workers
from vllm_piton.plugin.server.liveness import Liveness

_FIRST_REPORT_SECONDS = 10
_CALL_SECONDS = 2


class EngineMonitor:
    """Knows whether any DP engine of one API server is frozen, as of the last `poll`."""

    def __init__(self, engine: AsyncLLM, on_report: Callable[[Report], None]) -> None:
        self._client: Any = engine.engine_core
        self._on_report = on_report
        parallel = engine.vllm_config.parallel_config
        self._inbox, self._num_ranks = Inbox(host_for_workers(parallel)), parallel.world_size
        self._cores = dict(
            zip(self._client.engine_ranks_managed, self._client.core_engines, strict=True)
        )
        self._engines = {index: Liveness() for index in self._cores}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._polled_at = self._called_at = time.monotonic()
        # When the engine was found frozen, by `time.monotonic`. None while it is not.
        self.frozen_since: float | None = None

    async def start(self) -> None:
        """Have every worker report to this API server, and wait a while for the first reports."""
        for index in self._engines:
            arguments = self._inbox.address, self._inbox.token, index
            self._call(index, "collective_rpc", "report_to", None, arguments)
        deadline = time.monotonic() + _FIRST_REPORT_SECONDS
        while any(x.num_ranks < self._num_ranks for x in self._engines.values()):
            if time.monotonic() > deadline:
                logger.warning(
                    "Not every worker's reports arrive at %s, and /health and /metrics leave out "
                    "those that do not. Check VLLM_HOST_IP and the firewall.",
                    self._inbox.address,
                )
                return
            await asyncio.sleep(0.005)
            self._read_reports()

    def poll(self) -> None:
        """Read the new reports, and update `frozen_since`. Call this about once a second."""
        now = time.monotonic()
        for liveness in self._engines.values():
            liveness.tick(now - self._polled_at)
        self._polled_at = now
        self._read_reports()
        if now - self._called_at >= _CALL_SECONDS:
            self._called_at = now
            for index in [index for index, call in self._calls.items() if call.done()]:
                # Any call would do that changes nothing, and that does not wait for the workers.
                self._call(index, "is_scheduler_paused")
        causes = {index: why for index, x in self._engines.items() if (why := x.why_frozen())}
        if causes and self.frozen_since is None:
            self.frozen_since = now
            for index, cause in causes.items():
                logger.error("Engine %d is frozen: %s.", index, cause)
        elif not causes and self.frozen_since is not None:
            self.frozen_since = None
            logger.info("The engine is no longer frozen.")

    async def close(self) -> None:
        """Stop watching. An open call gets a moment to end, as a stopping engine warns of it."""
        self._inbox.close()
        if self._calls:
            await asyncio.wait(self._calls.values(), timeout=0.5)
        for call in self._calls.values():
            call.cancel()

    def _read_reports(self) -> None:
        for report in self._inbox.take():
            self._engines[report.engine].note_report(report.rank, report.is_computing)
            self._on_report(report)

    def _call(self, index: int, method: str, *args: Any) -> None:
        async def call() -> None:
            # An error is an answer too, and vLLM raises it as a bare `Exception`.
            with suppress(Exception):
                await self._client._call_utility_async(method, *args, engine=self._cores[index])
            self._engines[index].note_answer()

        self._calls[index] = asyncio.create_task(call())
