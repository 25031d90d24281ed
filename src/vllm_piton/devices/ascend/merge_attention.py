"""Merges partial attention outputs by their log-sum-exps, on `npu_attention_update`."""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops

_MAX_PARTS, _MAX_HEAD_SIZE, _HEAD_SIZE_MULTIPLE = 16, 512, 8
_RESULT_ONLY = 0
# The log-sum-exp of a part without keys. If all parts had minus infinity, the merge would be NaN.
_NO_KEYS = -1e30


def merge_attention(
    out: Tensor, log_sum_exp: Tensor | None, partials: Tensor, lses: Tensor
) -> None:
    """Merge `partials` [num_tokens, num_parts, num_heads, head_size] into `out`.

    `lses` is [num_tokens, num_parts, num_heads]. The operator takes at most 16 parts per call.
    """
    if (head_size := out.shape[-1]) > _MAX_HEAD_SIZE:
        return ops.merge_attention.reference(out, log_sum_exp, partials, lses)
    if padding := -head_size % _HEAD_SIZE_MULTIPLE:
        partials = functional.pad(partials, (0, padding))
    # vllm-ascend merges only in float32, and never asks the operator for the log-sum-exp.
    by_part = partials.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
    parts = list(by_part.flatten(1, 2).contiguous())
    part_lses = list(lses.clamp(min=_NO_KEYS).transpose(0, 1).flatten(1).contiguous())
    while len(parts) > 1:
        merging, part_lses = part_lses[:_MAX_PARTS], part_lses[_MAX_PARTS:]
        part, _ = torch_npu.npu_attention_update(merging, parts[:_MAX_PARTS], _RESULT_ONLY)
        parts = [*parts[_MAX_PARTS:], part]
        if part_lses or log_sum_exp is not None:
            part_lses.append(torch.stack(merging).logsumexp(0))
    out.copy_(parts[0].unflatten(0, out.shape[:2])[..., :head_size])
    if log_sum_exp is not None:
        merged_lse = part_lses[0].view(log_sum_exp.shape)
        log_sum_exp.copy_(merged_lse.masked_fill(merged_lse <= _NO_KEYS, -torch.inf))
    return None
