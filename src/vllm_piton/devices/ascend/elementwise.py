"""Norms, activations and rotary embedding."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip

# `npu_mrope` takes heads, and turned parts of them, in multiples of this.
_ROTARY_MULTIPLE = 32


def _common_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """The vendor's norms take one type, and a wider weight must not be rounded."""
    same = all(each is None or each.dtype == x.dtype for each in others)
    return x.dtype if same else torch.float32


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    wide = x.to(_common_dtype(x, weight))
    gamma = wide.new_ones(x.shape[-1]) if weight is None else weight.to(wide.dtype)
    normed, _ = torch_npu.npu_rms_norm(wide, gamma, epsilon)
    return normed.to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    if weight is None or weight.dtype != x.dtype:
        total = x + residual
        return rms_norm(total, weight, epsilon), total
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    dtype = _common_dtype(x, weight, bias)
    weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
    return functional.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, epsilon).to(x.dtype)


def activation(x: Tensor, kind: str) -> Tensor:
    match kind:
        case "silu":
            return functional.silu(x)
        case "tanh":
            return x.tanh()
        case "sigmoid":
            return x.sigmoid()
        case "softplus":
            return functional.softplus(x)
        case "quick_gelu":
            return x * (1.702 * x).sigmoid()
    # On an NPU, torch's own GELU is the approximate one whatever it is asked for.
    return torch_npu.npu_gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[kind])


def gated_activation(chip: Chip, x: Tensor, kind: str) -> Tensor:
    if kind == "silu" and chip.has("npu_swiglu"):
        return torch_npu.npu_swiglu(x.contiguous())
    gate, up = x.chunk(2, dim=-1)
    return activation(gate, kind) * up


def _composed_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, out = cos.shape[-1], x.clone(memory_format=torch.contiguous_format)
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def _mrope_input(x: Tensor) -> Tensor:
    """[tokens, heads * width]. The kernel follows only the tokens' stride, in steps of 32 bytes."""
    x = x.flatten(1)
    stride, inner_stride = x.stride()
    fits = inner_stride == 1 and stride >= x.shape[1] and stride * x.itemsize % 32 == 0
    return x if fits else x.contiguous()


def rotary(
    chip: Chip, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    width, turned = query.shape[-1], cos_sin.shape[-1]
    if not chip.has("npu_mrope") or width % _ROTARY_MULTIPLE or turned % _ROTARY_MULTIPLE:
        cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
        return _composed_rope(query, cos, sin, interleaved), _composed_rope(
            key, cos, sin, interleaved
        )
    turned_query, turned_key = torch_npu.npu_mrope(
        # The page also allows int32 and strides, but the kernel reads consecutive int64.
        positions.long().contiguous(),
        _mrope_input(query),
        _mrope_input(key),
        cos_sin,
        width,
        # The operator's page spells it "interleaved", which the wheel refuses.
        rotary_mode="interleave" if interleaved else "half",
    )
    return turned_query.view(query.shape), turned_key.view(key.shape)
