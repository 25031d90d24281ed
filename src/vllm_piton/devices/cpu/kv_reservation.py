"""Reserves the part of a KV cache that has no memory yet, as that part shrinks."""

import random
import threading
import weakref

import torch

from vllm_piton.devices.libc import count_resident_pages
from vllm_piton.devices.reservations import Reservation

_REFRESH_SECONDS = 2
# These put the estimate within about 3% of the KV cache's size, whatever that is.
_NUM_SAMPLES = 256


class KVReservation:
    """Keeps `reservation` at the bytes of `memory` that were never written, until that is freed."""

    def __init__(self, memory: torch.Tensor, reservation: Reservation) -> None:
        self._size, self._reservation = memory.nbytes, reservation
        start, stride = memory.data_ptr(), memory.nbytes / _NUM_SAMPLES
        # Evenly spaced pages could all lie at the start of a layer's blocks.
        jitter = random.Random(0).random
        self._samples = [start + int((i + jitter()) * stride) for i in range(_NUM_SAMPLES)]
        self._lock, self._freed, self._is_asleep = threading.RLock(), threading.Event(), False
        self._refresh()
        weakref.finalize(memory.untyped_storage(), self._end)
        threading.Thread(target=self._watch, name="piton-kv-reservation", daemon=True).start()

    def set_asleep(self, is_asleep: bool) -> None:
        """Leave the memory to others while the engine sleeps."""
        self._is_asleep = is_asleep
        self._refresh()

    def _end(self) -> None:
        self._freed.set()
        self._refresh()

    def _watch(self) -> None:
        while not self._freed.wait(_REFRESH_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            is_wanted = not (self._is_asleep or self._freed.is_set())
            missing = sum(not count_resident_pages(x, 1) for x in self._samples) if is_wanted else 0
            self._reservation.set(self._size * missing // _NUM_SAMPLES)
