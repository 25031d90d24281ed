"""Bidirectional attention without a KV cache on Ascend, for text and vision encoders.

FIA is fused infer attention, the vendor's attention operator.
"""

from typing import NamedTuple

import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention import ANY_QUERY_LEN, tnd_arguments
from vllm_piton.devices.ascend.attention_runs import RequestBatch
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher
from vllm_piton.devices.ascend.chips import TILE, Chip
from vllm_piton.devices.ascend.prompt_attention import (
    MAX_SHARED_CONTEXT,
    attend_prompts,
    locate_prompts,
)

_EVERY_TOKEN = 2**31 - 1


class DenseCall(NamedTuple):
    """The arguments of `ops.dense_attention`."""

    out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    query_start_loc: Tensor
    scale: float
    window: int

    def padded(self, tokens: slice, head_size: int) -> list[Tensor]:
        """Return contiguous Q, K and V for `tokens`, zero-padded to `head_size`."""
        qkv = (x[tokens] for x in (self.query, self.key, self.value))
        return [functional.pad(x, (0, head_size - x.shape[-1])).contiguous() for x in qkv]


def padded_head_size(chip: Chip, call: DenseCall) -> int | None:
    """Return the head size at which all requests fit one FIA call, or None if they cannot."""
    max_head_size = max(call.query.shape[2], call.value.shape[2])
    if call.window or max_head_size > 128 or not chip.has_fused_attention:
        return None
    return 64 if max_head_size <= 64 and call.query.shape[1] == call.key.shape[1] else 128


def dense_attention(chip: Chip, launcher: AttentionLauncher, mask: Tensor, call: DenseCall) -> None:
    """Run `ops.dense_attention`. Only a chip without FIA makes a call for each request."""
    head_size, requests = (
        padded_head_size(chip, call),
        RequestBatch.without_cache(call.query_start_loc),
    )
    max_context = MAX_SHARED_CONTEXT * chip.has_fused_attention
    for run in requests.runs(len(call.query), ANY_QUERY_LEN if head_size else 0, None, max_context):
        if head_size:
            out = _packed(launcher, call, run.tokens, head_size)
        elif chip.has_fused_attention:
            band = (call.window - 1, call.window - 1) if call.window else None
            qkv = call.query[run.tokens], call.key[run.tokens], call.value[run.tokens]
            prompts = locate_prompts(launcher.copies, requests, run, 0, 0, True)
            out, _ = attend_prompts(prompts, mask if band else None, *qkv, call.scale, band)
        else:
            out = _prompt_flash_attention(chip, call, run.tokens)
        call.out[run.tokens] = out[..., : call.out.shape[2]]


def _packed(launcher: AttentionLauncher, call: DenseCall, tokens: slice, head_size: int) -> Tensor:
    def varying() -> Arguments:
        starts = call.query_start_loc.tolist()
        run_ends = starts[starts.index(tokens.start) + 1 : starts.index(tokens.stop) + 1]
        ends = [end - tokens.start for end in run_ends]
        return {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}

    fixed = dict(zip(("query", "key", "value"), call.padded(tokens, head_size), strict=True)) | {
        "num_query_heads": call.query.shape[1],
        "num_key_value_heads": call.key.shape[1],
        "softmax_scale": call.scale,
        "return_softmax_lse": False,
    }
    return launcher.attention(tnd_arguments(None) | fixed, varying)[0]


def _prompt_flash_attention(chip: Chip, call: DenseCall, tokens: slice) -> Tensor:
    if call.window:
        raise chip.unsupported("an encoder with a sliding window", "Choose another model")
    num_heads, max_head_size = call.query.shape[1], max(call.query.shape[2], call.value.shape[2])
    qkv = (
        x.repeat_interleave(num_heads // x.shape[1], dim=1)[None]
        for x in call.padded(tokens, max_head_size + -max_head_size % TILE)
    )
    return torch_npu.npu_prompt_flash_attention(
        *qkv,
        num_heads=num_heads,
        scale_value=call.scale,
        pre_tokens=_EVERY_TOKEN,
        next_tokens=_EVERY_TOKEN,
        input_layout="BSND",
    )[0]
