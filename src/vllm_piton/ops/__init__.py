"""The operators. Each is defined by a plain torch reference, for which a device has a kernel."""

from functools import partial
from typing import Any

from vllm_piton.ops.activation import activation, gated_activation
from vllm_piton.ops.attention import (
    dense_attention,
    layer_written,
    merge_attention,
    paged_attention,
    rotary_write_cache,
    write_cache,
)
from vllm_piton.ops.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    combine,
    dispatch,
    pass_on,
    process_group,
    reduce_scatter,
    send_round,
    start_passing,
)
from vllm_piton.ops.debug import device_print
from vllm_piton.ops.dsa import choose_keys, compress, sparse_attention, write_rows
from vllm_piton.ops.fused import linear_all_reduce, spread_experts
from vllm_piton.ops.hyper_connections import enter_streams, leave_streams
from vllm_piton.ops.linear import (
    GATE_MULTIPLE,
    RANK_MULTIPLE,
    add_low_rank,
    embedding,
    gated_linear,
    linear,
    linear_by_head,
)
from vllm_piton.ops.mla import cheaper_expanded_from, latent_attention
from vllm_piton.ops.moe import SCORINGS, assign, experts, route
from vllm_piton.ops.norm import add_rms_norm, layer_norm, rms_norm
from vllm_piton.ops.operator import Kernels, Operator, current_kernels, use_kernels
from vllm_piton.ops.rotary import rotary
from vllm_piton.ops.sampling import NO_TOKEN, penalize, sample, token_weights
from vllm_piton.ops.ssm import convolve, recur

__all__ = [
    "COLLECTIVES",
    "GATE_MULTIPLE",
    "NO_TOKEN",
    "RANK_MULTIPLE",
    "SCORINGS",
    "Kernels",
    "Operator",
    "activation",
    "add_low_rank",
    "add_rms_norm",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "alone",
    "assign",
    "broadcast",
    "cheaper_expanded_from",
    "choose_keys",
    "combine",
    "compress",
    "convolve",
    "current_kernels",
    "dense_attention",
    "device_print",
    "dispatch",
    "embedding",
    "enter_streams",
    "experts",
    "gated_activation",
    "gated_linear",
    "latent_attention",
    "layer_norm",
    "layer_written",
    "leave_streams",
    "linear",
    "linear_all_reduce",
    "linear_by_head",
    "merge_attention",
    "paged_attention",
    "pass_on",
    "penalize",
    "process_group",
    "recur",
    "reduce_scatter",
    "rms_norm",
    "rotary",
    "rotary_write_cache",
    "route",
    "sample",
    "send_round",
    "sparse_attention",
    "spread_experts",
    "start_passing",
    "token_weights",
    "use_kernels",
    "write_cache",
    "write_rows",
]

COLLECTIVES: tuple[Operator[..., Any], ...] = (
    *(all_gather, all_reduce, all_to_all, broadcast, combine, dispatch, reduce_scatter),
    *(pass_on, start_passing, linear_all_reduce, spread_experts),
)


def _zeros(operator: Operator[..., Any], *args: Any) -> Any:
    return None if (result := operator.shape(*args)) is None else result.zero_()


def alone(kernels: Kernels) -> Kernels:
    """With collectives that give zeros, for measuring and tracing without the other ranks."""
    own = (each for each in COLLECTIVES if each.name in kernels or not each.composed)
    return {**kernels, **{each.name: partial(_zeros, each) for each in own}}
