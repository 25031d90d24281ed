"""Chooses this process's device. Safe to import while vLLM is still importing itself."""

from vllm_piton.devices import choose_device

# An environment variable that Piton's Ray executor sets in the workers that it starts on CPUs.
ON_RAY_WORKER = "PITON_ON_RAY_WORKER"


def chosen_device() -> str:
    """Return "cpu", "ascend" or "off", from `PITON_DEVICE` and the hardware of this host.

    With the variable unset and no NPU, the result is "off" if vLLM finds a GPU or TPU.
    """
    from vllm import platforms

    detectors = (
        platforms.cuda_platform_plugin,
        platforms.rocm_platform_plugin,
        platforms.xpu_platform_plugin,
        platforms.tpu_platform_plugin,
    )
    return choose_device(lambda: any(detect() for detect in detectors))
