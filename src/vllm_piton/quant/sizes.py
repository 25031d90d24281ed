"""Estimates the memory of a loaded quantized weight from the checkpoint's headers alone."""

import math

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import CheckpointFormat

# No device stores a scale in fewer bytes.
_MIN_SCALE_BYTES = 2


def packed_bytes(format: CheckpointFormat, module: StoredModule) -> int:
    """Return a lower bound on the packed size of a quantized module's weights and scales."""
    scales = (info for part, info in module.parts.items() if "scale" in part)
    return format.qweight_bytes(module) + _MIN_SCALE_BYTES * sum(math.prod(x.shape) for x in scales)
