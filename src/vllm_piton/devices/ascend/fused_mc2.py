"""Fused MC2: the MoE dispatch fused with the first grouped GEMM, and the second with the combine.

The two operators take their token counts from the host. So a layer waits for the NPU once, and only
steps that are too large for a fixed-shape graph use them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import ND, Chip
from vllm_piton.devices.ascend.gemm import COUNTS
from vllm_piton.devices.ascend.hccl import communicator_of
from vllm_piton.devices.ascend.moe import ExpertWeights
from vllm_piton.devices.ascend.weight_formats import AscendFormat

# What one rank may send in one call, by the operators' documentation.
_MIN_BYTES, _MAX_BYTES = 2 << 20, 100 << 20
# A step is cut into chunks in which a rank that gets this many times its share stays in that range.
_MAX_IMBALANCE = 2


def takes(weights: Sequence[ops.PackedWeight]) -> bool:
    """Return whether the operators take these stacks of experts: floats in the ND layout."""
    return all(
        x.format == AscendFormat.FLOAT and torch_npu.get_npu_format(x.data) == ND for x in weights
    )


class FusedMc2(NamedTuple):
    """One MoE layer's experts on all EP ranks, which are ordered by DP rank and then by TP rank."""

    chip: Chip
    experts: ExpertWeights
    ep_group: str
    dp_size: int
    dp_group: str

    def __call__(
        self, x: Tensor, topk_weights: Tensor, physical_ids: Tensor, max_num_tokens: int
    ) -> Tensor | None:
        """Return the result for this TP rank's share of `x`, and zeros for the other tokens.

        `physical_ids` are -1 for padding, and `max_num_tokens` is the most of any DP rank. All
        ranks return None if one of them would send too little or too much.
        """
        if self.experts.gate_up_bias is not None or self.experts.down_bias is not None:
            return None
        group, row_bytes = ops.process_group(self.ep_group), x.shape[1] * x.itemsize
        tp_size, num_local = group.size() // self.dp_size, self.experts.num_experts
        mean_bytes = max_num_tokens * physical_ids.shape[1] * row_bytes // tp_size
        num_chunks = -(-_MAX_IMBALANCE * mean_bytes // _MAX_BYTES)
        # counts[sender, chunk, receiver, local expert]
        counts = self._all_counts(physical_ids, tp_size * num_chunks, group.size() * num_local)
        counts = counts.view(group.size(), num_chunks, group.size(), num_local)
        traffic = row_bytes * torch.stack((counts.sum((2, 3)), counts.sum((0, 3)).T))
        if not _MIN_BYTES <= int(traffic.min()) <= int(traffic.max()) <= _MAX_BYTES:
            return None

        out, rank = torch.zeros_like(x, memory_format=torch.contiguous_format), group.rank()
        parts = (t.tensor_split(tp_size * num_chunks) for t in (out, x, topk_weights, physical_ids))
        shares = list(zip(*parts, strict=True))[rank % tp_size * num_chunks :]
        for chunk, (out_chunk, *inputs) in enumerate(shares[:num_chunks]):
            sent, received = counts[rank, chunk], counts[:, chunk, rank]
            out_chunk.copy_(
                self._run(sent.flatten().tolist(), received.flatten().tolist(), *inputs)
            )
        return out

    def _all_counts(self, physical_ids: Tensor, num_parts: int, num_experts: int) -> Tensor:
        """Return, on the host, the tokens of each expert in each part of each DP rank's tokens."""
        # Counted in floats: integers would go to the AICPU. Column 0 is for the padding.
        counts = physical_ids.new_zeros(num_parts, 1 + num_experts, dtype=torch.float32)
        for row, ids in zip(counts, (physical_ids + 1).tensor_split(num_parts), strict=True):
            row.index_add_(0, ids.flatten(), row.new_ones(ids.numel()))
        counts = counts[:, 1:].reshape(1, -1)
        if self.dp_size > 1:
            counts = ops.all_gather(counts, self.dp_size, self.dp_group)
        return counts.cpu().long()

    def _run(
        self, sent: list[int], received: list[int], x: Tensor, topk_weights: Tensor, ids: Tensor
    ) -> Tensor:
        group, experts, is_padding = ops.process_group(self.ep_group), self.experts, ids < 0
        peers = communicator_of(group), group.size()
        # Padding becomes an extra expert, whose rows sort last and are not sent.
        sorted_x, row_indices, _, _ = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            ids.masked_fill(is_padding, len(sent)),
            active_num=ids.numel(),
            expert_num=len(sent) + 1,
            expert_tokens_num_type=COUNTS,
            expert_tokens_num_flag=True,
            active_expert_range=[0, len(sent)],
            quant_mode=-1,
        )
        gate_up, _, _ = torch_npu.npu_alltoallv_gmm(
            sorted_x[: sum(sent)], experts.gate_up.data, *peers, sent, received
        )
        hidden = experts.activation(self.chip, gate_up)[:, : experts.intermediate_size]
        results, _ = torch_npu.npu_gmm_alltoallv(
            hidden.contiguous(), experts.down.data, *peers, received, sent
        )
        results = functional.pad(results, (0, 0, 0, ids.numel() - len(results)))
        row_indices = row_indices.masked_fill(is_padding.flatten(), len(results) - 1)
        return torch_npu.npu_moe_token_unpermute(results, row_indices, topk_weights.to(x.dtype))
