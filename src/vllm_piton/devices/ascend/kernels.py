"""The table of Ascend kernels by operator, and the limits on capturing attention in NPU graphs."""

from functools import partial
from typing import Any, NamedTuple

import torch_npu
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.ascend import (
    attention,
    block_sparse,
    dsa,
    elementwise,
    encoder_attention,
    expert_parallel,
    fused_ops,
    gemm,
    hccl,
    hyper_connections,
    merge_attention,
    mla,
    moe,
    nz_attention,
    sampling,
    ssm,
    write_kv_cache,
)
from vllm_piton.devices.ascend.attention import AttentionCall
from vllm_piton.devices.ascend.attention_runs import BlockLimit, RequestBatch
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher
from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.ascend.mla import MLACall
from vllm_piton.devices.ascend.weights import AscendWeight
from vllm_piton.devices.ring import Ring

ATTENTION_OPS = ops.paged_attention.overload, ops.mla_attention.overload
# The operators whose vendor calls depend on how a step's tokens divide into requests.
PER_REQUEST_OPS = *ATTENTION_OPS, ops.dense_attention.overload, ops.ssm_scan.overload


class CaptureLimits(NamedTuple):
    """Which steps an NPU graph of one operator call is valid for.

    No request may have more than `max_query_len` query tokens. With a `block_limit`, the requests
    together must also stay within that limit.
    """

    requests: RequestBatch
    max_query_len: int
    why_not_capturable: str | None
    block_limit: BlockLimit | None = None


def capture_limits(chip: Chip, op: Any, args: Any) -> CaptureLimits:
    """Return the limits on capturing a call of `op`, which is one of PER_REQUEST_OPS."""
    if op is ops.ssm_scan.overload:
        return CaptureLimits(RequestBatch.without_cache(args[6]), 1, None)
    if op is ops.dense_attention.overload:
        padded_size = encoder_attention.padded_head_size(
            chip, dense_call := encoder_attention.DenseCall(*args)
        )
        why = None if padded_size else "each request is a call of its own"
        return CaptureLimits(
            RequestBatch.without_cache(dense_call.query_start_loc), attention.ANY_QUERY_LEN, why
        )
    if op is ops.mla_attention.overload:
        mla_call = MLACall(*args)
        reason = _as_reference(mla.why_unfused(mla_call))
        return CaptureLimits(mla_call.requests, mla.max_absorbed_query_len(mla_call), reason)
    call = AttentionCall(*args)
    if chip.has_fused_attention:
        reason = _as_reference(attention.why_unfused(call))
        return CaptureLimits(
            call.requests,
            attention.max_batched_query_len(call),
            reason,
            attention.block_limit(call),
        )
    max_query_len = nz_attention.max_batched_query_len(call)
    return CaptureLimits(
        call.requests,
        max_query_len,
        None if max_query_len else "a window needs a new mask at each step",
    )


def _as_reference(reason: str | None) -> str | None:
    return reason and f"it runs as its reference, since {reason}"


def make_kernels(
    chip: Chip, mc2: Mc2 | None, mask: Tensor, ring: Ring, launcher: AttentionLauncher
) -> ops.Kernels:
    """Return the chip's kernels by operator name. `launcher` issues the attention calls."""
    per_step, sampler = launcher.copies.per_step, sampling.AscendSampling(chip, launcher.copies)

    def paged_attention(*args: Any) -> None:
        call = AttentionCall(*args)
        if not chip.has_fused_attention:
            nz_attention.NzAttention(chip, launcher)(call)
        elif attention.why_unfused(call):
            ops.paged_attention.reference(*call)
        else:
            attention.FusedAttention(launcher, mask)(call)

    def mla_attention(*args: Any) -> None:
        call = MLACall(*args)
        if write_kv_cache.has_split_rope(call.key_cache, call.value_cache):
            call = call._replace(query_rope=write_kv_cache.split_pairs(call.query_rope))
        if mla.why_unfused(call):
            key_up, value_up = (
                ops.unpacked_weight(w.data.mT) for w in (call.key_up, call.value_up)
            )
            ops.mla_attention.reference(*call._replace(key_up=key_up, value_up=value_up))
        elif (out := mla.MLAAttention(launcher, mask)(call)) is not call.out:
            call.out.copy_(out)

    def mla_after_prologue(*args: Any) -> Tensor:
        return mla.MLAAttention(launcher, mask)(MLACall.after_prologue(*args))

    def gated_linear(
        x: Tensor, weight: AscendWeight, bias: Tensor | None, out_features: int, act_fn: str
    ) -> Tensor:
        gate_up = gemm.linear(chip, x, weight, bias, out_features, x.dtype)
        return elementwise.gated_activation(chip, gate_up, act_fn)

    def rope_write_kv_cache(*args: Any) -> Tensor:
        query, key = elementwise.rotary(chip, *args[:5])
        write_kv_cache.write_kv_cache(chip, per_step, key, *args[5:])
        return query

    def device_print(label: str, x: Tensor) -> None:
        torch_npu.print_npugraph_tensor(x, tensor_name=label)

    kernels: dict[ops.Operator[..., Any], Any] = {
        # The unfused collectives' references call torch.distributed, and so HCCL.
        **{op: op.reference for op in ops.COLLECTIVES},
        ops.start_ring_shift: ring.start_ring_shift,
        ops.ring_shift: ring.ring_shift,
        ops.linear_all_reduce: partial(hccl.linear_all_reduce, chip),
        ops.moe_all_to_all: partial(expert_parallel.moe_all_to_all, chip, mc2, per_step),
        ops.moe_all_gather: partial(expert_parallel.moe_all_gather, chip, per_step),
        ops.map_experts: moe.map_experts,
        ops.linear: partial(gemm.linear, chip),
        ops.gated_linear: gated_linear,
        ops.embedding: gemm.embedding,
        ops.moe_route: partial(moe.moe_route, chip),
        ops.moe_experts: partial(moe.moe_experts, chip),
        ops.moe_experts_with_lora: partial(moe.moe_experts_with_lora, chip),
        ops.rms_norm: elementwise.rms_norm,
        ops.add_rms_norm: elementwise.add_rms_norm,
        ops.layer_norm: elementwise.layer_norm,
        ops.activation: elementwise.activation,
        ops.gated_activation: partial(elementwise.gated_activation, chip),
        ops.rotary: partial(elementwise.rotary, chip),
        ops.write_kv_cache: partial(write_kv_cache.write_kv_cache, chip, per_step),
        ops.rope_write_kv_cache: rope_write_kv_cache,
        ops.paged_attention: paged_attention,
        ops.mla_attention: mla_attention,
        fused_ops.mla_after_prologue: mla_after_prologue,
        ops.dense_attention: lambda *x: encoder_attention.dense_attention(
            chip, launcher, mask, encoder_attention.DenseCall(*x)
        ),
        ops.write_dsa_cache: partial(dsa.write_dsa_cache, per_step),
        ops.indexer_topk: partial(dsa.indexer_topk, chip, per_step),
        ops.expand_pools: partial(dsa.expand_pools, per_step),
        ops.dsa_attention: lambda *x: dsa.dsa_attention(chip, per_step, dsa.DSACall(*x)),
        ops.compress_kv: dsa.compress_kv,
        ops.block_topk: partial(block_sparse.block_topk, chip, per_step),
        ops.block_sparse_attention: lambda *x: block_sparse.block_sparse_attention(
            chip, launcher, block_sparse.BlockSparseCall(*x)
        ),
        ops.causal_conv1d: partial(ssm.causal_conv1d, per_step),
        ops.ssm_scan: partial(ssm.ssm_scan, chip, per_step),
        ops.hyper_connection_pre: partial(hyper_connections.hyper_connection_pre, chip),
        ops.hyper_connection_post: partial(hyper_connections.hyper_connection_post, chip),
        ops.linear_by_head: gemm.linear_by_head,
        ops.apply_lora: gemm.apply_lora,
        ops.merge_attention: merge_attention.merge_attention,
        ops.bias_logits: sampler.bias_logits,
        ops.restrict_logits: sampler.restrict_logits,
        ops.penalize: sampler.penalize,
        ops.sample: sampler.sample,
        ops.processed_logits: sampler.processed_logits,
        ops.layer_written: ops.layer_written.reference,
        ops.device_print: device_print,
    }
    return {operator.name: kernel for operator, kernel in kernels.items()}
