"""MoE on Ascend: routing, and experts that sort the tokens, run grouped GEMMs and unpermute."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton import ops
from vllm_piton.devices.ascend.chips import NZ, TILE, Chip
from vllm_piton.devices.ascend.elementwise import activation, gated_activation
from vllm_piton.devices.ascend.gemm import COUNTS, CUMULATIVE_COUNTS, SortedTokens, grouped_gemm
from vllm_piton.devices.ascend.weight_formats import AscendFormat
from vllm_piton.devices.ascend.weights import AscendWeight

_MAX_FUSED_GATE_UP_SIZE = 10240
# A step's tokens go through the experts in chunks whose sorted rows have this many elements. That
# is 1 GiB of results, and 9,362 tokens of DeepSeek V3: enough to pay for reading the weights again.
_MAX_SORTED_ELEMENTS = 512 << 20
# Values of `npu_moe_init_routing_v2`'s `quant_mode`.
_UNQUANTIZED, _PER_TOKEN = -1, 1


def _has_fused_gating(chip: Chip, num_experts: int, num_groups: int) -> bool:
    group_size = num_experts // num_groups
    return (
        chip.has("npu_moe_gating_top_k")
        and group_size > 2
        and (group_size + -group_size % 32) * num_groups <= 2048
    )


def _grouped_topk(
    scores: Tensor, top_k: int, num_groups: int, topk_groups: int, per_group: int
) -> Tensor:
    """Return the ids [num_tokens, top_k] of the best experts within the best groups."""
    if num_groups > topk_groups:
        scores = scores.unflatten(1, (num_groups, -1))
        group_scores = scores.topk(min(per_group, scores.shape[-1])).values.sum(-1)
        group_mask = torch.full_like(group_scores, -torch.inf).scatter(
            1, group_scores.topk(topk_groups).indices, 0
        )
        scores = (scores + group_mask[..., None]).flatten(1)
    return scores.topk(top_k).indices


def moe_route(
    chip: Chip,
    logits: Tensor,
    correction_bias: Tensor | None,
    top_k: int,
    num_groups: int,
    topk_groups: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    fixed_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """MoE routing, as `ops.moe_route`: return topk_weights and topk_ids [num_tokens, top_k]."""
    logits, bias = logits.float(), None if correction_bias is None else correction_bias.float()
    topk_ids, sigmoid = fixed_ids, scoring == "sigmoid"
    if (
        topk_ids is None
        and scoring != "sqrtsoftplus"
        and _has_fused_gating(chip, logits.shape[1], num_groups)
    ):
        topk_weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            top_k,
            bias=bias,
            k_group=topk_groups,
            group_count=num_groups,
            group_select_mode=int(bias is not None),
            norm_type=int(sigmoid),
            routed_scaling_factor=scale,
        )
        # The vendor's operator renormalizes sigmoid scores, and no others.
        if sigmoid == renormalize:
            return topk_weights, topk_ids
    scores = ops.SCORINGS[scoring](logits)
    if topk_ids is None:
        priorities, per_group = (scores, 1) if bias is None else (scores + bias, 2)
        topk_ids = _grouped_topk(priorities, top_k, num_groups, topk_groups, per_group)
    topk_weights = scores.gather(1, topk_ids.long())
    if renormalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    return topk_weights * scale, topk_ids.to(torch.int32, copy=True)


def _gated(chip: Chip, gate_up: Tensor, act_fn: str, limit: float, up_constant: float) -> Tensor:
    if not (limit or up_constant or act_fn.endswith(ops.UNGATED)):
        return gated_activation(chip, gate_up, act_fn)
    return ops.expert_activation(gate_up, act_fn, limit, up_constant, activation)


def count_load(load: Tensor, topk_ids: Tensor, counts: Tensor) -> None:
    """Add the float32 `counts` to the `load` of `topk_ids`. Integers would go to the AICPU."""
    load += counts.new_zeros(len(load)).index_add_(0, topk_ids.flatten(), counts.flatten()).int()


def map_experts(
    topk_ids: Tensor, table: Tensor, replica_keys: Tensor | None, load: Tensor | None
) -> Tensor:
    """Run `ops.map_experts`: map expert ids through `table`, and count the `load` for EPLB."""
    unknown = topk_ids < 0 if replica_keys is None else (topk_ids < 0) | (replica_keys < 0)
    experts = topk_ids.clamp(min=0)
    if load is not None:
        count_load(load, experts, (~unknown).float())
    if replica_keys is not None and table.shape[1] > 1:
        experts = experts * table.shape[1] + replica_keys.int() % table.shape[1]
    else:
        table = table[:, 0]
    return (
        table.flatten()
        .index_select(0, experts.flatten())
        .view(topk_ids.shape)
        .masked_fill_(unknown, -1)
    )


class _ExpertLoRA(NamedTuple):
    """The LoRA matrices of `ops.moe_experts_with_lora`, and the adapter of each sorted row."""

    gate_up_a: Tensor
    gate_up_b: Tensor
    down_a: Tensor
    down_b: Tensor
    adapters: Tensor  # [num_rows, 1]


def _add_lora(
    base: Tensor, tokens: SortedTokens, lora_a: Tensor, lora_b: Tensor, adapters: Tensor
) -> Tensor:
    """Multiply every row by every adapter's matrices, and keep the products with its own."""

    def gemm(x: Tensor, stack: Tensor) -> Tensor:
        # One chip's GEMM needs whole tiles of columns.
        n = stack.shape[2]
        padded = functional.pad(stack, (0, -n % TILE)) if n % TILE else stack
        return grouped_gemm(tokens._replace(x=x), AscendWeight(AscendFormat.FLOAT, padded))[:, :n]

    num_experts, rank = len(tokens.group_list), lora_b.shape[1]
    for adapter, (a, b) in enumerate(
        zip(lora_a.split(num_experts), lora_b.split(num_experts), strict=True)
    ):
        shrunk = gemm(tokens.x, a.mT).masked_fill(adapters != adapter, 0).split(rank, dim=1)
        slices = zip(shrunk, b.chunk(len(shrunk), dim=2), strict=True)
        base = base + torch.cat([gemm(x, stack.contiguous()) for x, stack in slices], dim=1)
    return base


class ExpertWeights(NamedTuple):
    """The arguments of `ops.moe_experts` that describe the experts."""

    gate_up: AscendWeight
    gate_up_bias: Tensor | None
    down: AscendWeight
    down_bias: Tensor | None
    num_experts: int
    intermediate_size: int
    act_fn: str
    limit: float
    up_constant: float

    @property
    def quantizes_per_token(self) -> bool:
        """True if both GEMMs quantize their inputs to int8 with a dynamic scale for each token."""
        return {self.gate_up.format, self.down.format} <= {
            AscendFormat.W8A8_DYNAMIC,
            AscendFormat.W4A8,
        }

    def forward(self, chip: Chip, tokens: SortedTokens, lora: _ExpertLoRA | None = None) -> Tensor:
        """Run each sorted row through its expert's MLP, and return [num_rows, hidden_size]."""
        if tokens.scales is not None and self._has_fused_gate(chip):
            hidden, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                tokens.x,
                [self.gate_up.data],
                [self.gate_up.swiglu_scales],
                tokens.scales,
                tokens.group_list,
                group_list_type=tokens.group_list_type,
            )
        else:
            gate_up = _projected(tokens, self.gate_up, self.gate_up_bias)
            if lora:
                gate_up = _add_lora(gate_up, tokens, lora.gate_up_a, lora.gate_up_b, lora.adapters)
            hidden, scales = self.activation(chip, gate_up), None
        down_input = tokens._replace(x=hidden[:, : self.intermediate_size], scales=scales)
        out = _projected(down_input, self.down, self.down_bias)
        return _add_lora(out, down_input, lora.down_a, lora.down_b, lora.adapters) if lora else out

    def activation(self, chip: Chip, gate_up: Tensor) -> Tensor:
        """Apply the experts' activation to the result of their first GEMM."""
        return _gated(chip, gate_up, self.act_fn, self.limit, self.up_constant)

    def _has_fused_gate(self, chip: Chip) -> bool:
        return (
            chip.has("npu_grouped_matmul_swiglu_quant_v2")
            and self.gate_up.format == AscendFormat.W8A8_DYNAMIC
            and (self.act_fn, self.limit, self.up_constant, self.gate_up_bias)
            == ("silu", 0, 0, None)
            and self.gate_up.data.shape[-1] <= _MAX_FUSED_GATE_UP_SIZE
            and torch_npu.get_npu_format(self.gate_up.data) == NZ
        )


def _projected(tokens: SortedTokens, weight: AscendWeight, bias: Tensor | None) -> Tensor:
    product = grouped_gemm(tokens, weight)
    if bias is None:
        return product
    return (product + bias.index_select(0, tokens.expert_ids())).to(tokens.dtype)


def _unpermute_and_sum(
    chip: Chip, results: Tensor, row_indices: Tensor, topk_weights: Tensor
) -> Tensor:
    """Unpermute the experts' results, and return each token's sum weighted by `topk_weights`."""
    if chip.has("npu_moe_token_unpermute"):
        return torch_npu.npu_moe_token_unpermute(
            results, row_indices, topk_weights.to(results.dtype)
        )
    by_token = results.index_select(0, row_indices).view(*topk_weights.shape, -1)
    return (by_token * topk_weights[..., None]).sum(1).to(results.dtype)


def moe_experts(
    chip: Chip, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any
) -> Tensor:
    """Run `ops.moe_experts` on x [num_tokens, hidden_size]. `rest` is an `ExpertWeights`."""
    experts = ExpertWeights(*rest)
    chunk_size = max(1, _MAX_SORTED_ELEMENTS // (topk_ids.shape[1] * x.shape[1]))
    if len(x) <= chunk_size:
        return _run_experts(chip, experts, x, topk_weights, topk_ids)
    out, num_chunks = (
        torch.empty_like(x, memory_format=torch.contiguous_format),
        -(-len(x) // chunk_size),
    )
    chunks = (tensor.chunk(num_chunks) for tensor in (out, x, topk_weights, topk_ids))
    for out_chunk, *inputs in zip(*chunks, strict=True):
        out_chunk.copy_(_run_experts(chip, experts, *inputs))
    return out


def moe_experts_with_lora(
    chip: Chip, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any
) -> Tensor:
    """Run `ops.moe_experts_with_lora`, with shapes that do not depend on the step."""
    *experts, gate_up_a, gate_up_b, down_a, down_b, _, lora_indices = rest
    adapters = lora_indices.float()[:, None].expand(topk_ids.shape).reshape(-1, 1)
    lora = _ExpertLoRA(gate_up_a, gate_up_b, down_a, down_b, adapters)
    return _run_experts(chip, ExpertWeights(*experts), x, topk_weights, topk_ids, lora)


def _run_experts(
    chip: Chip,
    experts: ExpertWeights,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    lora: _ExpertLoRA | None = None,
) -> Tensor:
    # LoRA's GEMMs need the tokens unquantized.
    quantizes = experts.quantizes_per_token and not lora
    absent = topk_ids < 0
    # The id -1 becomes an extra expert beyond the groups. On a chip whose groups must cover every
    # row, it becomes the last expert.
    num_groups = experts.num_experts + chip.partial_groups
    topk_weights, topk_ids = (
        topk_weights.masked_fill(absent, 0),
        topk_ids.masked_fill(absent, num_groups - 1),
    )
    # The documentation lists cumulative counts for every chip, but most chips' kernels refuse them.
    group_list_type = CUMULATIVE_COUNTS if chip.routes_cumulatively else COUNTS
    # Each token is quantized once, before it is copied to its experts.
    sorted_x, row_indices, group_list, scales = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        topk_ids,
        active_num=topk_ids.numel(),
        expert_num=num_groups,
        expert_tokens_num_type=group_list_type,
        expert_tokens_num_flag=True,
        active_expert_range=[0, experts.num_experts],
        quant_mode=_PER_TOKEN if quantizes else _UNQUANTIZED,
    )

    @cache
    def expert_ids() -> Tensor:
        # Sort as floats, on the vector cores. Integers would go to the chip's slow CPU.
        return topk_ids.flatten().float().sort().values.clamp(max=experts.num_experts - 1).int()

    scales = scales if quantizes else None
    tokens = SortedTokens(sorted_x, group_list.long(), group_list_type, expert_ids, x.dtype, scales)
    if lora:
        # The pairs that no expert takes sort last, as their rows do.
        order = row_indices.float().masked_fill(absent.flatten(), len(row_indices)).sort().indices
        lora = lora._replace(adapters=lora.adapters.index_select(0, order))
    results = experts.forward(chip, tokens, lora)
    if chip.partial_groups:
        # Rows beyond the groups are uninitialized, and a weight of 0 would not cancel a NaN.
        results[-1].masked_fill_(absent.any(), 0)
        row_indices.masked_fill_(absent.flatten(), len(results) - 1)
    return _unpermute_and_sum(chip, results, row_indices, topk_weights)
