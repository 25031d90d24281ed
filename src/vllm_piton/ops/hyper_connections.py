"""Hyper-connections: a token's residual is several streams [num_tokens, streams, hidden_size]."""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator


def _pre_shape(streams: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    num_tokens, num_streams, hidden_size = streams.shape
    mixing = streams.new_empty((num_tokens, (1 + num_streams) * num_streams), dtype=torch.float32)
    return streams.new_empty((num_tokens, hidden_size)), mixing


def mix_layer_input(
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor,
    norm_epsilon: float,
    epsilon: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """Compute `hyper_connection_pre` in plain torch, on any device."""
    num_streams, flat = streams.shape[1], streams.flatten(1).float()
    logits = (flat @ weight.T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_epsilon)
    sizes = [num_streams, num_streams, num_streams * num_streams]
    parts = zip(logits.split(sizes, dim=1), scales, offsets.split(sizes), strict=True)
    inward, outward, across = (part * scale + offset for part, scale, offset in parts)
    matrix = across.unflatten(1, (num_streams, num_streams)).softmax(-1) + epsilon
    for iteration in range(2 * iterations - 1):
        matrix = matrix / (matrix.sum(1 + iteration % 2, keepdim=True) + epsilon)
    x = ((inward.sigmoid() + epsilon)[..., None] * streams).sum(1)
    return x.to(streams.dtype), torch.cat((2 * outward.sigmoid(), matrix.flatten(1)), dim=1)


@operator(_pre_shape)
def hyper_connection_pre(
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor,
    norm_epsilon: float,
    epsilon: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """Return a layer's input [num_tokens, hidden_size], and `hyper_connection_post`'s mixing.

    The float32 weight projects the normalized streams to three kinds of logits, each with its own
    scale: the streams' weights in the layer's input, their weights for its output, and a matrix
    [from, to] that mixes the streams. Sinkhorn iterations bring that matrix's rows and columns to
    sum to 1.

    `streams` is [num_tokens, S, hidden_size], `weight` [(2 + S) * S, S * hidden_size], `scales` [3]
    and `offsets` [(2 + S) * S]. The mixing is float32 [num_tokens, (1 + S) * S]. `norm_epsilon` is
    the RMSNorm's. `epsilon` is added to the input weights, the matrix and Sinkhorn's divisors.
    """
    return mix_layer_input(streams, weight, scales, offsets, norm_epsilon, epsilon, iterations)


def mix_layer_output(streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    """Compute `hyper_connection_post` in plain torch, on any device."""
    num_streams = streams.shape[1]
    kept = mixing[:, num_streams:].unflatten(1, (num_streams, num_streams)).mT @ streams.float()
    return (kept + mixing[:, :num_streams, None] * x[:, None]).to(streams.dtype)


@operator(like_first)
def hyper_connection_post(streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    """Return the residual streams after a layer whose output is x [num_tokens, hidden_size]."""
    return mix_layer_output(streams, x, mixing)
