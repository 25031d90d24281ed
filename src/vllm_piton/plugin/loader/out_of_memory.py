"""Turns an out-of-memory (OOM) error during loading into one message that gives the sizes."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import format_bytes, out_of_memory_error

# torch and Python raise these as plain RuntimeErrors.
_OOM_MESSAGES = re.compile(r"allocate memory|bad_alloc|can't start new thread")
_REQUESTED_BYTES = re.compile(r"(?:allocate|mmap) (\d+) bytes")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on the device."""
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_OOM_MESSAGES.search(str(error)))
    )


@contextmanager
def explaining_out_of_memory(device: Device) -> Iterator[None]:
    """Re-raise a failed allocation in the body as a `StartupError` with the sizes.

    This covers what the checks before loading cannot foresee, such as a model too large to build.
    """
    host = Host()
    device_memory, host_memory = device.memory.info(), host.memory()
    mapped_before = host.mapped_bytes()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The model's weights do not fit in the device's memory, of which "
            f"{format_bytes(device_memory.available)} was available. Choose a smaller model, or "
            "one in a format that the device need not convert."
        ) from error
    except Exception as error:
        # A device's own OOM error does not know how much loading has taken, so it is replaced too.
        if not is_out_of_memory(error) and not is_out_of_memory(error.__cause__):
            raise
        requested = _REQUESTED_BYTES.search(str(error))
        needed = host.mapped_bytes() - mapped_before + (int(requested[1]) if requested else 0)
        need = f"Loading the model takes over {format_bytes(max(needed, host_memory.available))}"
        raise out_of_memory_error(need, host_memory) from error
