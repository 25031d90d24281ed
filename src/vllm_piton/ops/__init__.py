"""The operators. Each is defined by a plain torch reference, for which a device has a kernel."""

from functools import partial
from typing import Any

from vllm_piton.ops.activation import activation, gated_activation
from vllm_piton.ops.attention import (
    dense_attention,
    layer_written,
    merge_attention,
    paged_attention,
    rope_write_kv_cache,
    write_kv_cache,
)
from vllm_piton.ops.block_sparse import block_sparse_attention, block_topk
from vllm_piton.ops.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    combine,
    dispatch,
    process_group,
    reduce_scatter,
    ring_shift,
    ring_shift_async,
    start_ring_shift,
)
from vllm_piton.ops.debug import device_print
from vllm_piton.ops.dsa import (
    compress_kv,
    dsa_attention,
    expand_pools,
    indexer_topk,
    write_dsa_cache,
)
from vllm_piton.ops.fused import linear_all_reduce, moe_all_gather, moe_all_to_all
from vllm_piton.ops.hyper_connections import hyper_connection_post, hyper_connection_pre
from vllm_piton.ops.linear import (
    GATE_MULTIPLE,
    LORA_RANK_MULTIPLE,
    apply_lora,
    embedding,
    gated_linear,
    linear,
    linear_by_head,
)
from vllm_piton.ops.mla import mla_attention, mla_expand_threshold
from vllm_piton.ops.moe import (
    SCORINGS,
    UNGATED,
    expert_activation,
    map_experts,
    moe_experts,
    moe_experts_with_lora,
    moe_route,
)
from vllm_piton.ops.norm import add_rms_norm, layer_norm, rms_norm
from vllm_piton.ops.operator import Kernels, Operator, current_kernels, use_kernels
from vllm_piton.ops.rotary import rotary
from vllm_piton.ops.sampling import (
    NO_TOKEN,
    bias_logits,
    penalize,
    processed_logits,
    restrict_logits,
    sample,
    unnormalized_probs,
)
from vllm_piton.ops.ssm import causal_conv1d, ssm_scan
from vllm_piton.ops.weight import PackedWeight, flatten_args, rebuild_args, unpacked_weight

__all__ = [
    "COLLECTIVES",
    "GATE_MULTIPLE",
    "LORA_RANK_MULTIPLE",
    "NO_TOKEN",
    "OPERATORS",
    "SCORINGS",
    "UNGATED",
    "Kernels",
    "Operator",
    "PackedWeight",
    "activation",
    "add_rms_norm",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "apply_lora",
    "bias_logits",
    "block_sparse_attention",
    "block_topk",
    "broadcast",
    "causal_conv1d",
    "combine",
    "compress_kv",
    "current_kernels",
    "dense_attention",
    "device_print",
    "dispatch",
    "dsa_attention",
    "embedding",
    "expand_pools",
    "expert_activation",
    "flatten_args",
    "gated_activation",
    "gated_linear",
    "hyper_connection_post",
    "hyper_connection_pre",
    "indexer_topk",
    "layer_norm",
    "layer_written",
    "linear",
    "linear_all_reduce",
    "linear_by_head",
    "map_experts",
    "merge_attention",
    "mla_attention",
    "mla_expand_threshold",
    "moe_all_gather",
    "moe_all_to_all",
    "moe_experts",
    "moe_experts_with_lora",
    "moe_route",
    "paged_attention",
    "penalize",
    "process_group",
    "processed_logits",
    "rebuild_args",
    "reduce_scatter",
    "restrict_logits",
    "ring_shift",
    "ring_shift_async",
    "rms_norm",
    "rope_write_kv_cache",
    "rotary",
    "sample",
    "ssm_scan",
    "start_ring_shift",
    "unnormalized_probs",
    "unpacked_weight",
    "use_kernels",
    "with_dummy_collectives",
    "write_dsa_cache",
    "write_kv_cache",
]

OPERATORS: tuple[Operator[..., Any], ...] = tuple(
    value for value in globals().values() if isinstance(value, Operator)
)
COLLECTIVES: tuple[Operator[..., Any], ...] = (
    *(all_gather, all_reduce, all_to_all, broadcast, combine, dispatch, reduce_scatter),
    *(ring_shift, start_ring_shift, linear_all_reduce, moe_all_gather, moe_all_to_all),
)


def _zeros(operator: Operator[..., Any], *args: Any) -> Any:
    return None if (result := operator.shape(*args)) is None else result.zero_()


def with_dummy_collectives(kernels: Kernels) -> Kernels:
    """Return `kernels` with collectives that give zeros, to profile and trace one rank alone."""
    collectives = (op for op in COLLECTIVES if op.name in kernels or not op.composed)
    # A kernel of `moe_all_gather` communicates through the others, and its memory must be measured.
    dummies = {op.name: partial(_zeros, op) for op in collectives if op is not moe_all_gather}
    return {**kernels, **dummies}
