"""The labels of `vllm:piton_device_info`."""

from vllm_piton.devices.interface.device import Device


def device_labels(device: Device) -> dict[str, str]:
    """Return the device's name, its number of threads and, for a CPU, its instruction set."""
    facts = device.describe()
    return {
        "device": facts["device"],
        "instruction_set": facts.get("instruction set", ""),
        "threads": str(device.threads),
    }
