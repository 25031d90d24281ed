"""`piton doctor`: what Piton would run on here, and how to fix what is wrong."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from vllm_piton import ops
from vllm_piton.devices import open_device
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.releases import require_supported_vllm
from vllm_piton.plugin.selection import chosen_device
from vllm_piton.settings import parse_settings


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _reasons_vllm_skips_piton() -> Iterator[str]:
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        yield "VLLM_TARGET_DEVICE=cpu makes vLLM skip every platform plugin. Unset it."
    if "piton" not in os.environ.get("VLLM_PLUGINS", "piton").split(","):
        yield "VLLM_PLUGINS leaves Piton out. Add 'piton' to it, or unset it."


def _check_kernels(device: Device) -> None:
    x, weight = torch.rand(5, 70), torch.rand(40, 70)
    expected = x @ weight.T
    with ops.use_kernels(device.kernels):
        packed = device.pack_weight(weight.to(device.torch_device))
        product = ops.linear(x.to(device.torch_device), packed, None, 40, x.dtype)
    if not torch.allclose(product.cpu(), expected, rtol=1e-4):
        raise StartupError("The multiply gives wrong results. Install vllm-piton again.")


def doctor(additional_config: object) -> int:
    """Prints the report. Returns 1 if Piton could not serve."""
    facts = {name: _version(name) for name in ("vllm-piton", "vllm", "torch", "transformers")}
    facts["python"] = platform.python_version()
    problems, advice = list(_reasons_vllm_skips_piton()), []
    try:
        require_supported_vllm()
        if (name := chosen_device()) == "off":
            facts["device"] = "none"
            advice = [
                "Piton steps aside for a GPU or PITON_DEVICE=off. To use it, set PITON_DEVICE=cpu."
            ]
        else:
            device = open_device(name, parse_settings(additional_config))
            facts |= device.describe()
            advice = device.advice()
            _check_kernels(device)
    except StartupError as error:
        problems.append(str(error))

    for name, fact in facts.items():
        print(f"{name:<16} {fact}")
    print()
    for line in (*(f"Problem: {each}" for each in problems), *(f"Note: {each}" for each in advice)):
        print(line)
    if not problems:
        print("No problems found.")
    return 1 if problems else 0
