"""Paged attention on an NZ KV cache, for chips without FIA. It needs ATB, from the NNAL package.

FIA is fused infer attention, the vendor's attention operator.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.attention import AttentionCall
from vllm_piton.devices.ascend.attention_runs import RequestRun
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher
from vllm_piton.devices.ascend.chips import NZ, TILE, Chip

# The most query tokens per call. It bounds the mask, which is [query_len, seq_len].
_MAX_QUERY_LEN = 512
# Finite, because a sliding window can mask a token's whole first block, which would give NaN.
_BEFORE_WINDOW = -10000.0


def max_batched_query_len(call: AttentionCall) -> int:
    """Return 1, or 0 with a sliding window, because the batched decode operator takes no mask."""
    return 0 if call.window else 1


def _mask(query_len: int, seq_len: int, window: int, device: torch.device) -> Tensor:
    """Return the NZ mask for a sequence's last tokens: [1, seq_len / 16, query_len, 16], padded."""
    query_positions = torch.arange(
        seq_len - query_len, seq_len + -query_len % TILE, device=device, dtype=torch.int32
    )
    key_positions = torch.arange(seq_len + -seq_len % TILE, device=device, dtype=torch.int32)
    distance = query_positions[:, None] - key_positions.view(1, -1, 1, TILE)
    mask = torch.zeros_like(distance, dtype=torch.float16).masked_fill_(distance < 0, -torch.inf)
    if window:
        mask.masked_fill_(distance >= window, _BEFORE_WINDOW)
    return torch_npu.npu_format_cast(mask, NZ)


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
        for run in call.requests.runs(len(call.query), max_batched_query_len(call)):
            (self._decode if run.is_short else self._prefill)(call, run)

    def _decode(self, call: AttentionCall, run: RequestRun) -> None:
        seq_lens = self.launcher.lengths_on_device(call.seq_lens[run.requests], call.query.device)
        self._issue(torch_npu._npu_paged_attention, call, run, context_lens=seq_lens)

    def _prefill(self, call: AttentionCall, run: RequestRun) -> None:
        for start in range(run.tokens.start, run.tokens.stop, _MAX_QUERY_LEN):
            stop, device = min(start + _MAX_QUERY_LEN, run.tokens.stop), call.query.device
            seq_lens = call.seq_lens[run.requests] - (run.tokens.stop - stop)
            self._issue(
                torch_npu._npu_paged_attention_splitfuse,
                call,
                run._replace(tokens=slice(start, stop)),
                context_lens=seq_lens.to(device),
                seq_len=seq_lens.new_tensor([stop - start]),
                mask=_mask(stop - start, int(seq_lens), call.window, device),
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
