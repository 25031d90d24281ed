"""Packing weights into the layouts of csrc/weights."""

import torch
from torch.nn import functional

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.memory import WeightMemory
from vllm_piton.devices.cpu.quantized import pack_quantized
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix, stacked

# The share of steps with an escape beyond which their mispredicted branches cost more than the
# bytes saved.
_MOST_ESCAPES = 0.15


def padded(size: int) -> int:
    return size + -size % _native.PANEL


class WeightPacker:
    """Gives each matrix's memory back while packing it, so that no weight is ever held twice."""

    def __init__(self, runtime: _native.Runtime, compress: bool, narrow: bool = True) -> None:
        """With `narrow`, scales take the narrowest type that holds them."""
        self._runtime, self._compress, self._narrow = runtime, compress, narrow
        self._memory = WeightMemory()

    def pack(self, matrix: Matrix) -> list[torch.Tensor]:
        is_stack = len(matrix.shape) == 3
        if isinstance(matrix, QuantizedMatrix):
            stack = matrix if is_stack else stacked([matrix])
            return pack_quantized(stack, self._memory, self._narrow)
        if is_stack and (missing := -matrix.shape[1] % _native.PANEL):
            matrix = functional.pad(matrix, (0, 0, 0, missing))
        return self._pack_floats(matrix.contiguous().flatten(0, -2))

    def _pack_floats(self, matrix: torch.Tensor) -> list[torch.Tensor]:
        panels, depth = padded(matrix.shape[0]) // _native.PANEL, padded(matrix.shape[1])

        if self._compress and matrix.dtype == torch.bfloat16:
            headers = torch.empty((panels, _native.HEADER_WORDS), dtype=torch.int32)
            count = self._runtime.plan_compression(headers, matrix)
            if count - 1 <= _MOST_ESCAPES * panels * depth // 2:
                shape = (panels, depth // 2, _native.COMPRESSED_STEP_BYTES)
                steps = self._memory.empty(shape, torch.uint8)
                escapes = self._memory.empty((count, _native.ESCAPE_WORDS), torch.int32)
                self._runtime.pack_compressed(steps, headers, escapes, matrix, True)
                return [steps, headers, escapes]

        plain = self._memory.empty((panels, depth, _native.PANEL), matrix.dtype)
        self._runtime.pack(plain, matrix, True)
        return [plain]
