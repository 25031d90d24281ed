"""Attention over parts of the keys, merged by the vendor's operator."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops

_MAX_PARTS, _MAX_HEAD_SIZE, _HEAD_SIZE_MULTIPLE = 16, 512, 8
_RESULT_ONLY = 0
# For a part without keys. Of parts that all had minus infinity, the formula would make NaN.
_NO_KEYS = -1e30


def merge_attention(out: Tensor, log_sum_exp: Tensor | None, results: Tensor, sums: Tensor) -> None:
    if (width := out.shape[-1]) > _MAX_HEAD_SIZE:
        return ops.merge_attention.reference(out, log_sum_exp, results, sums)
    if padding := -width % _HEAD_SIZE_MULTIPLE:
        results = functional.pad(results, (0, padding))
    # vllm-ascend merges only in float32, and never asks the operator for the log-sum-exp.
    by_part = results.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
    parts = list(by_part.flatten(1, 2).contiguous())
    totals = list(sums.clamp(min=_NO_KEYS).transpose(0, 1).flatten(1).contiguous())
    while len(parts) > 1:
        merging, totals = totals[:_MAX_PARTS], totals[_MAX_PARTS:]
        part, _ = torch_npu.npu_attention_update(merging, parts[:_MAX_PARTS], _RESULT_ONLY)
        parts = [*parts[_MAX_PARTS:], part]
        if totals or log_sum_exp is not None:
            totals.append(torch.stack(merging).logsumexp(0))
    out.copy_(parts[0].unflatten(0, out.shape[:2])[..., :width])
    if log_sum_exp is not None:
        total = totals[0].view(log_sum_exp.shape)
        log_sum_exp.copy_(total.masked_fill(total <= _NO_KEYS, -torch.inf))
    return None
