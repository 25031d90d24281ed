"""Emulated operators that fuse a norm or SwiGLU with quantization, or with RoPE and a KV write."""

import torch

from tests.support.ascend.operators.elementwise import add_rms_norm, rms_norm, swiglu
from tests.support.ascend.operators.vendor import HALVES, nothing, to_int8, vendor
from tests.support.ascend.state import npu_state, require


def _normed(x, gamma, epsilon):
    """Return the RMSNorm in float32: a fused operator does not round it."""
    require(x.dtype == gamma.dtype and x.dtype in HALVES, "one 16-bit type")
    return rms_norm(x.float(), gamma.float(), epsilon)[0]


def _quantized(x):
    scales = x.abs().amax(-1) / 127
    return to_int8((x / scales[:, None]).nan_to_num()), scales


@vendor("npu_add_rms_norm_quant")
def add_rms_norm_quant(x1, x2, gamma, scales1, zero_points1, epsilon):
    require(x1.dtype == scales1.dtype == zero_points1.dtype, "vllm-ascend passes the input's type")
    require(scales1.shape == zero_points1.shape == gamma.shape, "a factor for each column")
    total = add_rms_norm(x1, x2, gamma, epsilon)[2]
    quantized = to_int8(_normed(total, gamma, epsilon) / scales1.float() + zero_points1.float())
    return quantized, torch.empty_like(quantized), total


@vendor("npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(x1, x2, gamma, epsilon, output_mask):
    require(output_mask == [True, False], "vllm-ascend asks for the first result only")
    total = add_rms_norm(x1, x2, gamma, epsilon)[2]
    quantized, scales = _quantized(_normed(total, gamma, epsilon))
    return quantized, nothing(torch.int8), total, scales, nothing()


@vendor("npu_dequant_swiglu_quant", dense=["x"])
def dequant_swiglu_quant(x, weight_scale, activation_scale, activate_left, quant_mode):
    require(not npu_state.is_a5, "the documentation does not list the A5")
    require(x.dtype == torch.int32 and activate_left and quant_mode == 1, "as vllm-ascend calls it")
    require(weight_scale.dtype == activation_scale.dtype == torch.float32, "float32 scales")
    require(x.shape[1] in range(64, 10497, 64), "a width of up to 10,496, in steps of 64")
    return _quantized(swiglu(x * weight_scale * activation_scale[:, None], -1))


def _rotated(x, cos, sin):
    require(cos.dtype == sin.dtype and cos.dtype in HALVES, "16-bit factors")
    first, second = x.float().chunk(2, -1)
    return x * cos.float() + torch.cat((-second, first), -1) * sin.float()


@vendor("npu_interleave_rope", dense=["cos", "sin"])
def interleave_rope(x, cos, sin):
    require(x.dim() == 4 and x.shape[2:] == (1, 64), "[tokens, heads, 1, 64]")
    require(cos.shape == sin.shape == (len(x), 1, 1, 64), "factors for each token")
    return _rotated(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin).to(x.dtype)


@vendor(
    "npu_kv_rmsnorm_rope_cache",
    dense=["index", "k_cache", "ckv_cache"],
    writes=["k_cache", "ckv_cache"],
)
def kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon, cache_mode):
    require(cache_mode == "PA" and kv.shape[1:] == (1, 1, 576), "paged latents of 512 + 64")
    require((index.dtype, index.shape) == (torch.int64, (len(kv),)), "an int64 slot for each token")
    # vllm-ascend's padding has the slot -1, which the kernel skips.
    require(-1 <= index.min() <= index.max() < k_cache.shape[0] * k_cache.shape[1], "the slots")
    parts = interleave_rope(kv[..., 512:], cos, sin), _normed(kv[..., :512], gamma, epsilon)
    for cache, part in zip((k_cache, ckv_cache), parts, strict=True):
        require(cache.shape[2:] == (1, part.shape[-1]), "a cache of [blocks, tokens, 1, width]")
        cache.flatten(0, 1)[index[index >= 0]] = part[index >= 0, 0].to(cache.dtype)
    return nothing(kv.dtype), nothing(kv.dtype), nothing(kv.dtype), nothing(kv.dtype)


@vendor(
    "npu_qkv_rms_norm_rope_cache",
    dense=["qkv", "cos", "sin", "index", "q_out", "k_cache", "v_cache"],
    writes=["q_out"],
)
def qkv_rms_norm_rope_cache(
    qkv,
    q_gamma,
    k_gamma,
    cos,
    sin,
    index,
    q_out,
    k_cache,
    v_cache,
    qkv_size,
    head_nums,
    epsilon,
    is_output_qkv,
):
    batch, length, heads, size = qkv_size
    require(size == 128 and qkv.shape == (batch * length, heads * size), "heads of 128")
    require(sum(head_nums) == heads and head_nums[1] == head_nums[2], "the counts of heads")
    require(cos.shape == sin.shape == (len(qkv), size), "RoPE over the whole head")
    require(
        index.dtype == torch.int64 and index.tolist() == [-1] * len(qkv), "no write is emulated"
    )
    for cache in (k_cache, v_cache):
        blocks, columns, block_size, tile = cache.shape
        require((columns * tile, tile, block_size % 16) == (head_nums[1] * size, 16, 0), "PA_NZ")
        require(blocks >= -(-length // block_size) * batch, "a cache that could hold the tokens")
    query, key, value = qkv.view(len(qkv), heads, size).split(head_nums, dim=1)
    query, key = (
        _rotated(_normed(x, gamma, epsilon), cos[:, None], sin[:, None]).to(qkv.dtype)
        for x, gamma in ((query, q_gamma), (key, k_gamma))
    )
    require(is_output_qkv, "without a write, the key and the value would be lost")
    q_out.copy_(query.flatten(1))
    return tuple(
        x.flatten(1).clone(memory_format=torch.contiguous_format) for x in (query, key, value)
    )
