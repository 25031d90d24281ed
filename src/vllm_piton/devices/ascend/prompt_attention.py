"""Attention of several prompts in one FIA call, on a contiguous copy of their keys and values.

It serves the head sizes and KV cache types for which FIA cannot read a prompt's blocks itself.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention_runs import RequestBatch, RequestRun
from vllm_piton.devices.ascend.copies import AscendCopies

# Prompts share a call while their copied context has at most this many tokens.
MAX_SHARED_CONTEXT = 16384
# Values of FIA's `sparse_mode`.
UNMASKED, CAUSAL, _BAND = 0, 3, 4


class Prompts(NamedTuple):
    """The prompts of one call. If `is_padded`, each has as many keys as the longest."""

    query_lens: list[int]
    kv_lens: list[int]
    is_padded: bool
    # Each key's slot in the KV cache. None if the keys are those of the queries' own tokens.
    slots: Tensor | None
    # For several padded prompts: the token at each padded place, and each token's padded place.
    tokens: Tensor | None
    places: Tensor | None


def is_packable(head_size: int, head_size_v: int, dtype: torch.dtype) -> bool:
    """Whether prompts need no padding. CANN builds that kernel for MLA's sizes in bfloat16 only."""
    return (head_size, head_size_v, dtype) == (192, 128, torch.bfloat16)


def locate_prompts(
    copies: AscendCopies,
    requests: RequestBatch,
    run: RequestRun,
    block_size: int,
    window: int,
    is_padded: bool,
) -> Prompts:
    """Index the prompts of `run`. Keys before a `window` are left out. Block size 0 is no cache."""
    query_lens, seq_lens = requests.lengths(run)
    firsts = np.maximum(seq_lens - query_lens + 1 - window, 0) if window else 0 * seq_lens
    kv_lens, slots, tokens, places = seq_lens - firsts, None, None, None
    if block_size:
        # A padded place repeats the last key, since other memory may hold a NaN.
        offsets = np.arange(kv_lens.max())
        positions = np.minimum(firsts[:, None] + offsets, seq_lens[:, None] - 1)
        table = requests.block_table[run.requests]
        entries = np.arange(len(table))[:, None] * table.shape[1] + positions // block_size
        is_kept = (offsets < kv_lens[:, None]) | is_padded
        entry, offset = _upload(copies, entries[is_kept], (positions % block_size)[is_kept])
        slots = torch.add(offset, table.flatten().index_select(0, entry), alpha=block_size)
    if is_padded and len(query_lens) > 1:
        offsets, ends = np.arange(query_lens.max()), np.cumsum(query_lens)[:, None]
        by_place = np.minimum(ends - query_lens[:, None] + offsets, ends - 1).ravel()
        tokens, places = _upload(copies, by_place, np.flatnonzero(offsets < query_lens[:, None]))
    return Prompts(query_lens.tolist(), kv_lens.tolist(), is_padded, slots, tokens, places)


def _upload(copies: AscendCopies, *indices: np.ndarray) -> list[Tensor]:
    return list(copies.upload(*(torch.from_numpy(x.astype(np.int32)) for x in indices)))


def gather_slots(cache: Tensor, slots: Tensor) -> Tensor:
    """Copy the given slots of a K or V cache into [len(slots), num_kv_heads, head_size]."""
    return cache.flatten(0, 1).index_select(0, slots)


def attend_prompts(
    prompts: Prompts,
    mask: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    band: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each prompt's queries to its keys. Return the output and the log-sum-exp.

    All are [num_tokens, num_heads, head_size]. K and V are in the order of `prompts.slots`. With
    `mask` from `causal_mask`, attention is causal, or limited to a `band` of keys before and after
    each query token.
    """
    attend = partial(
        torch_npu.npu_fused_infer_attention_score_v2,
        atten_mask=mask,
        num_query_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        softmax_scale=scale,
        return_softmax_lse=True,
        **{"sparse_mode": _BAND, "pre_tokens": band[0], "next_tokens": band[1]}
        if band
        else {"sparse_mode": UNMASKED if mask is None else CAUSAL},
    )
    if not prompts.is_padded:
        out, lse = attend(
            *(x.contiguous() for x in (query, key, value)),
            input_layout="TND",
            actual_seq_qlen=np.cumsum(prompts.query_lens).tolist(),
            actual_seq_kvlen=np.cumsum(prompts.kv_lens).tolist(),
        )
        return out, lse[..., 0]
    if prompts.tokens is not None:
        query = query.index_select(0, prompts.tokens)
        if prompts.slots is None:
            key, value = (x.index_select(0, prompts.tokens) for x in (key, value))
    # This layout needs one head size for Q, K and V.
    head_size_v, head_size = value.shape[-1], max(query.shape[-1], value.shape[-1])
    head_size += -head_size % 16
    qkv = (
        functional.pad(x, (0, head_size - x.shape[-1])) if x.shape[-1] < head_size else x
        for x in (query, key, value)
    )
    out, lse = attend(
        *(x.unflatten(0, (len(prompts.kv_lens), -1)).contiguous() for x in qkv),
        input_layout="BSND",
        actual_seq_qlen=prompts.query_lens,
        actual_seq_kvlen=prompts.kv_lens,
    )
    out, lse = out.flatten(0, 1), lse[..., 0].mT.flatten(0, 1)
    if prompts.places is not None:
        out, lse = (x.index_select(0, prompts.places) for x in (out, lse))
    return out[..., :head_size_v], lse
