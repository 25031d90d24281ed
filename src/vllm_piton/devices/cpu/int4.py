"""`--quantization int4` on a CPU: rotated weights of blocks, which a kernel quantizes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu import _native
from vllm_piton.quant import int4, online
from vllm_piton.quant.levels import Levels
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix


def quantize_int4(
    runtime: _native.Runtime, site: online.WeightSite, shards: Sequence[Tensor]
) -> QuantizedMatrix:
    """Quantize the weight at `site`, whose rows are those of `shards`."""
    if site.is_lm_head:
        # Any further shard is padding.
        moments = online.channel_moments(shards[0])
    else:
        deviations = int4.column_scales(shards)
        moments = torch.stack((torch.zeros_like(deviations), deviations))
    sizes, k, bits = [len(x) for x in shards], moments.shape[1], int4.bits_for(site)
    num_blocks, levels = -(-k // int4.BLOCK_SIZE), Levels.NORMAL if bits == 4 else Levels.UNIFORM
    qweight, factors = (torch.empty(sum(sizes), x, dtype=torch.int8) for x in (k, num_blocks))
    scales = torch.empty(sum(sizes), 1, dtype=torch.float32)
    padding = 0, -k % _native.PANEL
    padded = torch.stack([functional.pad(x, padding, value=i) for i, x in enumerate(moments)])
    for shard, *outs in zip(
        shards, *(x.split(sizes) for x in (qweight, factors, scales)), strict=True
    ):
        runtime.quantize_blocks(*outs, shard.contiguous(), padded, bits, levels, int4.BLOCK_SIZE)  # type: ignore[call-arg]
    return QuantizedMatrix(
        qweight,
        scales,
        bits,
        num_blocks * int4.BLOCK_SIZE,
        ActivationQuant.HADAMARD,
        moments=moments,
        block_size=int4.BLOCK_SIZE,
        levels=levels,
        factors=factors,
    )
