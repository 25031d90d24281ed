"""Emulated MXFP8 quantization, and the product of MXFP8 inputs with MXFP8 or MXFP4 weights."""

import torch

from tests.support.ascend.operators.vendor import HALVES, vendor
from tests.support.ascend.state import NZ, npu_state, require

# The codes of torch's and of torch_npu's dtypes in a schema.
E4M3, E8M0, E2M1_PAIRS = (24, 292), 293, 296
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@vendor("npu_dynamic_mx_quant", dense=["input"])
def dynamic_mx_quant(input, dst_type):
    require(npu_state.is_a5 and input.dtype in HALVES and dst_type in E4M3, "MXFP8, on an A5")
    require(input.shape[-1] % 64 == 0, "only whole pairs of groups are emulated")
    groups = input.float().unflatten(-1, (-1, 2, 32))
    # As the OCP specification has it, a group's largest value may be clamped.
    exponents = (groups.abs().amax(-1).log2().floor().nan_to_num(0) - 8).clamp(-127, 127)
    values = (groups / exponents.exp2()[..., None]).clamp(-448, 448).flatten(-3)
    return values.to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8)


def _powers(exponents):
    """Spread the scales [rows, K / 64, 2] over [rows, K]."""
    require(exponents.dtype == torch.uint8 and exponents.shape[2] == 2, "E8M0 scales, in pairs")
    return (exponents.double() - 127).exp2().flatten(1).repeat_interleave(32, dim=1)


def mx_product(x, x_scale, weight, weight_scale, is_fp4, format):
    """Return x [M, K] times `weight` [K, N], whose scales are [K / 64, N, 2]."""
    require(npu_state.is_a5 and x.dtype == torch.float8_e4m3fn, "MXFP8 inputs, on an A5")
    is_alike = weight.is_contiguous() == weight_scale.is_contiguous() or len(weight_scale) == 1
    require(is_alike, "both transposed, or neither")
    rows = weight.T
    if is_fp4:
        require(weight.dtype == torch.uint8 and weight.stride(0) == 1, "pairs of FP4 along K")
        require(format == NZ or not npu_state.internal_formats, "FP4 weights in NZ")
        rows = _E2M1[torch.stack((rows & 15, rows >> 4), dim=-1).flatten(1).long()]
    else:
        require(weight.dtype == torch.float8_e4m3fn, "FP8 weights")
    inputs = x.double() * _powers(x_scale)
    return inputs @ (rows.double() * _powers(weight_scale.transpose(0, 1))).T
