"""The choices of `--quantization int4` on a CPU: each matrix's bits, and a scale for each column.

Both come from the weights alone. They were tuned on SmolLM2-360M, SmolLM2-1.7B and granite MoE, by
each matrix's share of the KL divergence.
"""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vllm_piton.quant.online import WeightSite, map_chunks

BLOCK_SIZE = 64
_LAYER_INDEX = re.compile(r"\.(\d+)\.")
# For each weight, these lose two to thirty times what an MLP's or an expert's matrix does.
_SENSITIVE = re.compile(r"attn|attention|shared_expert")
# This share of the columns at either end of the scales gets `_OUTLIER_GAIN` times finer steps.
_OUTLIER_SHARE, _OUTLIER_GAIN = 1 / 512, 4
# Of a column's mean square, relative to the mean over all columns.
_MIN_ENERGY = 1e-4


def bits_for(site: WeightSite) -> int:
    """Return 4, or more for a matrix whose error costs the most.

    Massive activations arise in the first layer, and cancel in the last two. At most one layer in
    eight gets more bits for that.
    """
    index, count = _LAYER_INDEX.search(f".{site.name}"), site.num_layers
    if site.is_lm_head or (index and int(index[1]) in (count - 1, 0, count - 2)[: count // 8]):
        return 6
    return 5 if _SENSITIVE.search(site.name) else 4


def column_scales(shards: Sequence[Tensor]) -> Tensor:
    """Return what to divide each input column of a fused matrix by, before it is quantized.

    Training leaves small weights where inputs are large, so such a column needs finer steps. V and
    the up projection, which come last, show that best. A massive activation meets a column that is
    far from all others: a few huge weights among tiny ones.
    """
    return scales_for([_column_energies(shard) for shard in shards])


def scales_for(energies: Sequence[Tensor]) -> Tensor:
    """Return `column_scales`, from each shard's sums of squares by column."""
    *others, last = (_relative(x).sqrt().log() for x in energies)
    scales = ((last + torch.stack(others).mean(0)) / 2 if others else last).exp()
    order, count = scales.argsort(stable=True), max(int(len(scales) * _OUTLIER_SHARE), 1)
    scales[torch.cat((order[:count], order[-count:]))] /= _OUTLIER_GAIN
    return scales


def _relative(energies: Tensor) -> Tensor:
    return (energies / energies.mean()).nan_to_num(1).clamp(min=_MIN_ENERGY)


def _column_energies(weight: Tensor) -> Tensor:
    """Return each column's energy once all rows have one, by two rounds of Sinkhorn's method."""
    energies = torch.ones(weight.shape[1])
    for _ in range(2):
        shares = partial(_shares, 1 / _relative(energies))
        energies = torch.stack(map_chunks(shares, weight)).sum(0)
    return energies


def _shares(column_weights: Tensor, rows: Tensor) -> Tensor:
    squares = rows.to(torch.float32, copy=True).square_()
    totals = (squares * column_weights).sum(1, keepdim=True)
    return squares.div_(totals.clamp_(min=torch.finfo().tiny)).sum(0)
