"""Online quantization (`--quantization int8`, `int4` or `fp8`): weights are quantized as they load.

No calibration data is needed.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix, concat_matrices

# Quantizes one float weight [N, K], which it gets as runs of rows: the shards of a fused weight.
Quantizer = Callable[[Sequence[Tensor]], QuantizedMatrix]
# The weight bits for each value of `--quantization`.
BITS_BY_METHOD = MappingProxyType({"int8": 8, "int4": 4, "fp8": 8})

_INT4_GROUP_SIZE = 32
# The int4 values to try for a group's peak, before rounding. More gain under 3% of squared error.
_PEAK_TARGETS = (-7.6, -8.0, -8.4)
# Small enough for all passes over a chunk to stay in the CPU cache.
_CHUNK_ELEMENTS = 1 << 17
# More threads would wait for the GIL.
_MAX_THREADS = 8
# The floor of an input channel's standard deviation, relative to the mean over all channels. In a
# nearly constant channel, it keeps the few rows that differ within range.
_MIN_RELATIVE_STD = 1 / 256


Result = TypeVar("Result")


class WeightSite(NamedTuple):
    """Where in its model a weight is, which says how much its error costs."""

    # Of its layer, such as "model.layers.3.mlp.down_proj".
    name: str = ""
    # The model's number of layers, or 0 if the weight must have the format of its like in others.
    num_layers: int = 0
    is_lm_head: bool = False


def by_shard(quantize: Callable[[Tensor], QuantizedMatrix]) -> Quantizer:
    """Return a `Quantizer` that calls `quantize` on each shard in turn."""
    return lambda shards: concat_matrices([quantize(shard) for shard in shards])


def _int8_per_channel(weight: Tensor) -> QuantizedMatrix:
    scales = weight.abs().amax(-1, keepdim=True) / 127
    qweight = (weight / scales.where(scales != 0, 1)).round_().to(torch.int8)
    return QuantizedMatrix(qweight, scales, 8, weight.shape[-1], ActivationQuant.PER_GROUP)


def _in_groups(weight: Tensor, size: int) -> Tensor:
    return functional.pad(weight, (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def _int4_per_group(weight: Tensor) -> QuantizedMatrix:
    k, groups = weight.shape[-1], _in_groups(weight, _INT4_GROUP_SIZE)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Scales are signed, so that the peak lands on the negative side, which has one more level.
    peaks = torch.where(-low > high, low, high)

    def quantize_with(scales: Tensor) -> Tensor:
        return (groups * scales.where(scales != 0, 1).reciprocal()).round_().clamp_(-8, 7)

    scales = best_fit = torch.zeros_like(peaks)
    for target in _PEAK_TARGETS:
        # The least-squares scale for this rounding, and how much of the group's energy it explains.
        qweight = quantize_with(peaks / target)
        products = (qweight * groups).sum(-1, keepdim=True)
        fitted = products / qweight.square_().sum(-1, keepdim=True).clamp_(min=1)
        fit = fitted * products
        scales, best_fit = scales.where(fit <= best_fit, fitted), torch.maximum(fit, best_fit)
    qweight = quantize_with(scales)
    # Least squares shrinks every matrix a little, which compounds over the layers. With this scale,
    # the error is orthogonal to the weights.
    products = (qweight * groups).sum(-1, keepdim=True)
    scales = groups.square().sum(-1, keepdim=True) / products.where(products != 0, 1)
    qweight, scales = qweight.to(torch.int8), scales.bfloat16().float()
    return QuantizedMatrix(
        qweight.flatten(-2)[:, :k], scales[..., 0], 4, _INT4_GROUP_SIZE, ActivationQuant.PER_GROUP
    )


def quantize_weight(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Quantize a weight [N, K] without rotation: int8 per channel, or int4 in groups of 32."""
    return _in_chunks(weight, _int8_per_channel if bits == 8 else _int4_per_group)


def channel_moments(weight: Tensor) -> Tensor:
    """Return each input channel's mean and standard deviation [2, K], ignoring all-zero rows.

    An `lm_head` is standardized by these before it is quantized. A model can keep a massive
    activation in a channel whose weight is nearly the same for all tokens: GPT-2 has 190 where the
    weights are -0.206 +- 0.001. Any error in those weights is multiplied by 190, so their mean
    stays in float, and the activation shrinks by their deviation.
    """
    sums, count = torch.zeros(2, weight.shape[-1], dtype=torch.float64), 0
    for chunk in weight.split(_chunk_rows(weight)):
        rows = chunk[chunk.any(-1)].double()
        sums += torch.stack([rows.sum(0), rows.square_().sum(0)])
        count += len(rows)
    return moments_of(*sums / max(count, 1))


def moments_of(mean: Tensor, mean_square: Tensor) -> Tensor:
    """Return `channel_moments` from those two float64 means. No deviation is nearly 0."""
    std = (mean_square - mean.square()).clamp(min=0).sqrt()
    std = std.clamp(min=std.mean() * _MIN_RELATIVE_STD).float()
    return torch.stack([mean.float(), std.where(std != 0, 1)])


def _chunk_rows(weight: Tensor) -> int:
    return max(1, _CHUNK_ELEMENTS // weight.shape[-1])


def map_chunks(work: Callable[[Tensor], Result], rows: Tensor, size: int = 0) -> list[Result]:
    """Return `work` of each chunk of `size` rows, from a thread pool. The default fits in L2."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        return list(pool.map(work, rows.split(size or _chunk_rows(rows))))


def _in_chunks(weight: Tensor, quantize: Callable[[Tensor], QuantizedMatrix]) -> QuantizedMatrix:
    """Quantize chunks of rows on a thread pool.

    Each is written straight into the result. Chunks kept until the end would stay on the heap.
    """
    first = quantize(weight[:1].float())
    qweight, scales = (
        x.new_empty((len(weight), x.shape[1])) for x in (first.qweight, first.scales)
    )

    def fill(indices: Tensor) -> None:
        rows = slice(int(indices[0]), int(indices[-1]) + 1)
        chunk = quantize(weight[rows].float())
        qweight[rows], scales[rows] = chunk.qweight, chunk.scales

    map_chunks(fill, torch.arange(len(weight)), _chunk_rows(weight))
    return replace(first, qweight=qweight, scales=scales)
