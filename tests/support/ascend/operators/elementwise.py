"""Emulated RMSNorm, activations, RoPE, top-k and top-p, scatter, NZ cast and prefetch."""

import math

import torch

from tests.support.ascend.operators.vendor import FLOATS, vendor
from tests.support.ascend.state import ND, NZ, npu_state, require
from tests.support.ascend.streams import device


@vendor("npu_rms_norm", on_310p=True)
def rms_norm(input, gamma, epsilon):
    mixed = gamma.dtype == torch.float32 and not npu_state.is_310p
    require(input.dtype in FLOATS and (gamma.dtype == input.dtype or mixed), "the types of a norm")
    require(input.dim() >= 2 and gamma.shape == input.shape[-1:], "the shape of gamma")
    require(not npu_state.is_310p or gamma.nbytes >= 32, "a 310P needs rows of 32 bytes")
    inverse = 1 / ((input.double() ** 2).mean(-1, keepdim=True) + epsilon).sqrt()
    return (input * inverse * gamma).to(input.dtype).contiguous(), inverse.float()


@vendor("npu_add_rms_norm", on_310p=True)
def add_rms_norm(x1, x2, gamma, epsilon):
    require(x1.dtype == x2.dtype == gamma.dtype and x1.shape == x2.shape, "one type, one shape")
    total = (x1 + x2).contiguous()
    return *rms_norm(total, gamma, epsilon), total


@vendor("npu_swiglu", dense=["input"])
def swiglu(input, dim):
    require(input.dtype in FLOATS and input.shape[dim] % 2 == 0, "two halves of floats")
    a, b = input.double().chunk(2, dim)
    return (a / (1 + (-a).exp()) * b).to(input.dtype)


@vendor("npu_gelu", on_310p=True)
def gelu(input, approximate):
    require(input.dtype in FLOATS and approximate in ("none", "tanh"), "the kinds of GELU")
    x = input.double().contiguous()
    tanh = (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()
    return (x / 2 * (1 + (tanh if approximate == "tanh" else (x / 2**0.5).erf()))).to(input.dtype)


@vendor("npu_mrope")
def mrope(positions, query, key, cos_sin_cache, head_size, rotary_mode):
    rotary_dim, multiple = cos_sin_cache.shape[1], 64 // query.itemsize
    require(query.dtype == key.dtype == cos_sin_cache.dtype, "one type")
    require(positions.dim() == 1 and query.dim() == key.dim() == 2, "rows of whole heads")
    require(positions.dtype == torch.int64 and positions.is_contiguous(), "consecutive int64")
    for x in (query, key):
        apart = x.stride(0) >= x.shape[1] and x.stride(0) * x.itemsize % 32 == 0
        require(x.stride(1) == 1 and (apart or len(x) == 1), "rows lie multiples of 32 bytes apart")
    require(
        head_size % multiple == rotary_dim % multiple == 0 and rotary_dim <= head_size, "head sizes"
    )
    require(
        rotary_mode in ("half", "interleave"), "the wheel's rotary modes, not the documented ones"
    )
    require(0 <= positions.min() <= positions.max() < len(cos_sin_cache), "positions in the table")
    rotation = torch.complex(*cos_sin_cache[positions].double().chunk(2, -1))[:, None]
    order = torch.arange(rotary_dim)
    real, imaginary = order.view(2, -1) if rotary_mode == "half" else order.view(-1, 2).T

    def rotated(rows):
        heads = rows.double().reshape(len(rows), -1, head_size).clone()
        product = torch.complex(heads[..., real], heads[..., imaginary]) * rotation
        heads[..., real], heads[..., imaginary] = product.real, product.imag
        return heads.flatten(1).to(rows.dtype)

    return rotated(query), rotated(key)


@vendor("npu_top_k_top_p")
def top_k_top_p(logits, p, k):
    # The documentation ends k at 1,024. vllm-ascend passes up to the vocabulary's size, or None.
    require(p is not None or k is not None, "at least one cut")
    p = logits.new_ones(len(logits)) if p is None else p
    k = torch.full((len(logits),), logits.shape[1], dtype=torch.int32) if k is None else k
    require(p.dtype == logits.dtype and k.dtype == torch.int32, "the types of the cuts")
    require(1 <= k.min() <= k.max() <= logits.shape[1], "k is within the vocabulary")
    rising, order = logits.sort(stable=True)
    kth = rising.gather(1, logits.shape[1] - k.long()[:, None])
    rising = rising.masked_fill(rising < kth, -math.inf)
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
    dropped[:, -1] = False
    return torch.empty_like(logits).scatter(1, order, rising.masked_fill(dropped, -math.inf))


@vendor("npu_scatter_nd_update_", on_310p=True, writes=["input"])
def scatter_nd_update(input, indices, updates):
    require(indices.dim() == 2 and input.dtype == updates.dtype, "indices are rows of coordinates")
    require(updates.shape == (len(indices), *input.shape[indices.shape[1] :]), "the updates' shape")
    require(indices.dtype in (torch.int32, torch.int64), "the indices' type")
    require(indices.min() >= 0, "no negative index")
    return input.index_put_(tuple(indices.T), updates)


@vendor("npu_format_cast", on_310p=True, tiled=["input"])
def format_cast(input, acl_format, customize_dtype=None, input_dtype=None):
    """Record the format only. The emulation keeps the elements in ND order."""
    require(acl_format in (ND, NZ) and input.dtype != torch.float32, "NZ is not for float32")
    cast = input.clone(memory_format=torch.contiguous_format)
    cast.format = acl_format if npu_state.internal_formats else ND
    return cast


@vendor("npu_prefetch", tiled=["input"])
def prefetch(input, dependency, max_size):
    require(max_size > 0, "a prefetch has a size")


@vendor("print_npugraph_tensor", on_310p=True)
def print_tensor(input, tensor_name):
    if not device.capturing:
        print(f"{tensor_name}: {input}", flush=True)
