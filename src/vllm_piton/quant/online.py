"""Quantizes float matrices as they are loaded, with no calibration."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.quant import hadamard
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix

# Takes float rows [outputs, inputs] of one matrix, in one or more pieces.
Quantizer = Callable[[Tensor], QuantizedMatrix]

# The span of a rotated input, so that these scales add no arithmetic to the GEMM.
_INT8_GROUP = 128
_INT4_GROUP = 32
# Where a group's peak may go before rounding. More tries gain under 3% of the squared error.
_PEAK_CODES = (-7.6, -8.0, -8.4)
# Few enough for the passes over them to stay in the cache.
_CHUNK_ELEMENTS = 1 << 17
# More would wait for the interpreter's lock.
_MOST_THREADS = 8
# Over the mean deviation. It keeps the few rows that differ at a nearly constant input in range.
_LEAST_DEVIATION = 1 / 256


def _int8(weight: Tensor) -> QuantizedMatrix:
    scales = weight.abs().amax(-1, keepdim=True) / 127
    codes = (weight / scales.where(scales != 0, 1)).round_().to(torch.int8)
    return QuantizedMatrix(codes, scales, 8, weight.shape[-1], ActivationQuant.PER_GROUP)


def _in_groups(weight: Tensor, size: int) -> Tensor:
    return functional.pad(weight, (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def _int8_by_group(weight: Tensor) -> QuantizedMatrix:
    groups = _in_groups(weight, _INT8_GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    codes = (groups / scales.where(scales != 0, 1)).round_().clamp_(-128, 127).to(torch.int8)
    return QuantizedMatrix(codes.flatten(-2)[:, : weight.shape[-1]], scales[..., 0], 8, _INT8_GROUP)


def _int4(weight: Tensor) -> QuantizedMatrix:
    depth, groups = weight.shape[-1], _in_groups(weight, _INT4_GROUP)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Scales are signed, so that the peak lies on the side of the codes that has one more.
    peaks = torch.where(-low > high, low, high)

    def codes_for(scales: Tensor) -> Tensor:
        return (groups * scales.where(scales != 0, 1).reciprocal()).round_().clamp_(-8, 7)

    scales = best_fit = torch.zeros_like(peaks)
    for peak_code in _PEAK_CODES:
        # The scale of least squared error for these codes, and how much of the group it explains.
        codes = codes_for(peaks / peak_code)
        products = (codes * groups).sum(-1, keepdim=True)
        fitted = products / codes.square_().sum(-1, keepdim=True).clamp_(min=1)
        fit = fitted * products
        scales, best_fit = scales.where(fit <= best_fit, fitted), torch.maximum(fit, best_fit)
    codes = codes_for(scales)
    # Least squares shrinks every matrix a little, which compounds over the layers. With this scale,
    # the error is orthogonal to the weights.
    products = (codes * groups).sum(-1, keepdim=True)
    scales = groups.square().sum(-1, keepdim=True) / products.where(products != 0, 1)
    codes, scales = codes.to(torch.int8), scales.bfloat16().float()
    return QuantizedMatrix(
        codes.flatten(-2)[:, :depth], scales[..., 0], 4, _INT4_GROUP, ActivationQuant.PER_GROUP
    )


# By the name that `--quantization` takes.
BITS_BY_METHOD = MappingProxyType({"int8": 8, "int4": 4})


def quantize_weight(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Quantize the weights as they are: int8 by output, or int4 in groups of 32."""
    return _in_chunks(weight, _int8 if bits == 8 else _int4)


def quantize_rotated_int8(weight: Tensor, moments: Tensor | None = None) -> QuantizedMatrix:
    """Quantize for a device that rounds the inputs to int8, after `hadamard.rotate`.

    With `moments` [2, inputs], the weights are first standardized by that mean and deviation.
    """

    def quantize_chunk(chunk: Tensor) -> QuantizedMatrix:
        standard = chunk if moments is None else (chunk - moments[0]) / moments[1]
        return _int8_by_group(hadamard.rotate(standard))

    return replace(
        _in_chunks(weight, quantize_chunk), act_quant=ActivationQuant.HADAMARD, moments=moments
    )


class LmHeadQuantizer:
    """Quantizes one `lm_head` as `rotated_int8` does, with the weights of each input standardized.

    A model can keep a huge activation in an input whose weight is nearly the same for all tokens:
    GPT-2 has 190 where the weights are -0.206 +- 0.001. Any error in those weights is multiplied by
    190, so their mean is kept in float, and the activation shrinks with their deviation.

    The first piece is the vocabulary, and sets the moments. Its padding follows, and shares them.
    """

    def __init__(self) -> None:
        self._moments: Tensor | None = None

    def __call__(self, weight: Tensor) -> QuantizedMatrix:
        if self._moments is None:
            self._moments = _moments_of(weight)
        return quantize_rotated_int8(weight, self._moments)


def _moments_of(weight: Tensor) -> Tensor:
    """Each input's mean and standard deviation [2, inputs], without padding rows of zeros."""
    sums, count = torch.zeros(2, weight.shape[-1], dtype=torch.float64), 0
    for chunk in weight.split(_chunk_rows(weight)):
        rows = chunk[chunk.any(-1)].double()
        sums += torch.stack([rows.sum(0), rows.square_().sum(0)])
        count += len(rows)
    mean, mean_square = sums / max(count, 1)
    deviation = (mean_square - mean.square()).clamp(min=0).sqrt()
    deviation = deviation.clamp(min=deviation.mean() * _LEAST_DEVIATION).float()
    return torch.stack([mean.float(), deviation.where(deviation != 0, 1)])


def _chunk_rows(weight: Tensor) -> int:
    return max(1, _CHUNK_ELEMENTS // weight.shape[-1])


def _in_chunks(weight: Tensor, quantize: Quantizer) -> QuantizedMatrix:
    """Each chunk goes straight to its place. Kept until the end, they would stay on the heap."""
    rows = _chunk_rows(weight)
    first = quantize(weight[:1].float())
    codes, scales = (x.new_empty((len(weight), x.shape[1])) for x in (first.qweight, first.scales))

    def fill(start: int) -> None:
        own = quantize(weight[start : start + rows].float())
        codes[start : start + rows], scales[start : start + rows] = own.qweight, own.scales

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        list(pool.map(fill, range(0, len(weight), rows)))
    return replace(first, qweight=codes, scales=scales)
