"""The operators that `fusion.py` puts into a graph, each on the vendor's fused kernels.

They exist only on Ascend, so each one's definition is its kernel. An empty tensor stands for the
per-token scales of a static W8A8 input, which has none.
"""

import torch
import torch_npu
from torch import Tensor, distributed

from vllm_piton import ops
from vllm_piton.devices.ascend import gemm
from vllm_piton.devices.ascend.chips import TILE
from vllm_piton.devices.ascend.weight_formats import AscendFormat
from vllm_piton.devices.ascend.weights import AscendWeight
from vllm_piton.ops import PackedWeight
from vllm_piton.ops.operator import operator

# `npu_dequant_swiglu_quant`'s `quant_mode` for a scale for each token.
_DYNAMIC = 1


def _ascend(weight: PackedWeight) -> AscendWeight:
    assert isinstance(weight, AscendWeight)
    return weight


def _no_scales(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.float32)


@operator()
def quantize_input(x: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Return the int8 input of a W8A8 weight's GEMM, and its per-token scales."""
    quantized, scales = gemm.quantize_input(x, _ascend(weight))
    return quantized, _no_scales(x) if scales is None else scales


@operator()
def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float, weight: PackedWeight
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `add_rms_norm` and `quantize_input`. Return the latter's results, and the sum."""
    weight = _ascend(weight)
    if weight.format == AscendFormat.W8A8_DYNAMIC:
        quantized, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, gamma, epsilon=epsilon, output_mask=[True, False]
        )
        return quantized, scales, total
    quantized, _, total = torch_npu.npu_add_rms_norm_quant(
        x, residual, gamma, weight.input_divisor, weight.input_offset, epsilon=epsilon
    )
    return quantized, _no_scales(x), total


@operator()
def int8_linear(
    x: Tensor, scales: Tensor, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Run `linear` on the results of `quantize_input`."""
    product = gemm.int8_gemm(x, scales if len(scales) else None, _ascend(weight), dtype)
    return product if bias is None else (product + bias).to(dtype)


@operator()
def int8_swiglu_quantize(x: Tensor, scales: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Run `int8_linear` with a dynamic W8A8 weight, SwiGLU, and a dynamic `quantize_input`."""
    weight_scales = _ascend(weight).scales
    sums = torch_npu.npu_quant_matmul(x, weight.data, weight_scales, output_dtype=torch.int32)
    return torch_npu.npu_dequant_swiglu_quant(
        sums,
        weight_scale=weight_scales,
        activation_scale=scales,
        activate_left=True,
        quant_mode=_DYNAMIC,
    )


@operator()
def rope_factors(positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's cosines and sines [num_tokens, rotary_dim], each twice in a row."""
    cos, sin = cos_sin.index_select(0, positions).chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)


@operator()
def no_slots(positions: Tensor) -> Tensor:
    """Return the int64 slot -1 for each token."""
    return torch.full_like(positions, -1, dtype=torch.int64)


@operator()
def qkv_norm_rope(
    qkv: Tensor,
    query_gamma: Tensor,
    key_gamma: Tensor,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    skipped_slots: Tensor,
    num_kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` [num_tokens, all heads, 128], and apply RMSNorm and RoPE to query and key.

    Returns contiguous query, key and value. The vendor's operator could write the KV cache too, but
    only in a layout that vllm-ascend does not use. So it gets `skipped_slots`, from `no_slots`.
    """
    num_tokens, num_heads, head_size = qkv.shape
    head_counts = [num_heads - 2 * num_kv_heads, num_kv_heads, num_kv_heads]
    query = qkv.new_empty(num_tokens, head_counts[0] * head_size)
    cache_shape = -(-num_tokens // TILE), num_kv_heads * head_size // TILE, TILE, TILE
    _, key, value = torch_npu.npu_qkv_rms_norm_rope_cache(
        qkv.flatten(1),
        query_gamma,
        key_gamma,
        cos,
        sin,
        skipped_slots,
        query,
        qkv.new_empty(cache_shape),
        qkv.new_empty(cache_shape),
        [1, num_tokens, num_heads, head_size],
        head_counts,
        epsilon=epsilon,
        is_output_qkv=True,
    )
    query, key, value = (x.view(num_tokens, -1, head_size) for x in (query, key, value))
    return query, key, value


@operator(mutates=("key_cache", "value_cache"))
def mla_prologue(
    query_rope: Tensor,
    kv: Tensor,
    gamma: Tensor,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    """Norm the latent in `kv` [num_tokens, 512 + 64], apply RoPE to the rest, and cache both.

    Returns `query_rope` [num_tokens, num_heads, 64] with RoPE applied, in the KV cache's order.
    """
    cos, sin = cos[:, None, None], sin[:, None, None]
    torch_npu.npu_kv_rmsnorm_rope_cache(
        kv[:, None, None],
        gamma,
        cos,
        sin,
        slot_mapping,
        value_cache,
        key_cache,
        epsilon=epsilon,
        cache_mode="PA",
    )
    return torch_npu.npu_interleave_rope(query_rope[:, :, None], cos, sin)[:, :, 0]


@operator()
def mla_after_prologue(
    query: Tensor,
    query_rope: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    absorb: PackedWeight,
    key_up: PackedWeight,
    value_up: PackedWeight,
    scale: float,
    causal: bool,
) -> Tensor:
    """Return `mla_attention`'s output for the result of `mla_prologue`. `kernels.py` runs it."""
    raise NotImplementedError("it needs the attention launcher of a kernel table")


@operator(mutates=("x",))
def all_reduce_in_place(x: Tensor, group: str) -> None:
    """Overwrite the contiguous x with its sum over all ranks."""
    distributed.all_reduce(x, group=ops.process_group(group))
