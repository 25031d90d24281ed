"""An API server's life after start-up: its status, its draining, and how its process ends.

On a signal, vLLM would stop the engine first. That fails the requests which are still being read
or tokenized, and with several API servers all requests. So Piton takes the signals, and stops the
engine last.
"""

import asyncio
import faulthandler
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from vllm import envs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.server.metrics import Metrics
from vllm_piton.plugin.server.monitor import EngineMonitor
from vllm_piton.plugin.server.status import Status

_POLL_SECONDS = 0.5
# What an engine without work gets to release its device, before it is killed.
_ENGINE_EXIT_SECONDS = 15
# What connections get to close after the engine has stopped. uvicorn would wait for ever.
_CONNECTION_SECONDS = 3
# What the process gets to end after the engine's time is up.
_PROCESS_EXIT_SECONDS = 30


class Lifecycle:
    """Watches, drains and ends one API server. Create it on the server's event loop."""

    def __init__(self, engine: AsyncLLM, server: uvicorn.Server) -> None:
        self._engine, self._server = engine, server
        self._client: Any = engine.engine_core
        self._metrics = None
        # With several API servers, each gets every report, and /metrics adds up their counters.
        if engine.log_stats and self._client.client_index == 0:
            self._metrics = Metrics(str(engine.model_config.served_model_name))
        self._monitor = EngineMonitor(engine, self._metrics.record if self._metrics else _ignore)
        self._num_open_requests = 0
        # When draining ends, by `time.monotonic`. None until a signal has come.
        self._deadline: float | None = None
        self._is_stopping = self._has_failed = False
        self._signalled = asyncio.Event()

    async def start(self) -> None:
        """Take over SIGTERM and SIGINT from vLLM, and begin to watch the engine."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        self._server.config.timeout_graceful_shutdown = _CONNECTION_SECONDS
        if handler := self._engine.output_handler:
            # vLLM 0.35 cancels this task before it has told the requests.
            handler.add_done_callback(lambda _: self._fail_requests())
        await self._monitor.start()
        self._export_status()
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._exit_if_failed)

    @property
    def status(self) -> Status:
        """What `/health` says now."""
        if self._is_engine_lost() and not self._is_stopping:
            return Status.DEAD
        if self._monitor.frozen_since is not None:
            return Status.FROZEN
        if self._has_failed:
            return Status.DEAD
        return Status.READY if self._deadline is None else Status.DRAINING

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Count a request as open, so that draining waits for it."""
        self._num_open_requests += 1
        try:
            yield
        finally:
            self._num_open_requests -= 1

    def _on_signal(self, number: int) -> None:
        if self._deadline is None:
            self._has_failed = self._is_engine_lost()
            timeout = self._engine.vllm_config.shutdown_timeout
            self._deadline = time.monotonic() + timeout
            count = self._num_open_requests
            logger.info("Draining for up to %d s, with %d open requests.", timeout, count)
            self._export_status()
            self._signalled.set()
        # Supervisors repeat SIGTERM, but a second Ctrl-C comes from someone who will not wait.
        elif number == signal.SIGINT:
            self._deadline = time.monotonic()

    def _is_engine_lost(self) -> bool:
        """Whether the engine has ended, other than by a signal that this process has got too."""
        if self._deadline is None or self._has_failed:
            return self._engine.errored
        manager = self._client.resources.engine_manager
        return bool(manager and manager.failed_proc_name)

    def _has_work(self) -> bool:
        # A background response has no open HTTP request.
        return bool(self._num_open_requests or self._engine.get_num_unfinished_requests())

    def _has_given_up(self) -> bool:
        if self._engine.errored:
            return self._deadline is not None or not envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH
        since, limit = self._monitor.frozen_since, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        is_for_good = since is not None and time.monotonic() - since > limit
        return is_for_good and not envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH

    def _has_drained(self) -> bool:
        return self._deadline is not None and (
            time.monotonic() >= self._deadline or not self._has_work()
        )

    async def _run(self) -> None:
        while not (self._has_given_up() or self._has_drained()):
            self._monitor.poll()
            self._export_status()
            if self._signalled.is_set():
                await asyncio.sleep(0.05)
            else:
                await _wait(self._signalled, _POLL_SECONDS)
        await self._stop()
        # vLLM's own clean-up follows. The event loop cancels this task as its last act.
        await asyncio.Event().wait()

    async def _stop(self) -> None:
        status = self.status
        self._has_failed |= status in (Status.DEAD, Status.FROZEN)
        self._is_stopping = True
        self._export_status()
        timeout = self._engine_exit_seconds(status)
        # From a thread that needs no GIL, this prints every stack and exits with status 1.
        faulthandler.dump_traceback_later(timeout + _PROCESS_EXIT_SECONDS, exit=True, file=2)
        if self._has_failed:
            logger.error("The server is stopping, because its engine is %s.", status.value)
        elif self._has_work():
            logger.warning(
                "The server is stopping, and fails its open requests. --shutdown-timeout sets "
                "how many seconds they get."
            )
        try:
            await self._monitor.close()
            # A stopping engine would abort them, and a client takes that for a whole answer.
            self._fail_requests()
            await asyncio.to_thread(self._engine.shutdown, timeout)
        finally:
            self._server.should_exit = True

    def _engine_exit_seconds(self, status: Status) -> float:
        if status is Status.FROZEN or self._engine.get_num_unfinished_requests():
            return 0
        transfer = self._engine.vllm_config.kv_transfer_config
        # A prefill engine ends by itself once decode servers have fetched its prompts.
        if self._deadline is not None and transfer and transfer.is_kv_producer:
            return max(self._deadline - time.monotonic(), _ENGINE_EXIT_SECONDS)
        return _ENGINE_EXIT_SECONDS

    def _fail_requests(self) -> None:
        self._engine.output_processor.propagate_error(EngineDeadError())

    def _export_status(self) -> None:
        if self._metrics:
            self._metrics.set_status(self.status)

    def _exit_if_failed(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            logger.error("Piton cannot watch the engine any longer.", exc_info=error)
        # vLLM may have ended the server before `_run` has seen why.
        if error or self._has_failed or (not self._is_stopping and self._is_engine_lost()):
            sys.exit(1)


def _ignore(_: object) -> None:
    pass


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
