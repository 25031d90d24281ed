"""Device selection: chooses between the CPU and Ascend NPUs, and constructs the `Device`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_piton.errors import StartupError

if TYPE_CHECKING:
    from vllm_piton.devices.interface.device import Device
    from vllm_piton.devices.interface.profile import DeviceProfile
    from vllm_piton.settings import Settings

_CHOICES = ("cpu", "ascend", "off")
VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"


class DeviceIdentity(NamedTuple):
    """The names that vLLM, torch, Ray and MindSpore use for a device.

    vLLM needs them before any of the device's code is imported. The defaults are the CPU's.
    """

    torch_type: str = "cpu"
    dispatch_key: str = "CPU"
    visible_variable: str | None = None
    # The name of the device's resource in Ray.
    resource: str = "CPU"
    mindspore_target: str = "CPU"


def identity_of(name: str) -> DeviceIdentity:
    """Return the identity of the device called `name`, without importing its code."""
    if name == "ascend":
        return DeviceIdentity("npu", "PrivateUse1", VISIBLE_NPUS, "NPU", "Ascend")
    return DeviceIdentity()


def choose_device(has_gpu: Callable[[], bool], device_files: Path = Path("/dev")) -> str:
    """Return the value of PITON_DEVICE, or detect "ascend", "off" (a GPU host) or "cpu".

    This does not initialize an NPU, and does not validate PITON_DEVICE.
    """
    if chosen := os.environ.get("PITON_DEVICE", "").strip().lower():
        return chosen
    # Any sign of an NPU counts, so that a broken setup fails instead of falling back to the CPU.
    if any(device_files.glob("davinci[0-9]*")) or os.environ.get(VISIBLE_NPUS):
        return "ascend"
    return "off" if has_gpu() else "cpu"


def open_device(name: str, settings: "Settings", batch_invariant: bool = False) -> "Device":
    """Construct the device called `name`, or raise StartupError with the reason.

    No thread starts, no memory is allocated and no NPU is initialized until the device is used.
    With `batch_invariant`, no kernel's result for a token may depend on the other tokens.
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


def profile_of(name: str, chip: str | None, settings: "Settings") -> "DeviceProfile":
    """Describe the device called `name` without opening it, or else the Ascend `chip`."""
    if chip or name == "ascend":
        from vllm_piton.devices.ascend.profile import AscendProfile

        return AscendProfile(chip)
    from vllm_piton.devices.cpu.profile import CpuProfile

    return CpuProfile(settings)
