"""Packs weights into the CPU GEMM's panel layouts, which csrc/weights/ defines."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.blocks import pack_blocks
from vllm_piton.devices.cpu.eight_bits import quantize_fp8, quantize_int8
from vllm_piton.devices.cpu.int4 import quantize_int4
from vllm_piton.devices.cpu.memory import WeightMemory
from vllm_piton.devices.cpu.numa import NumaLayout
from vllm_piton.devices.cpu.quantized import Allocate, pack_quantized
from vllm_piton.devices.cpu.weight_files import CpuWeightFiles
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.devices.libc import return_free_pages
from vllm_piton.ops import PackedWeight
from vllm_piton.quant import online
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix, stack_matrices

# If a larger share of a 12-bit weight's steps needs an escape, the mispredicted branches cost more
# than the saved bytes gain.
_MAX_ESCAPE_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class FloatPanels(PackedWeight):
    """A "float" weight, whose `data` is [num_panels, padded K, 32]. See csrc/weights/panel.h."""


@dataclass(frozen=True, eq=False)
class CompressedPanels(PackedWeight):
    """A "bf16_12" weight: bfloat16, stored exactly in 12 bits. See csrc/weights/compressed.h."""

    headers: torch.Tensor
    escapes: torch.Tensor


def padded(size: int) -> int:
    """Round `size` up to a whole number of panels."""
    return size + -size % _native.PANEL


class WeightPacker:
    """Packs weights, and frees each source as it goes, so that no weight is held twice."""

    def __init__(
        self,
        runtime: _native.Runtime,
        compress: bool,
        narrow: bool = True,
        memory: WeightMemory | None = None,
        numa: NumaLayout | None = None,
    ) -> None:
        """With `compress`, bfloat16 takes 12 bits. With `narrow`, scales take 16 if exact."""
        self._runtime, self._compress, self._narrow = runtime, compress, narrow
        self._memory, self._numa = memory or WeightMemory(), numa or NumaLayout()

    def pack(self, matrix: Matrix) -> PackedWeight:
        """Pack a weight [N, K] or a stack [count, N, K]. This may destroy `matrix`."""
        is_stack = len(matrix.shape) == 3
        allocate = partial(self.allocate, matrix.shape[0] if is_stack else 1)
        if isinstance(matrix, QuantizedMatrix):
            stack = matrix if is_stack else stack_matrices([matrix])
            if stack.block_size:
                return pack_blocks(stack, allocate, self._narrow)
            return pack_quantized(stack, self._runtime, allocate, self._narrow)
        if is_stack and (missing := -matrix.shape[1] % _native.PANEL):
            matrix = functional.pad(matrix, (0, 0, 0, missing))
        return self._pack_floats(matrix.contiguous().flatten(0, -2), allocate)

    def allocate(self, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a new tensor for a stack of `count` matrices, on the nodes that will read it."""
        tensor = self._memory.empty(shape, dtype)
        self._numa.place(tensor, count)
        return tensor

    def _pack_floats(self, matrix: torch.Tensor, allocate: Allocate) -> PackedWeight:
        num_panels, padded_k = padded(matrix.shape[0]) // _native.PANEL, padded(matrix.shape[1])

        if self._compress and matrix.dtype == torch.bfloat16:
            headers = torch.empty((num_panels, _native.HEADER_WORDS), dtype=torch.int32)
            num_escapes = self._runtime.plan_compression(headers, matrix)
            if num_escapes - 1 <= _MAX_ESCAPE_SHARE * num_panels * padded_k // 2:
                shape = (num_panels, padded_k // 2, _native.COMPRESSED_STEP_BYTES)
                steps = allocate(shape, torch.uint8)
                escapes = allocate((num_escapes, _native.ESCAPE_WORDS), torch.int32)
                self._runtime.pack_compressed(steps, headers, escapes, matrix, True)
                return CompressedPanels("bf16_12", steps, headers, escapes)

        plain = allocate((num_panels, padded_k, _native.PANEL), matrix.dtype)
        self._runtime.pack(plain, matrix, True)
        return FloatPanels("float", plain)


class CpuWeights:
    """The CPU's `DeviceWeights`. With `compress`, bfloat16 weights are stored in 12 bits."""

    packs_unread_weights = True

    def __init__(
        self, runtime: _native.Runtime, compress: bool, files: CpuWeightFiles, numa: NumaLayout
    ) -> None:
        self._runtime, self.files, self._numa = runtime, files, numa
        self._packer = WeightPacker(runtime, compress, memory=files.packed_memory, numa=numa)
        # These weights are not cached, and would keep the slabs of those that are.
        self._per_head_packer = WeightPacker(runtime, compress, numa=numa)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a new tensor for one packed matrix, which the weight cache may take over."""
        return self._packer.allocate(1, shape, dtype)

    def quantizer(self, method: str, role: WeightRole, site: online.WeightSite) -> online.Quantizer:
        if method == "fp8":
            return partial(quantize_fp8, self._runtime)
        return partial(quantize_int4 if method == "int4" else quantize_int8, self._runtime, site)

    def pack(self, matrix: Matrix, usage: WeightUsage | None = None) -> PackedWeight:
        if isinstance(matrix, QuantizedMatrix) and not matrix.unread:
            # Decoding or quantizing the matrix has left free pages on the heap.
            return_free_pages()
        if usage and usage.movable:
            # A separate packer gives the weight memory that is freed together with it.
            return WeightPacker(self._runtime, compress=False, narrow=False, numa=self._numa).pack(
                matrix
            )
        is_per_head = usage and usage.role is WeightRole.PER_HEAD
        return (self._per_head_packer if is_per_head else self._packer).pack(matrix)

    def format_key(self, weight: PackedWeight) -> Hashable:
        return None

    def split_by_expert(self, weight: PackedWeight, num_experts: int) -> list[torch.Tensor]:
        return [tensor.view(num_experts, -1) for tensor in weight.tensors()]
