"""Hyper-connections."""

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.ops.hyper_connections import mix_layer_input, mix_layer_output


def _is_fused(chip: Chip, streams: Tensor) -> bool:
    _, count, width = streams.shape
    return chip.has("npu_mhc_pre") and count in (4, 6, 8) and width in range(16, 16385, 16)


def hyper_connection_pre(
    chip: Chip,
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor,
    norm_epsilon: float,
    epsilon: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    given = streams, weight, scales, offsets
    if not _is_fused(chip, streams) or iterations > 100:
        return mix_layer_input(*given, norm_epsilon, epsilon, iterations)
    x, shares, logits, *_ = torch_npu.npu_mhc_pre(*given, norm_eps=norm_epsilon, hc_eps=epsilon)
    matrix, *_ = torch_npu.npu_mhc_sinkhorn(logits, eps=epsilon, num_iters=iterations)
    return x, torch.cat((shares, matrix.flatten(1)), dim=1)


def hyper_connection_post(chip: Chip, streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    if not _is_fused(chip, streams):
        return mix_layer_output(streams, x, mixing)
    # Its page leaves out that it transposes the matrix. That of the CANN operator says so.
    count = streams.shape[1]
    return torch_npu.npu_mhc_post(
        streams, mixing[:, count:].unflatten(1, (count, count)), x, mixing[:, :count]
    )
