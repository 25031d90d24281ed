"""Attention among each request's own rows, as encoders have it."""

from typing import NamedTuple

import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention import ANY_QUERY_LEN, attend_unpaged, tnd_arguments
from vllm_piton.devices.ascend.attention_runs import RequestBatch
from vllm_piton.devices.ascend.attention_tasks import Arguments, AttentionLauncher
from vllm_piton.devices.ascend.chips import TILE, Chip

_EVERY_TOKEN = 2**31 - 1


class DenseCall(NamedTuple):
    """The arguments of `ops.dense_attention`."""

    out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    query_starts: Tensor
    scale: float
    window: int

    def padded(self, rows: slice, width: int) -> list[Tensor]:
        given = (x[rows] for x in (self.query, self.key, self.value))
        return [functional.pad(x, (0, width - x.shape[-1])).contiguous() for x in given]


def padded_head_size(chip: Chip, call: DenseCall) -> int | None:
    """That to which its heads are padded, if all its requests can share a call."""
    widest = max(call.query.shape[2], call.value.shape[2])
    if call.window or widest > 128 or not chip.has_fused_attention:
        return None
    return 64 if widest <= 64 and call.query.shape[1] == call.key.shape[1] else 128


def dense_attention(chip: Chip, issuer: AttentionLauncher, mask: Tensor, call: DenseCall) -> None:
    width = padded_head_size(chip, call)
    for run in RequestBatch.without_cache(call.query_starts).runs(
        len(call.query), ANY_QUERY_LEN if width else 0
    ):
        if width:
            out = _packed(issuer, call, run.tokens, width)
        elif chip.has_fused_attention:
            band = (call.window - 1, call.window - 1) if call.window else None
            given = call.query[run.tokens], call.key[run.tokens], call.value[run.tokens]
            out, _ = attend_unpaged(mask if band else None, *given, call.scale, band)
        else:
            out = _prompt_flash_attention(chip, call, run.tokens)
        call.out[run.tokens] = out[..., : call.out.shape[2]]


def _packed(issuer: AttentionLauncher, call: DenseCall, rows: slice, width: int) -> Tensor:
    def varying() -> Arguments:
        starts = call.query_starts.tolist()
        own = starts[starts.index(rows.start) + 1 : starts.index(rows.stop) + 1]
        ends = [end - rows.start for end in own]
        return {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}

    fixed = dict(zip(("query", "key", "value"), call.padded(rows, width), strict=True)) | {
        "num_query_heads": call.query.shape[1],
        "num_key_value_heads": call.key.shape[1],
        "softmax_scale": call.scale,
        "return_softmax_lse": False,
    }
    return issuer.attention(tnd_arguments(None) | fixed, varying)[0]


def _prompt_flash_attention(chip: Chip, call: DenseCall, rows: slice) -> Tensor:
    if call.window:
        raise chip.unsupported("an encoder with a window", "Choose another model")
    heads, widest = call.query.shape[1], max(call.query.shape[2], call.value.shape[2])
    given = (
        x.repeat_interleave(heads // x.shape[1], dim=1)[None]
        for x in call.padded(rows, widest + -widest % TILE)
    )
    return torch_npu.npu_prompt_flash_attention(
        *given,
        num_heads=heads,
        scale_value=call.scale,
        pre_tokens=_EVERY_TOKEN,
        next_tokens=_EVERY_TOKEN,
        input_layout="BSND",
    )[0]
