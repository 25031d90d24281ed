"""Turns a failed allocation during loading into one message with the sizes."""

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
_SIGNS = re.compile(r"allocate memory|bad_alloc|can't start new thread")
_ASKED = re.compile(r"(?:allocate|mmap) (\d+) bytes")


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_SIGNS.search(str(error)))
    )


@contextmanager
def explaining_out_of_memory(device: Device) -> Iterator[None]:
    """For what the checks before loading cannot foresee, such as a model too large to build."""
    host = Host()
    on_device, on_host, mapped = device.memory.info(), host.memory(), host.mapped_bytes()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The model's weights do not fit in the device's memory, of which "
            f"{format_bytes(on_device.available)} was available. Choose a smaller model, or one in "
            "a format that the device need not convert."
        ) from error
    except Exception as error:
        # A device that names its own failed allocation does not know what loading has taken.
        if not is_out_of_memory(error) and not is_out_of_memory(error.__cause__):
            raise
        asked = _ASKED.search(str(error))
        needed = host.mapped_bytes() - mapped + (int(asked[1]) if asked else 0)
        need = f"Loading the model takes over {format_bytes(max(needed, on_host.available))}"
        raise out_of_memory_error(need, on_host) from error
