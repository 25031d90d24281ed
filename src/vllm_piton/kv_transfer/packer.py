"""The thread that waits for a producer's copies from an asynchronous device, and packs them.

The connections' own threads cannot wait for a copy. That may take as long as two steps, and they
must send keep-alives meanwhile.
"""

from collections.abc import Callable
from queue import Queue
from threading import Thread

from vllm_piton.devices.interface.kv_transfer import DeviceKVTransfer

_CLOSE_SECONDS = 5


class Packer:
    """Runs jobs in the order of their submission, on one thread. A job must not raise."""

    def __init__(self, kv_transfer: DeviceKVTransfer) -> None:
        self._kv_transfer = kv_transfer
        self._jobs: Queue[Callable[[], object] | None] = Queue()
        self._thread = Thread(target=self._run, name="piton-pack", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """True while a job is waiting or running."""
        return self._jobs.unfinished_tasks > 0

    def submit(self, job: Callable[[], object]) -> None:
        """Queue a job, without waiting."""
        self._jobs.put(job)

    def close(self) -> None:
        """End the thread after the jobs that are queued."""
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        self._kv_transfer.attach_thread()
        while job := self._jobs.get():
            job()
            # It holds pinned memory.
            del job
            self._jobs.task_done()
