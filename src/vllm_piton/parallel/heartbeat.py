"""Ends a rank when another is lost, so that no collective waits for ever and the server stops.

vLLM watches only the workers of its own host, and logs the errors of most workers and goes on.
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
# When all ranks are told to stop, the others hear of it this soon after the first.
_GRACE_SECONDS = 3


def abort_rank(cause: str) -> NoReturn:
    """At once: the main thread may be within a collective."""
    _logger.exception("This rank ends, since %s.", cause)
    logging.shutdown()
    os._exit(1)


class Heartbeat:
    def __init__(self, ranks: Ranks) -> None:
        """Call it once the slow parts of the start are over."""
        ranks.world_peers.all_reduce_max(0)
        self._peers, self._stopped = ranks.new_peers("all", _TIMEOUT), threading.Event()
        self._thread = threading.Thread(target=self._beat, name="piton-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        try:
            while not self._stopped.wait(_BEAT_SECONDS):
                self._peers.all_reduce_max(0)
        except RuntimeError:
            if not self._stopped.wait(_GRACE_SECONDS):
                abort_rank("another one has ended or does not answer")
