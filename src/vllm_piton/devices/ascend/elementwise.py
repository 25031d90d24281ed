"""RMSNorm, LayerNorm, activations (SwiGLU, GELU) and RoPE on Ascend."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.chips import Chip

# `npu_mrope` needs the head size and the rotary dimension to be multiples of this.
_ROTARY_MULTIPLE = 32


def _common_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """Return one dtype for a norm's inputs, as the vendor requires, without rounding a weight."""
    same = all(other is None or other.dtype == x.dtype for other in others)
    return x.dtype if same else torch.float32


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Run `ops.rms_norm` on `npu_rms_norm`."""
    wide = x.to(_common_dtype(x, weight))
    gamma = wide.new_ones(x.shape[-1]) if weight is None else weight.to(wide.dtype)
    normed, _ = torch_npu.npu_rms_norm(wide, gamma, epsilon)
    return normed.to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Run `ops.add_rms_norm`. Return the normalized sum, and the sum as the new residual."""
    if weight is None or weight.dtype != x.dtype:
        total = x + residual
        return rms_norm(total, weight, epsilon), total
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """Run `ops.layer_norm` over the last dimension."""
    dtype = _common_dtype(x, weight, bias)
    weight, bias = (None if other is None else other.to(dtype) for other in (weight, bias))
    return functional.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, epsilon).to(x.dtype)


def activation(x: Tensor, act_fn: str) -> Tensor:
    """Apply the activation named `act_fn` elementwise."""
    match act_fn:
        case "silu":
            return functional.silu(x)
        case "tanh":
            return x.tanh()
        case "sigmoid":
            return x.sigmoid()
        case "softplus":
            return functional.softplus(x)
        case "relu":
            return x.relu()
        case "relu2":
            return x.relu() * x
        case "quick_gelu":
            return x * (1.702 * x).sigmoid()
    # On an NPU, torch's GELU is always the tanh approximation, whatever is requested.
    return torch_npu.npu_gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[act_fn])


def gated_activation(chip: Chip, x: Tensor, act_fn: str) -> Tensor:
    """Return activation(gate) * up for `x` [num_tokens, 2 * n], on `npu_swiglu` if possible."""
    if act_fn == "silu" and chip.has("npu_swiglu"):
        return torch_npu.npu_swiglu(x.contiguous())
    gate, up = x.chunk(2, dim=-1)
    return activation(gate, act_fn) * up


def floor_divide(x: Tensor, divisor: int) -> Tensor:
    """Return `x // divisor` in int32. Some chips take int64 or a Python divisor to the AICPU."""
    return x.int() // x.new_full((1,), divisor, dtype=torch.int32)


def _composed_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate with torch's operators. A strided write in place of the join would use the AICPU."""
    rotary_dim = 2 * cos.shape[-1]
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x[..., :rotary_dim].unflatten(-1, shape).unbind(axis)
    pairs = torch.stack((first * cos - second * sin, second * cos + first * sin), axis)
    rotated = pairs.flatten(-2).to(x.dtype)
    return rotated if rotary_dim == x.shape[-1] else torch.cat((rotated, x[..., rotary_dim:]), -1)


def _mrope_input(x: Tensor) -> Tensor:
    """Flatten to [num_tokens, num_heads * head_size], copying if `npu_mrope` would misread it.

    The kernel honors only the token stride, and only in multiples of 32 bytes.
    """
    x = x.flatten(1)
    stride, inner_stride = x.stride()
    fits = inner_stride == 1 and stride >= x.shape[1] and stride * x.itemsize % 32 == 0
    return x if fits else x.contiguous()


def rotary(
    chip: Chip, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to `query` and `key`, each [num_tokens, num_heads, head_size], out of place."""
    head_size, rotary_dim = query.shape[-1], cos_sin.shape[-1]
    if not chip.has("npu_mrope") or head_size % _ROTARY_MULTIPLE or rotary_dim % _ROTARY_MULTIPLE:
        cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
        rope_args = cos, sin, interleaved
        return _composed_rope(query, *rope_args), _composed_rope(key, *rope_args)
    rotated_query, rotated_key = torch_npu.npu_mrope(
        # The documentation allows int32 and strides, but the kernel reads contiguous int64.
        positions.long().contiguous(),
        _mrope_input(query),
        _mrope_input(key),
        cos_sin,
        head_size,
        # The documentation spells it "interleaved", which torch_npu rejects.
        rotary_mode="interleave" if interleaved else "half",
    )
    return rotated_query.view(query.shape), rotated_key.view(key.shape)
