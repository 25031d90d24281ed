"""Emulated quantization, W8A8 and weight-only GEMMs, and the grouped GEMMs of MoE."""

from itertools import pairwise

import torch

from tests.support.ascend.operators.microscaling import E2M1_PAIRS, E8M0, mx_product
from tests.support.ascend.operators.vendor import HALVES, TYPES, to_int8, vendor
from tests.support.ascend.state import NZ, npu_state, require

_LONGEST = 65535
_NIBBLES = torch.arange(0, 32, 4)


@vendor("npu_quantize", on_310p=True)
def quantize(input, scales, zero_points, dtype, axis, div_mode):
    # `div_mode` selects another kernel, whose source is published only for the A5.
    require(not div_mode and TYPES[dtype] == torch.qint8, "vllm-ascend multiplies, into qint8")
    require(input.dtype == scales.dtype == zero_points.dtype, "factors in the input's type")
    require(axis == -1 and scales.shape == zero_points.shape == input.shape[-1:], "axis")
    return to_int8(input.float() * scales.float() + zero_points.float()).contiguous()


@vendor("npu_dynamic_quant")
def dynamic_quant(input):
    require(input.dtype in HALVES and input.dim() > 1, "rows of 16-bit floats")
    scale = input.float().abs().max(-1).values / 127
    return to_int8((input / scale[..., None]).nan_to_num()).contiguous(), scale.contiguous()


@vendor("npu_trans_quant_param", on_310p=True, dense=["scale"])
def trans_quant_param(scale, round_mode):
    require(scale.dtype == torch.float32 and round_mode in (0, 1), "a float32 scale")
    return (scale.view(torch.int32).long() + (round_mode << 12)) & 0xFFFFE000 | 1 << 46


@vendor("npu_quant_matmul", on_310p=True, tiled=["x2"])
def quant_matmul(
    x1,
    x2,
    scale,
    pertoken_scale,
    bias,
    output_dtype,
    x2_dtype,
    pertoken_scale_dtype,
    scale_dtype,
    group_sizes,
):
    dtype, per_token = TYPES[output_dtype], pertoken_scale is not None
    if scale_dtype == pertoken_scale_dtype == E8M0:
        is_fp4 = x2_dtype == E2M1_PAIRS
        require(list(group_sizes) == [1 - is_fp4] * 2 + [32] and bias is None, "groups of 32")
        return mx_product(x1, pertoken_scale, x2, scale, is_fp4, x2.format).to(dtype)
    require({x2_dtype, pertoken_scale_dtype, scale_dtype, group_sizes} == {None}, "plain int8")
    require(x1.dtype == x2.dtype == torch.int8, "int8 inputs")
    require(x1.shape[1] == len(x2) and max(x2.shape) <= _LONGEST, "the GEMM's K and N")
    if dtype == torch.int32:
        require(not per_token and bias is None and scale.dtype == torch.float32, "the plain sums")
        return (x1.double() @ x2.double()).int()
    require(dtype in HALVES, "a result in 16-bit floats")
    require(not npu_state.is_310p or not per_token, "a 310P has no scales by row")
    require(
        not npu_state.is_310p or x2.format != NZ or x2.stride(0) == 1, "a 310P tiles x2 transposed"
    )
    wide = torch.bfloat16 if dtype == torch.bfloat16 else None if per_token else torch.int64
    require(scale.dtype in (torch.float32, wide) and scale.shape == x2.shape[1:], "the scale")
    require(bias is None or (bias.dtype, bias.shape) == (torch.int32, scale.shape), "the bias")
    if scale.dtype == torch.int64:
        scale = scale.int().view(torch.float32)
    product = (x1.double() @ x2.double() + (0 if bias is None else bias)) * scale
    if per_token:
        require((pertoken_scale.dtype, len(pertoken_scale)) == (torch.float32, len(x1)), "by row")
        product *= pertoken_scale[:, None]
    return product.to(dtype)


@vendor("npu_transpose_batchmatmul", dense=["weight"])
def transpose_batchmatmul(input, weight, perm_x1, perm_y):
    perm_x1, (batch, k, n) = list(perm_x1 or (0, 1, 2)), weight.shape
    require(input.dtype == weight.dtype and input.dtype in HALVES, "one 16-bit type")
    require(perm_x1 in ([0, 1, 2], [1, 0, 2]) and list(perm_y) == [1, 0, 2], "the permutations")
    require(k % 16 == n % 16 == 0, "K and N in sixteens")
    require(k * (batch if perm_x1[0] else 1) <= _LONGEST, "a row of the input is too long")
    product = input.permute(perm_x1).double() @ weight.double()
    return product.transpose(0, 1).to(input.dtype).contiguous()


def _unpacked(weight):
    return (((weight.long()[..., None] >> _NIBBLES) & 15 ^ 8) - 8).flatten(1)


@vendor("npu_convert_weight_to_int4pack", dense=["weight"])
def int4_pack(weight):
    require(weight.dtype == torch.int32 and weight.dim() == 2, "a matrix of int32")
    require(weight.shape[1] % 8 == 0 and -8 <= weight.min() <= weight.max() <= 7, "eights of int4")
    return ((weight.long() & 15).view(len(weight), -1, 8) << _NIBBLES).sum(-1).int()


def _antiquantized(weight, scale, offset, dtype):
    """Dequantize `weight` [K, N] with `scale` and `offset` [num_groups, N]."""
    require(scale.dtype == offset.dtype == dtype and scale.shape == offset.shape, "scale, offset")
    if weight.dtype == torch.int32:
        require(not npu_state.is_310p, "a 310P has no int4")
        weight = _unpacked(weight)
    require(weight.shape[1] == scale.shape[1] and max(weight.shape) <= _LONGEST, "the sides")
    group = torch.arange(len(weight)) // -(-len(weight) // len(scale))
    return ((weight + offset[group].float()) * scale[group]).to(dtype)


@vendor("npu_weight_quant_batchmatmul", on_310p=True, dense=["x"])
def weight_quant_matmul(x, weight, antiquant_scale, antiquant_offset, antiquant_group_size):
    size, k = antiquant_group_size, x.shape[1]
    require(x.dtype in HALVES and weight.dtype in (torch.int8, torch.int32), "floats by integers")
    require(size == 0 or (size % 32 == 0 and 32 <= size < k), "the size of a group")
    require(len(antiquant_scale) == (-(-k // size) if size else 1), "a scale for each group")
    matrix = _antiquantized(weight, antiquant_scale, antiquant_offset, x.dtype)
    return (x.double() @ matrix.double()).to(x.dtype)


def _bounds(group_list, group_list_type, stack):
    """Return the first row of each group, followed by the end of the last group."""
    require(group_list.dtype == torch.int64 and len(group_list) == len(stack) <= 1024, "groups")
    require(group_list_type in (0, 1), "running totals, or counts")
    require(group_list_type == 0 or not npu_state.is_310p, "a 310P takes running totals")
    whole = stack.shape[1] % 16 == 0 and stack.shape[2] * stack.itemsize % 32 == 0
    require(whole or stack.format != NZ, "a stack in NZ fills whole tiles")
    bounds = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    require(bounds == sorted(bounds), "running totals rise")
    return bounds


@vendor("npu_grouped_matmul", on_310p=True, dense=["x"], tiled=["weight"])
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
    weight_dtype,
    scale_dtype,
    per_token_scale_dtype,
):
    (rows,), (stack,), dtype = x, weight, TYPES[output_dtype]
    require(split_item in (2, 3) and group_type == 0, "one result, by rows")
    bounds = _bounds(group_list, group_list_type, stack)
    # The documentation requires equality, but MC2 dispatch feeds this operator extra rows.
    left = len(rows) - bounds[-1]
    require(left == 0 or (left > 0 and not npu_state.is_310p), "the groups cover all the rows")
    require(not npu_state.is_310p or stack.dtype == torch.float16, "a 310P multiplies only float16")
    require(not npu_state.is_310p or stack.shape[2] % 16 == 0, "a 310P needs columns in sixteens")
    require(not bias or rows.dtype == torch.int8, "only the bias of int8 is emulated")
    results = []
    for index, (start, end) in enumerate(pairwise(bounds)):
        inputs, matrix = rows[start:end], stack[index]
        if per_token_scale_dtype == E8M0:
            is_fp4 = weight_dtype == E2M1_PAIRS
            require(scale_dtype == (None if is_fp4 else E8M0), "the type of the weights' scales")
            scales = per_token_scale[0][start:end], (antiquant_scale if is_fp4 else scale)[0][index]
            inputs = mx_product(inputs, scales[0], matrix, scales[1], is_fp4, stack.format)
            matrix = torch.eye(inputs.shape[1])
        elif (rows.dtype, stack.dtype) == (torch.int8, torch.int32):
            require(
                not npu_state.is_a5 and group_list_type == 1, "W4A8 takes counts, before the A5"
            )
            require(dtype == torch.bfloat16 and bias[0].dtype == torch.float32, "W4A8's types")
            require(
                scale[0].dtype == torch.int64 and scale[0].shape[1] == 1, "[count, 1, N] in int64"
            )
            # The kernel splits x - 8 into two int4, and the bias makes up for the 8.
            sums = (inputs.double() - 8) @ _unpacked(matrix).double()
            inputs = sums * scale[0][index].int().view(torch.float32) + bias[0][index]
            inputs, matrix = inputs * per_token_scale[0][start:end, None], torch.eye(sums.shape[1])
        elif rows.dtype == torch.int8:
            wide = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            require(stack.dtype == torch.int8 and scale[0].dtype == wide, "the scale's type")
            require(not bias or bias[0].dtype == torch.int32, "int8 takes an int32 bias")
            sums = inputs.double() @ matrix.double() + (bias[0][index] if bias else 0)
            per_token = per_token_scale[0][start:end, None] if per_token_scale else 1
            inputs, matrix = sums.float() * per_token, scale[0][index].diag()
        elif antiquant_scale:
            factors = [factor[0][index] for factor in (antiquant_scale, antiquant_offset)]
            require(stack.dtype == torch.int32 or factors[0].dim() == 1, "int8 has no groups")
            factors = [torch.atleast_2d(factor) for factor in factors]
            require(len(matrix) % len(factors[0]) == 0, "the groups divide K")
            matrix = _antiquantized(matrix, *factors, rows.dtype)
        else:
            require(rows.dtype == stack.dtype == dtype, "one type")
        results.append((inputs.double() @ matrix.double()).float())
    return [torch.cat([*results, torch.full((left, results[0].shape[1]), torch.nan)]).to(dtype)]


@vendor("npu_grouped_matmul_swiglu_quant_v2", tiled=["weight"])
def grouped_swiglu_quant(x, weight, weight_scale, x_scale, group_list, group_list_type):
    (stack,), (scales,) = weight, weight_scale
    require(x.dtype == stack.dtype == torch.int8 and x_scale.dtype == torch.float32, "the types")
    require(
        stack.format == NZ and not npu_state.is_a5 and stack.shape[2] <= 10240, "int8 weights in NZ"
    )
    # The documentation and host code also allow 16 bits, which the kernel would read as float32.
    require(scales.dtype == torch.float32, "the fused SwiGLU reads float32 weight scales")
    require(scales.shape == (len(stack), stack.shape[2]), "a scale for each column")
    both = torch.full((len(x), stack.shape[2]), torch.nan)
    for index, (start, end) in enumerate(pairwise(_bounds(group_list, group_list_type, stack))):
        sums = x[start:end].double() @ stack[index].double()
        both[start:end] = sums * x_scale[start:end, None] * scales[index]
    gate, up = both.chunk(2, dim=-1)
    hidden = gate * gate.sigmoid() * up
    peaks = hidden.abs().amax(-1) / 127
    return to_int8((hidden / peaks[:, None]).nan_to_num()), peaks
