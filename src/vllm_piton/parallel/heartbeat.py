"""A heartbeat that aborts a rank when another is lost, so that no collective hangs the server.

vLLM monitors only the workers on its own host, and for most workers it logs an error and continues.
"""

import logging
import os
import threading
from datetime import timedelta
from typing import NoReturn

from vllm_piton.parallel.ranks import Ranks

_logger = logging.getLogger("vllm.piton")
_BEAT_SECONDS = 1
_TIMEOUT = timedelta(seconds=20)
# In a normal shutdown, every rank gets the stop signal within this time of the first.
_GRACE_SECONDS = 3


def abort_rank(cause: str) -> NoReturn:
    """Log the current exception and exit at once: the main thread may be in a collective."""
    _logger.exception("This rank is exiting because %s.", cause)
    logging.shutdown()
    os._exit(1)


class Heartbeat:
    """A thread that all-reduces with all ranks every second, and aborts if that fails."""

    def __init__(self, ranks: Ranks) -> None:
        """Wait for all ranks and start the thread. Call this after the slow start-up phases."""
        ranks.world_peers.all_reduce_max(0)
        # Each beat takes this rank's flag, and gives whether any rank has it set.
        self.is_computing = self.is_any_computing = False
        self._peers, self._stopped = ranks.new_peers("all", _TIMEOUT), threading.Event()
        self._thread = threading.Thread(target=self._beat, name="piton-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop the heartbeat, so that the exit of other ranks does not abort this one."""
        self._stopped.set()

    def _beat(self) -> None:
        try:
            while not self._stopped.wait(_BEAT_SECONDS):
                self.is_any_computing = bool(self._peers.all_reduce_max(self.is_computing)[0])
        except RuntimeError:
            if not self._stopped.wait(_GRACE_SECONDS):
                abort_rank("another rank has exited or does not respond")
