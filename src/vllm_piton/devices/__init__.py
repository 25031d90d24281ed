"""The devices, and the choice between them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_piton.errors import StartupError

if TYPE_CHECKING:
    from vllm_piton.devices.device import Device
    from vllm_piton.settings import Settings

_CHOICES = ("cpu", "ascend", "off")


def choose_device(has_gpu: Callable[[], bool], device_files: Path = Path("/dev")) -> str:
    """One of cpu, ascend and off, or whatever PITON_DEVICE says. It touches no NPU."""
    if chosen := os.environ.get("PITON_DEVICE", "").strip().lower():
        return chosen
    if any(device_files.glob("davinci[0-9]*")):
        return "ascend"
    return "off" if has_gpu() else "cpu"


def open_device(name: str, settings: "Settings", batch_invariant: bool = False) -> "Device":
    """Starts no thread and takes no memory until the device is used.

    With `batch_invariant`, no kernel's result for a row may depend on the other rows.
    """
    if name not in _CHOICES:
        raise StartupError(f"PITON_DEVICE is {name!r}. Set it to one of: {', '.join(_CHOICES)}.")
    if name == "ascend":
        raise StartupError(
            "This host has an Ascend NPU or PITON_DEVICE asks for one, but Piton's Ascend device "
            "is not built yet. Set PITON_DEVICE=cpu to serve on the CPU, or PITON_DEVICE=off to "
            "leave the NPU to another plugin."
        )
    assert name == "cpu"
    try:
        from vllm_piton.devices.cpu.device import CpuDevice
    except ImportError as error:
        raise StartupError(
            f"Piton's CPU kernels do not load ({error}). Install vllm-piton again, with a C++20 "
            "compiler present."
        ) from error
    return CpuDevice(settings, batch_invariant)
