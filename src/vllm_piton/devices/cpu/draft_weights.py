"""Makes the copy that a model drafts with: `--quantization int4`'s format, from packed floats."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.cpu._native import PANEL, Runtime
from vllm_piton.devices.cpu.blocks import BlockPanels
from vllm_piton.devices.cpu.quantized import Allocate
from vllm_piton.devices.cpu.weights import padded
from vllm_piton.devices.interface.drafting import DraftedWeight
from vllm_piton.quant import int4, online
from vllm_piton.quant.levels import Levels
from vllm_piton.quant.matrix import ActivationQuant

# A weight is measured in at most so many parts, whatever the threads, so that its copy is the same.
_MAX_PARTS = 48


def copy_bytes(drafted: DraftedWeight) -> int:
    """Return the size of the copy's codes and factors, which is nearly all of it."""
    num_weights = padded(drafted.out_features) * padded(drafted.in_features)
    return num_weights * int4.bits_for(drafted.site) // 8 + num_weights // int4.BLOCK_SIZE


def requantize(runtime: Runtime, allocate: Allocate, drafted: DraftedWeight) -> BlockPanels:
    """Return the copy of a packed float weight."""
    weight, n, k, site = drafted
    num_panels, bits = padded(n) // PANEL, int4.bits_for(site)
    num_blocks = -(-padded(k) // int4.BLOCK_SIZE)
    sums = torch.empty(min(num_panels, _MAX_PARTS), 3, padded(k), dtype=torch.float32)
    runtime.measure_channels(sums, weight, n, k)
    moments = _moments(sums[..., :k], n, site.is_lm_head)
    copy = BlockPanels(
        format="blocks",
        data=allocate((num_panels, padded(k) * bits // 8, PANEL), torch.uint8),
        scales=allocate((num_panels, 1, 1, PANEL), torch.float32),
        factors=allocate((num_panels, num_blocks, 1, PANEL), torch.int8),
        moments=functional.pad(moments, (0, -k % PANEL))[None],
        bits=bits,
        levels=int(Levels.NORMAL if bits == 4 else Levels.UNIFORM),
        block_size=int4.BLOCK_SIZE,
        group_size=num_blocks * int4.BLOCK_SIZE,
        act_quant=int(ActivationQuant.HADAMARD),
    )
    runtime.requantize(copy, weight, n, k)
    return copy


def _moments(sums: Tensor, out_features: int, is_lm_head: bool) -> Tensor:
    """Return what to subtract from each input channel, and what to divide it by."""
    if is_lm_head:
        return online.moments_of(*sums.double().sum(0)[:2] / out_features)
    # The second half of a fused weight is the up projection, or has V.
    scales = int4.scales_for([half.sum(0) for half in sums[:, 2].chunk(2)])
    return torch.stack((torch.zeros_like(scales), scales))
