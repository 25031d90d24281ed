"""Reserves the part of a KV cache that has no memory yet, as that part shrinks."""

import ctypes
import mmap
import random
import threading
import weakref

import torch

from vllm_piton.devices.reservations import Reservation

_REFRESH_SECONDS = 2
# These put the estimate within about 3% of the KV cache's size, whatever that is.
_NUM_SAMPLES = 256


class KVReservation:
    """Keeps `reservation` at the bytes of `memory` that were never written, until that is freed."""

    def __init__(self, memory: torch.Tensor, reservation: Reservation) -> None:
        self._size, self._reservation = memory.nbytes, reservation
        first, stride = memory.data_ptr() // mmap.PAGESIZE, memory.nbytes / _NUM_SAMPLES
        # Evenly spaced pages could all lie at the start of a layer's blocks.
        jitter = random.Random(0).random
        self._pages = [
            first + int((i + jitter()) * stride) // mmap.PAGESIZE for i in range(_NUM_SAMPLES)
        ]
        self._lock, self._freed, self._is_asleep = threading.RLock(), threading.Event(), False
        self._mincore = ctypes.PyDLL(None).mincore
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
            missing = sum(not self._is_resident(page) for page in self._pages) if is_wanted else 0
            self._reservation.set(self._size * missing // _NUM_SAMPLES)

    def _is_resident(self, page: int) -> bool:
        address, flags = ctypes.c_void_p(page * mmap.PAGESIZE), ctypes.c_ubyte()
        self._mincore(address, ctypes.c_size_t(1), ctypes.byref(flags))
        return bool(flags.value & 1)
