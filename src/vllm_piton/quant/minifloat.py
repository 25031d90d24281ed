"""Decodes FP8 (E4M3) and FP4 (E2M1) weights, which every tool stores in nearly the same way.

FP4 has two weights in a byte, the earlier one in the low nibble. The dtype of the scales tells the
scheme: bytes are the powers of two of MXFP4 and MXFP8, for 32 inputs each, and FP8 scales are those
of NVFP4, for 16 inputs each. Float scales are for a tensor, an output channel or a 2-D block.
"""

from collections.abc import Sequence

import torch

from vllm_piton.quant.checkpoint import REAL_DTYPES, StoredModule
from vllm_piton.quant.format import (
    checked_group_size,
    qweight_part,
    scale_part,
    spread_blocks,
    with_scales_read,
)
from vllm_piton.quant.matrix import MINIFLOAT_GROUP_MULTIPLE, Matrix, QuantizedMatrix
from vllm_piton.quant.unread import locate_weights

# NVFP4's scale for the whole tensor: ModelOpt's multiplies, and llm-compressor's divides.
_MULTIPLIER, _DIVISOR = "weight_scale_2", "weight_global_scale"
# Calibration for quantized activations. The GEMMs do not need it.
_INPUT_SCALES = "input_scale", "input_global_scale", "activation_scale"
OTHER_TENSORS = _MULTIPLIER, _DIVISOR, *_INPUT_SCALES

MX_GROUP_SIZE, _NVFP4_GROUP_SIZE = 32, 16
_BYTES, _E8M0 = (torch.uint8, torch.int8), (torch.uint8, torch.float8_e8m0fnu)
# These have no kernel, and are widened.
_OTHER_FP8 = torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def _weight_part(module: StoredModule) -> str:
    return qweight_part(module) or "weight"


def _is_fp4(module: StoredModule) -> bool:
    return module.info(_weight_part(module)).dtype in _BYTES


def shape(module: StoredModule) -> tuple[int, int]:
    """Return the shape [N, K] of a module's weight."""
    n, stored_k = module.matrix_shape(_weight_part(module))
    return n, stored_k * (2 if _is_fp4(module) else 1)


def outline(module: StoredModule, block: Sequence[int] | None = None) -> QuantizedMatrix | None:
    """Return what `decode` would, on the meta device, or None for a weight that it widens."""
    (n, k), dtype = shape(module), module.info(_weight_part(module)).dtype
    _, group_size, is_microscaled = _scale_layout(module, n, k, block)
    if dtype in _OTHER_FP8:
        return None
    bits, scales = 4 if _is_fp4(module) else 8, torch.empty(n, -(-k // group_size), device="meta")
    qweight = torch.empty(n, k, dtype=torch.uint8 if bits == 4 else dtype, device="meta")
    factor = scales[:, :1] if is_microscaled else None
    return QuantizedMatrix(qweight, scales, bits, group_size, channel_scales=factor)


def decode(module: StoredModule, block: Sequence[int] | None = None) -> Matrix:
    """Read a module's weight. `block` is the [N, K] of one float scale, if the config gives it."""
    (n, k), part = shape(module), _weight_part(module)
    dtypes = torch.float8_e4m3fn, *_BYTES, *_OTHER_FP8
    module.matching_shape(part, dtypes, module.matrix_shape(part))
    bits, dtype = 4 if _is_fp4(module) else 8, module.info(part).dtype
    assert dtype
    unread = locate_weights(module, part, (n, k), bits)
    block_n, group_size, is_microscaled = _scale_layout(module, n, k, block)
    scales = module.view_floats(scale_part(module), (-(-n // block_n), -(-k // group_size)))
    if scales.dtype is torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    factor = torch.ones(n, 1)
    if _MULTIPLIER in module:
        factor *= module.read_floats(_MULTIPLIER, (1, 1))
    if _DIVISOR in module:
        factor /= module.read_floats(_DIVISOR, (1, 1))
        if not factor.isfinite().all():
            raise module.damaged(_DIVISOR, "is zero")
    # Scales for whole blocks are few. Those for each row stay in the file.
    if block_n > 1:
        scales = spread_blocks(scales.float(), n, block_n)
    if not is_microscaled and (_MULTIPLIER in module or _DIVISOR in module):
        scales = scales.float() * factor
    matrix = QuantizedMatrix(
        unread.outline(torch.uint8 if bits == 4 else dtype),
        scales,
        bits,
        group_size,
        channel_scales=factor if is_microscaled else None,
        unread=unread,
    )
    return with_scales_read(module, matrix).dequantized() if dtype in _OTHER_FP8 else matrix


def _scale_layout(
    module: StoredModule, n: int, k: int, block: Sequence[int] | None
) -> tuple[int, int, bool]:
    """Return the N and the K that share a scale, and whether the scales are bytes."""
    part = scale_part(module)
    dtype = module.info(part).dtype
    is_microscaled = dtype in (*_E8M0, torch.float8_e4m3fn)
    # A fused gate and up projection may have one scale for each.
    blocks = [(block[0], block[1])] if block else [(n, k), (1, k), (-(-n // 2), k)]
    if is_microscaled:
        blocks.append((1, MX_GROUP_SIZE if dtype in _E8M0 else _NVFP4_GROUP_SIZE))
    # The bytes of an integer weight would pass for FP4, if it had a scale for a tensor or channel.
    if _is_fp4(module) and not (block and block[0] == 1):
        if not is_microscaled:
            raise module.error(part, f"has the type {dtype}, which no FP4 scheme gives its scales")
        blocks = blocks[-1:]
    by_shape = {
        (-(-n // block_n), -(-k // block_k)): (block_n, block_k) for block_n, block_k in blocks
    }
    rows, columns = module.matching_shape(part, REAL_DTYPES, *by_shape)
    block_n, block_k = by_shape[rows, columns]
    group_size = checked_group_size(module, part, block_k, k, MINIFLOAT_GROUP_MULTIPLE)
    return block_n, group_size, is_microscaled
