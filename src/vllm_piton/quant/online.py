"""Quantizes float matrices as they are loaded, with no calibration."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from vllm_piton.quant.matrix import QuantizedMatrix, Rounding

_INT4_GROUP = 32
# Where a group's peak may go before rounding. More tries gain under 3% of the squared error.
_PEAK_CODES = (-7.6, -8.0, -8.4)
# Few enough for the passes over them to stay in the cache.
_CHUNK_ELEMENTS = 1 << 17
# More would wait for the interpreter's lock.
_MOST_THREADS = 8


def _int8(weight: Tensor) -> QuantizedMatrix:
    scales = weight.abs().amax(-1, keepdim=True) / 127
    codes = (weight / scales.where(scales != 0, 1)).round_().to(torch.int8)
    return QuantizedMatrix(codes, scales, 8, weight.shape[-1], Rounding.SPANS)


def _int4(weight: Tensor) -> QuantizedMatrix:
    depth = weight.shape[-1]
    groups = functional.pad(weight, (0, -depth % _INT4_GROUP)).unflatten(-1, (-1, _INT4_GROUP))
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
        codes.flatten(-2)[:, :depth], scales[..., 0], 4, _INT4_GROUP, Rounding.SPANS
    )


_QUANTIZERS: Mapping[int, Callable[[Tensor], QuantizedMatrix]] = MappingProxyType(
    {8: _int8, 4: _int4}
)
# By the name that `--quantization` takes.
BITS = MappingProxyType({"int8": 8, "int4": 4})


def quantized(weight: Tensor, bits: int) -> QuantizedMatrix:
    """Each chunk goes straight to its place. Kept until the end, they would stay on the heap."""
    quantize, rows = _QUANTIZERS[bits], max(1, _CHUNK_ELEMENTS // weight.shape[-1])
    first = quantize(weight[:1].float())
    codes, scales = (x.new_empty((len(weight), x.shape[1])) for x in (first.codes, first.scales))

    def fill(start: int) -> None:
        own = quantize(weight[start : start + rows].float())
        codes[start : start + rows], scales[start : start + rows] = own.codes, own.scales

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        list(pool.map(fill, range(0, len(weight), rows)))
    return replace(first, codes=codes, scales=scales)
