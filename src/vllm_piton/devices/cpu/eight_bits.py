"""`--quantization int8` and `fp8` on a CPU, by the kernels of csrc/weights/quantize.h."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_piton.devices.cpu._native import Runtime
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix
from vllm_piton.quant.online import WeightSite, channel_moments

# kInt8Group of the kernels.
_INT8_GROUP_SIZE = 128


def quantize_int8(runtime: Runtime, site: WeightSite, shards: Sequence[Tensor]) -> QuantizedMatrix:
    """Quantize the rows of `shards` after `hadamard.rotate`, for a GEMM with int8 activations."""
    # An lm_head's first shard has the vocabulary's rows. Any further one is padding.
    moments = channel_moments(shards[0]) if site.is_lm_head else None
    kernel = partial(runtime.quantize_int8, moments=moments)
    codes, scales = _quantize(kernel, shards, _INT8_GROUP_SIZE)
    return QuantizedMatrix(
        codes.view(torch.int8),
        scales,
        8,
        _INT8_GROUP_SIZE,
        ActivationQuant.HADAMARD,
        moments=moments,
    )


def quantize_fp8(runtime: Runtime, shards: Sequence[Tensor]) -> QuantizedMatrix:
    """Quantize the rows of `shards` to FP8 (E4M3), with a scale for each."""
    k = shards[0].shape[1]
    codes, scales = _quantize(runtime.quantize_fp8, shards, k)
    return QuantizedMatrix(codes.view(torch.float8_e4m3fn), scales, 8, k)


def _quantize(
    kernel: Callable[[Tensor, Tensor, Tensor], None], shards: Sequence[Tensor], group_size: int
) -> tuple[Tensor, Tensor]:
    """Return the codes [N, K] and scales [N, num_groups] that `kernel` writes for all shards."""
    sizes, k = [len(x) for x in shards], shards[0].shape[1]
    codes = torch.empty(sum(sizes), k, dtype=torch.uint8)
    scales = torch.empty(sum(sizes), -(-k // group_size), dtype=torch.float32)
    for shard, out, out_scales in zip(shards, codes.split(sizes), scales.split(sizes), strict=True):
        rows = shard if shard.dtype in (torch.bfloat16, torch.float16) else shard.float()
        kernel(out, out_scales, rows if rows.stride(1) == 1 else rows.contiguous())
    return codes, scales
