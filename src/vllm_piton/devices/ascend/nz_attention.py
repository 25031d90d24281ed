"""Attention over an NZ cache, for a chip without the fused operator. It needs the NNAL package."""

from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.attention import AttentionCall
from vllm_piton.devices.ascend.attention_runs import RequestRun
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher
from vllm_piton.devices.ascend.chips import NZ, TILE, Chip

# Bounds the mask, which has an element for each row and each token.
_MOST_ROWS = 512
# Not infinity: a window can mask all of a token's first block, of which that would make NaN.
_BEFORE_WINDOW = -10000.0


def max_batched_query_len(call: AttentionCall) -> int:
    """The operator for requests of one row takes no mask, and so no window."""
    return 0 if call.window else 1


def _mask(rows: int, length: int, window: int, device: torch.device) -> Tensor:
    """For the last rows of a sequence, as [1, tokens / 16, rows, 16] with both sides padded."""
    own = torch.arange(length - rows, length + -rows % TILE, device=device, dtype=torch.int32)
    tokens = torch.arange(length + -length % TILE, device=device, dtype=torch.int32)
    distance = own[:, None] - tokens.view(1, -1, 1, TILE)
    mask = torch.zeros_like(distance, dtype=torch.float16).masked_fill_(distance < 0, -torch.inf)
    if window:
        mask.masked_fill_(distance >= window, _BEFORE_WINDOW)
    return torch_npu.npu_format_cast(mask, NZ)


@dataclass(frozen=True)
class NzAttention:
    chip: Chip
    issuer: AttentionLauncher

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
        lengths = self.issuer.lengths_on_device(call.seq_lens[run.requests], call.query.device)
        self._issue(torch_npu._npu_paged_attention, call, run, context_lens=lengths)

    def _prefill(self, call: AttentionCall, run: RequestRun) -> None:
        for start in range(run.tokens.start, run.tokens.stop, _MOST_ROWS):
            stop, device = min(start + _MOST_ROWS, run.tokens.stop), call.query.device
            lengths = call.seq_lens[run.requests] - (run.tokens.stop - stop)
            self._issue(
                torch_npu._npu_paged_attention_splitfuse,
                call,
                run._replace(tokens=slice(start, stop)),
                context_lens=lengths.to(device),
                seq_len=lengths.new_tensor([stop - start]),
                mask=_mask(stop - start, int(lengths), call.window, device),
            )

    def _issue(self, operator: Any, call: AttentionCall, run: RequestRun, **own: Tensor) -> None:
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
            **own,
        )
        call.out[run.tokens] = out
