"""Keeps the proxy's memory at what its open requests need."""

import asyncio
import gc
import time

from vllm_piton.devices.libc import return_free_pages

# The least time between two sweeps, and the largest share of the time that they may take.
_INTERVAL_SECONDS, _MAX_SHARE = 2, 0.005


async def sweep_heap() -> None:
    """Free reference cycles and give free pages back to the system, until cancelled.

    A failed or cancelled request leaves cycles in Python's oldest generation, which is collected
    only after it has grown by a quarter. glibc keeps the pages of a burst of requests.
    """
    gc.collect()
    # The modules' objects are then left out, and a collection costs only what requests hold.
    gc.freeze()
    while True:
        began = time.thread_time()
        gc.collect()
        return_free_pages()
        await asyncio.sleep(max(_INTERVAL_SECONDS, (time.thread_time() - began) / _MAX_SHARE))
