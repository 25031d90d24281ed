"""Hyper-connections: a row's residual is several streams [rows, streams, width]."""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator


def _entered_shape(streams: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows, count, width = streams.shape
    mixing = streams.new_empty((rows, (1 + count) * count), dtype=torch.float32)
    return streams.new_empty((rows, width)), mixing


def mix_layer_input(
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor,
    norm_epsilon: float,
    epsilon: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    count, flat = streams.shape[1], streams.flatten(1).float()
    logits = (flat @ weight.T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_epsilon)
    sizes = [count, count, count * count]
    parts = zip(logits.split(sizes, dim=1), scales, offsets.split(sizes), strict=True)
    inward, outward, across = (own * scale + offset for own, scale, offset in parts)
    matrix = across.unflatten(1, (count, count)).softmax(-1) + epsilon
    for turn in range(2 * iterations - 1):
        matrix = matrix / (matrix.sum(1 + turn % 2, keepdim=True) + epsilon)
    x = ((inward.sigmoid() + epsilon)[..., None] * streams).sum(1)
    return x.to(streams.dtype), torch.cat((2 * outward.sigmoid(), matrix.flatten(1)), dim=1)


@operator(_entered_shape)
def hyper_connection_pre(
    streams: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor,
    norm_epsilon: float,
    epsilon: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """A layer's input, and the mixing for `hyper_connection_post`.

    The float32 weight takes the normed streams to three kinds of logits, each with a scale: of the
    streams' shares in the input, of their shares of the result, and of a matrix [from, to] that
    mixes them. Sinkhorn's iterations bring its rows and its columns to sum to 1.
    """
    return mix_layer_input(streams, weight, scales, offsets, norm_epsilon, epsilon, iterations)


def mix_layer_output(streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    count = streams.shape[1]
    kept = mixing[:, count:].unflatten(1, (count, count)).mT @ streams.float()
    return (kept + mixing[:, :count, None] * x[:, None]).to(streams.dtype)


@operator(like_first)
def hyper_connection_post(streams: Tensor, x: Tensor, mixing: Tensor) -> Tensor:
    """The streams after a layer whose result is x."""
    return mix_layer_output(streams, x, mixing)
