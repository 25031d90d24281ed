"""Paged attention on an NZ KV cache, for chips without FIA. It needs ATB, from the NNAL package.

FIA is fused infer attention, the vendor's attention operator.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.attention import AttentionCall, nonempty_runs
from vllm_piton.devices.ascend.attention_runs import RequestBatch, RequestRun
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher
from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.ascend.copies import AscendCopies

# The most query tokens per call. It bounds the mask, which is [query_len, seq_len].
_MAX_QUERY_LEN = 512
_MAX_KEPT_MASK_ELEMENTS = 128 << 20
# Finite, because a sliding window can mask a token's whole first block, which would give NaN.
_BEFORE_WINDOW = -10000.0


def max_batched_query_len(call: AttentionCall) -> int:
    """Return 1, or 0 with a sliding window, because the batched decode operator takes no mask."""
    return 0 if call.window else 1


def _mask(positions: Tensor, seq_len: int, window: int) -> Tensor:
    """Return the NZ mask for queries at `positions`: [1, seq_len / 16, len(positions), 16]."""
    keys = torch.arange(seq_len + -seq_len % TILE, device=positions.device, dtype=torch.int32)
    distance = positions[:, None] - keys.view(1, -1, 1, TILE)
    mask = torch.zeros_like(distance, dtype=torch.float16).masked_fill_(distance < 0, -torch.inf)
    if window:
        mask.masked_fill_(distance >= window, _BEFORE_WINDOW)
    return torch_npu.npu_format_cast(mask, NZ)


def _prefill_call(
    copies: AscendCopies, requests: RequestBatch, run: RequestRun, start: int
) -> tuple[RequestRun, Tensor, Tensor, Tensor, int]:
    """Describe the call that takes the run's tokens from `start` on, whichever requests they have.

    Returns its part of the run, its query lengths on the host, its sequence lengths and its tokens'
    positions on the NPU, and its longest sequence.
    """
    query_lens, seq_lens = requests.lengths(run)
    stop, ends = (
        min(start + _MAX_QUERY_LEN, run.tokens.stop),
        run.tokens.start + query_lens.cumsum(),
    )
    counts = np.minimum(ends, stop) - np.maximum(ends - query_lens, start)
    (inside,) = np.nonzero(counts > 0)
    counts, seq_lens = counts[inside], (seq_lens - np.maximum(ends - stop, 0))[inside]
    positions = np.arange(stop - start) + np.repeat(seq_lens - counts.cumsum(), counts)
    padded = np.pad(positions, (0, -len(positions) % TILE), mode="edge")
    first = run.requests.start + int(inside[0])
    part = run._replace(tokens=slice(start, stop), requests=slice(first, first + len(inside)))
    lengths, *to_upload = (torch.from_numpy(x.astype(np.int32)) for x in (counts, seq_lens, padded))
    context_lens, query_positions = copies.upload(*to_upload)
    return part, lengths, context_lens, query_positions, int(seq_lens.max())


def _decode_lengths(launcher: AttentionLauncher, requests: RequestBatch, run: RequestRun) -> Tensor:
    return launcher.lengths_on_device(requests.seq_lens[run.requests])


@dataclass(frozen=True)
class NzAttention:
    """The `ops.paged_attention` kernel for chips whose KV cache is in NZ format."""

    chip: Chip
    launcher: AttentionLauncher

    def __call__(self, call: AttentionCall) -> None:
        if call.soft_cap or call.alibi_slopes is not None or call.needs_lse:
            raise self.chip.unsupported(
                "attention with a soft cap, ALiBi, sinks or a log-sum-exp", "Choose another model"
            )
        if not call.causal:
            raise self.chip.unsupported("attention that is not causal", "Choose another model")
        for run in nonempty_runs(call, max_batched_query_len(call), self.launcher):
            (self._decode if run.is_short else self._prefill)(call, run)

    def _decode(self, call: AttentionCall, run: RequestRun) -> None:
        seq_lens = self.launcher.copies.per_step(_decode_lengths, self.launcher, call.requests, run)
        self._issue(torch_npu._npu_paged_attention, call, run, context_lens=seq_lens)

    def _prefill(self, call: AttentionCall, run: RequestRun) -> None:
        copies = self.launcher.copies
        for start in range(run.tokens.start, run.tokens.stop, _MAX_QUERY_LEN):
            part, query_lens, seq_lens, positions, longest = copies.per_step(
                _prefill_call, copies, call.requests, run, start
            )
            # A step's masks are kept for its other layers, unless they would take much memory.
            is_small = len(call.query) * longest <= _MAX_KEPT_MASK_ELEMENTS
            where = positions, longest, call.window
            self._issue(
                torch_npu._npu_paged_attention_splitfuse,
                call,
                part,
                context_lens=seq_lens,
                seq_len=query_lens,
                mask=copies.per_step(_mask, *where) if is_small else _mask(*where),
            )

    def _issue(
        self, operator: Any, call: AttentionCall, run: RequestRun, **extra_args: Tensor
    ) -> None:
        query = call.query[run.tokens].contiguous()
        out = torch.empty_like(query)
        operator(
            query=query,
            key_cache=call.key_cache,
            value_cache=call.value_cache,
            block_table=call.block_table[run.requests],
            num_kv_heads=call.key_cache.shape[1] * TILE // query.shape[2],
            num_heads=query.shape[1],
            scale_value=call.scale,
            out=out,
            **extra_args,
        )
        call.out[run.tokens] = out
