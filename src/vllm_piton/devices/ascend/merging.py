"""Attention over parts of the keys, merged by the vendor's operator."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops

_MOST_PARTS, _WIDEST, _WIDTH_MULTIPLE = 16, 512, 8
_WITH_LOG_SUM_EXP = 1
# For a part without keys. Of parts that all had minus infinity, the formula would make NaN.
_NO_KEYS = -1e30


def merge_attention(out: Tensor, log_sum_exp: Tensor | None, results: Tensor, sums: Tensor) -> None:
    if (width := out.shape[-1]) > _WIDEST:
        return ops.merge_attention.reference(out, log_sum_exp, results, sums)
    if padding := -width % _WIDTH_MULTIPLE:
        results = functional.pad(results, (0, padding))
    parts = list(results.transpose(0, 1).flatten(1, 2).contiguous())
    totals = list(sums.clamp(min=_NO_KEYS).transpose(0, 1).flatten(1).contiguous())
    while len(parts) > 1:
        part, total = torch_npu.npu_attention_update(
            totals[:_MOST_PARTS], parts[:_MOST_PARTS], _WITH_LOG_SUM_EXP
        )
        parts, totals = [*parts[_MOST_PARTS:], part], [*totals[_MOST_PARTS:], total]
    out.copy_(parts[0].unflatten(0, out.shape[:2])[..., :width])
    if log_sum_exp is not None:
        total = totals[0].view(log_sum_exp.shape)
        log_sum_exp.copy_(total.masked_fill(total <= _NO_KEYS, -torch.inf))
    return None
