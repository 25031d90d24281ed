"""Estimates the memory of a loaded quantized weight from the checkpoint's headers alone."""

import math

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import CheckpointFormat


def packed_bytes(format: CheckpointFormat, module: StoredModule) -> int:
    """Return a lower bound on the packed size of a quantized module's weights and scales."""
    scales = (info for part, info in module.parts.items() if "scale" in part)
    # A scale takes at least a byte on any device.
    return format.qweight_bytes(module) + sum(math.prod(info.shape) for info in scales)
