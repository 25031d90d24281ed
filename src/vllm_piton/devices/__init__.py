"""The devices, and the choice between them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_piton.errors import StartupError

if TYPE_CHECKING:
    from vllm_piton.devices.interface.device import Device
    from vllm_piton.settings import Settings

_CHOICES = ("cpu", "ascend", "off")
VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"


class DeviceIdentity(NamedTuple):
    """The names that vLLM must know a device by, before any of its code is imported."""

    torch_type: str = "cpu"
    dispatch_key: str = "CPU"
    visible_variable: str | None = None
    # As Ray names it.
    resource: str = "CPU"
    mindspore_target: str = "CPU"


def identity_of(name: str) -> DeviceIdentity:
    if name == "ascend":
        return DeviceIdentity("npu", "PrivateUse1", VISIBLE_NPUS, "NPU", "Ascend")
    return DeviceIdentity()


def choose_device(has_gpu: Callable[[], bool], device_files: Path = Path("/dev")) -> str:
    """One of cpu, ascend and off, or whatever PITON_DEVICE says. It touches no NPU."""
    if chosen := os.environ.get("PITON_DEVICE", "").strip().lower():
        return chosen
    # Any sign of an NPU counts, so that a broken set-up ends in an error and not on the CPU.
    if any(device_files.glob("davinci[0-9]*")) or os.environ.get(VISIBLE_NPUS):
        return "ascend"
    return "off" if has_gpu() else "cpu"


def open_device(name: str, settings: "Settings", batch_invariant: bool = False) -> "Device":
    """Starts no thread, takes no memory and touches no NPU until the device is used.

    With `batch_invariant`, no kernel's result for a row may depend on the other rows.
    """
    if name not in _CHOICES:
        raise StartupError(f"PITON_DEVICE is {name!r}. Set it to one of: {', '.join(_CHOICES)}.")
    if name == "ascend":
        from vllm_piton.devices.ascend.installation import load_torch_npu

        load_torch_npu()
        from vllm_piton.devices.ascend.device import AscendDevice

        return AscendDevice(settings, batch_invariant)
    assert name == "cpu"
    try:
        from vllm_piton.devices.cpu.device import CpuDevice
    except ImportError as error:
        raise StartupError(
            f"Piton's CPU kernels do not load ({error}). Install vllm-piton again, with a C++20 "
            "compiler present."
        ) from error
    return CpuDevice(settings, batch_invariant)
