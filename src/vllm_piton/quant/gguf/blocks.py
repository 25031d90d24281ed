"""Decodes the blocks of GGUF's types into a `QuantizedMatrix`, with every value kept exactly.

Each decoder takes the raw blocks [N, num_blocks, block_bytes] in uint8.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

from vllm_piton.quant.levels import Levels
from vllm_piton.quant.matrix import QuantizedMatrix

# The inputs that share one float16 scale in a K-quant.
_SUPER_BLOCK = 256


def _fields(packed: Tensor, width: int, run: int) -> Tensor:
    """Unpack fields of `width` bits. Each `run` bytes hold the next `run` fields at each shift."""
    runs = packed.unflatten(-1, (-1, run))
    shifted = [runs >> shift if shift else runs for shift in range(0, 8, width)]
    return torch.stack(shifted, dim=-2).bitwise_and_((1 << width) - 1).flatten(-3)


def _halves(packed: Tensor) -> Tensor:
    return packed.contiguous().view(torch.float16).flatten(1).float()


def _ints(fields: Tensor, bias: int = 0) -> Tensor:
    values = fields.flatten(1).view(torch.int8)
    return values - bias if bias else values


def _plain(bits: int, has_offsets: bool, blocks: Tensor) -> QuantizedMatrix:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    scales, offsets, high, low = blocks.split([2, 2 * has_offsets, 4 * (bits - 4), 16], dim=-1)
    codes = _fields(low, 4, 16)
    if bits == 5:
        codes |= _fields(high, 1, 1) << 4
    qweight = _ints(codes, 0 if has_offsets else 1 << bits - 1)
    kept = _halves(offsets) if has_offsets else None
    return QuantizedMatrix(qweight, _halves(scales), bits, 32, block_size=32, offsets=kept)


def _q8_0(blocks: Tensor) -> QuantizedMatrix:
    scales, codes = blocks.split([2, 32], dim=-1)
    return QuantizedMatrix(_ints(codes), _halves(scales), 8, 32, block_size=32)


def _k_quant(
    qweight: Tensor, bits: int, scales: Tensor, factors: Tensor, levels: int = Levels.UNIFORM
) -> QuantizedMatrix:
    block_size = qweight.shape[1] // factors.shape[1]
    return QuantizedMatrix(
        qweight,
        _halves(scales),
        bits,
        _SUPER_BLOCK,
        block_size=block_size,
        levels=levels,
        factors=factors,
    )


def _with_minimums(matrix: QuantizedMatrix, minimums: Tensor, factors: Tensor) -> QuantizedMatrix:
    return replace(matrix, offsets=-_halves(minimums), offset_factors=_ints(factors))


def _q2_k(blocks: Tensor) -> QuantizedMatrix:
    factors, codes, scales, minimums = blocks.split([16, 64, 2, 2], dim=-1)
    matrix = _k_quant(_ints(_fields(codes, 2, 32)), 2, scales, _ints(factors & 15))
    return _with_minimums(matrix, minimums, factors >> 4)


def _q3_k(blocks: Tensor) -> QuantizedMatrix:
    high, low, low_factors, high_factors, scales = blocks.split([32, 64, 8, 4, 2], dim=-1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    factors = _fields(low_factors, 4, 8) | _fields(high_factors, 2, 4) << 4
    return _k_quant(_ints(codes, 4), 3, scales, _ints(factors, 32))


def _q4_k_or_q5_k(bits: int, blocks: Tensor) -> QuantizedMatrix:
    sizes = [2, 2, 4, 4, 4, 32 * (bits - 4), 128]
    scales, minimums, first, first_minimums, rest, high, low = blocks.split(sizes, dim=-1)
    codes = _fields(low, 4, 32)
    if bits == 5:
        codes |= _fields(high, 1, 32) << 4

    def factors(whole: Tensor, nibbles: Tensor) -> Tensor:
        # The first four have a byte each, whose top two bits belong to the other four.
        return torch.cat((whole & 63, nibbles | whole >> 6 << 4), dim=-1)

    matrix = _k_quant(_ints(codes), bits, scales, _ints(factors(first, rest & 15)))
    return _with_minimums(matrix, minimums, factors(first_minimums, rest >> 4))


def _q6_k(blocks: Tensor) -> QuantizedMatrix:
    low, high, factors, scales = blocks.split([128, 64, 16, 2], dim=-1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _k_quant(_ints(codes, 32), 6, scales, _ints(factors))


def _iq4_nl(blocks: Tensor) -> QuantizedMatrix:
    scales, codes = blocks.split([2, 16], dim=-1)
    qweight = _ints(_fields(codes, 4, 16))
    return QuantizedMatrix(qweight, _halves(scales), 4, 32, block_size=32, levels=Levels.IQ4_NL)


def _iq4_xs(blocks: Tensor) -> QuantizedMatrix:
    scales, high_factors, low_factors, codes = blocks.split([2, 2, 4, 128], dim=-1)
    factors = _fields(low_factors, 4, 1) | _fields(high_factors, 2, 1) << 4
    return _k_quant(_ints(_fields(codes, 4, 16)), 4, scales, _ints(factors, 32), Levels.IQ4_NL)


def _mxfp4(blocks: Tensor) -> QuantizedMatrix:
    exponents, codes = blocks.split([1, 16], dim=-1)
    scales = exponents.flatten(1).view(torch.float8_e8m0fnu).float()
    ones = scales.new_ones(len(scales), 1)
    return QuantizedMatrix(_fields(codes, 4, 16).flatten(1), scales, 4, 32, channel_scales=ones)


# By the name of the type. Any other type is widened to float.
DECODERS: Mapping[str, Callable[[Tensor], QuantizedMatrix]] = MappingProxyType(
    {
        "Q4_0": partial(_plain, 4, False),
        "Q4_1": partial(_plain, 4, True),
        "Q5_0": partial(_plain, 5, False),
        "Q5_1": partial(_plain, 5, True),
        "Q8_0": _q8_0,
        "Q2_K": _q2_k,
        "Q3_K": _q3_k,
        "Q4_K": partial(_q4_k_or_q5_k, 4),
        "Q5_K": partial(_q4_k_or_q5_k, 5),
        "Q6_K": _q6_k,
        "IQ4_NL": _iq4_nl,
        "IQ4_XS": _iq4_xs,
        "MXFP4": _mxfp4,
    }
)
