"""The `CheckpointFormat` of the quantized tensors that `GgufReader` gives."""

import math
from dataclasses import replace

import gguf
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import CheckpointFormat, Part
from vllm_piton.quant.gguf.blocks import DECODERS
from vllm_piton.quant.gguf.reader import BLOCKS
from vllm_piton.quant.gguf.unconvert import INPUT_ORDER
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix

# So many weights are widened at a time, since `gguf` holds several float32 copies of them.
_CHUNK_WEIGHTS = 1 << 22


class Gguf(CheckpointFormat):
    """GGUF's types, for a model that computes in `dtype`.

    A 16-bit model's activations are quantized to int8 for each block, as llama.cpp does it.
    """

    marker_tensors = (BLOCKS,)
    other_tensors = (INPUT_ORDER,)
    leaves_weights_unread = False

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def shape(self, module: StoredModule) -> tuple[int, int]:
        n, row_bytes = module.matrix_shape(BLOCKS)
        block_size, block_bytes = GGML_QUANT_SIZES[_type_of(module)]
        return n, row_bytes // block_bytes * block_size

    def qweight_bytes(self, module: StoredModule) -> int:
        """Return the size of a module's weights once packed, here with their scales."""
        if _type_of(module).name in DECODERS:
            return module.info(BLOCKS).nbytes
        block_size, block_bytes = GGML_QUANT_SIZES[_type_of(module)]
        # bfloat16 may take 12 bits.
        return module.info(BLOCKS).nbytes // block_bytes * block_size * 3 // 2

    def outline(self, module: StoredModule) -> QuantizedMatrix | None:
        if _type_of(module).name not in DECODERS:
            return None
        n, row_bytes = module.matrix_shape(BLOCKS)
        one_row = self._decoded(module, torch.zeros(1, row_bytes, dtype=torch.uint8))
        return one_row.map_outputs(lambda x: x.to("meta").expand(n, -1))

    def decode(self, module: StoredModule) -> Matrix:
        return self.decode_part(module, slice(None), range(self.shape(module)[1]))[0]

    def decode_part(self, module: StoredModule, rows: slice | torch.Tensor, columns: range) -> Part:
        """Decode only the blocks that hold these channels. The others are mapped, but not read."""
        raw = module.read(BLOCKS, (torch.uint8,), module.matrix_shape(BLOCKS))
        if INPUT_ORDER in module:
            return _in_input_order(module, self._checked(module, raw[rows])), columns
        size, block_bytes = GGML_QUANT_SIZES[_type_of(module)]
        first, end = columns.start // size, -(-columns.stop // size)
        blocks = raw[rows, first * block_bytes : end * block_bytes].contiguous()
        skipped = first * size
        return self._checked(module, blocks), range(columns.start - skipped, columns.stop - skipped)

    def _checked(self, module: StoredModule, raw: torch.Tensor) -> Matrix:
        matrix: Matrix
        if _type_of(module).name in DECODERS:
            matrix = self._decoded(module, raw)
            floats = [x for x in (matrix.scales, matrix.offsets) if x is not None]
        else:
            floats = [matrix := self._widened(module, raw)]
        if not all(x.isfinite().all() for x in floats):
            raise module.damaged(BLOCKS, "has a scale that is NaN or infinity")
        return matrix

    def _decoded(self, module: StoredModule, raw: torch.Tensor) -> QuantizedMatrix:
        kind = _type_of(module)
        matrix = DECODERS[kind.name](raw.unflatten(1, (-1, GGML_QUANT_SIZES[kind][1])))
        is_exact = matrix.is_minifloat or self._dtype == torch.float32
        return matrix if is_exact else replace(matrix, act_quant=ActivationQuant.PER_GROUP)

    def _widened(self, module: StoredModule, raw: torch.Tensor) -> torch.Tensor:
        size, block_bytes = GGML_QUANT_SIZES[_type_of(module)]
        weight = torch.empty(len(raw), raw.shape[1] // block_bytes * size, dtype=self._dtype)
        num_rows = math.ceil(_CHUNK_WEIGHTS / weight.shape[1])
        for rows, blocks in zip(weight.split(num_rows), raw.split(num_rows), strict=True):
            rows.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), _type_of(module))))
        return weight


def _type_of(module: StoredModule) -> Type:
    return Type[module.info(BLOCKS).encoding]


def _in_input_order(module: StoredModule, matrix: Matrix) -> Matrix:
    runs = module.read_floats(INPUT_ORDER, module.info(INPUT_ORDER).shape).long()
    if isinstance(matrix, QuantizedMatrix):
        size = matrix.shape[1] // len(runs)
        if ordered := matrix.take_input_runs(runs, size):
            return ordered
        matrix = matrix.dequantized()
    return matrix.unflatten(1, (len(runs), -1))[:, runs].flatten(1)
