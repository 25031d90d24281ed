"""The memory that quantized matrices take once they are loaded, from their headers alone."""

import math

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import CheckpointFormat

# A device holds no scale in fewer.
_SCALE_BYTES = 2


def packed_bytes(format: CheckpointFormat, module: StoredModule) -> int:
    """A lower bound for the codes and scales of a module that `format` claims."""
    scales = (entry for part, entry in module.parts.items() if "scale" in part)
    return format.qweight_bytes(module) + _SCALE_BYTES * sum(math.prod(x.shape) for x in scales)
