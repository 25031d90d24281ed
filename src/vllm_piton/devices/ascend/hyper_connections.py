"""Hyper-connections (mHC, DeepSeek V4) on Ascend, fused on chips that have `npu_mhc_pre`."""

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.ops.hyper_connections import mix_layer_input, mix_layer_output


def _is_fused(chip: Chip, streams: Tensor) -> bool:
    _, num_streams, hidden_size = streams.shape
    return (
        chip.has("npu_mhc_pre") and num_streams in (4, 6, 8) and hidden_size in range(16, 16385, 16)
    )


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
    """Mix `streams` [num_tokens, num_streams, hidden_size] into a layer's input.

    Also returns the mixing weights that `hyper_connection_post` takes.
    """
    inputs = streams, weight, scales, offsets
    if not _is_fused(chip, streams) or iterations > 100:
        return mix_layer_input(*inputs, norm_epsilon, epsilon, iterations)
    x, post_weights, logits, *_ = torch_npu.npu_mhc_pre(
        *inputs, norm_eps=norm_epsilon, hc_eps=epsilon
    )
    matrix, *_ = torch_npu.npu_mhc_sinkhorn(logits, eps=epsilon, num_iters=iterations)
    return x, torch.cat((post_weights, matrix.flatten(1)), dim=1)


def hyper_connection_post(chip: Chip, streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    """Mix a layer's output `x` back into the residual streams, and return the new streams."""
    if not _is_fused(chip, streams):
        return mix_layer_output(streams, x, mixing)
    # The operator transposes the matrix. CANN's documentation says so, and torch_npu's does not.
    num_streams = streams.shape[1]
    return torch_npu.npu_mhc_post(
        streams,
        mixing[:, num_streams:].unflatten(1, (num_streams, num_streams)),
        x,
        mixing[:, :num_streams],
    )
