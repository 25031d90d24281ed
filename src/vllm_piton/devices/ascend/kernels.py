"""Each operator's Ascend form, and which steps of an attention operator a graph can hold."""

from functools import partial
from typing import Any, NamedTuple

import torch_npu
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.ascend import (
    attention,
    dsa,
    elementwise,
    encoder_attention,
    gemm,
    hccl,
    hyper_connections,
    merge_attention,
    mla,
    moe,
    sampling,
    ssm,
    tiled_attention,
    write_kv_cache,
)
from vllm_piton.devices.ascend.attention import AttentionCall
from vllm_piton.devices.ascend.attention_runs import BlockLimit, Requests
from vllm_piton.devices.ascend.attention_tasks import Issuer
from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.ascend.mla import LatentCall
from vllm_piton.devices.ring import Ring

ATTENTIONS = ops.paged_attention.overload, ops.latent_attention.overload
# Those whose calls depend on how a step falls into requests.
BY_REQUEST = *ATTENTIONS, ops.dense_attention.overload, ops.recur.overload


class Reach(NamedTuple):
    """A graph holds for the steps whose requests all have at most `short_rows` rows.

    With a `block_limit`, they must also stay within it together.
    """

    requests: Requests
    short_rows: int
    why_never: str | None
    block_limit: BlockLimit | None = None


def reach_of(chip: Chip, op: Any, args: Any) -> Reach:
    """`op` is one of BY_REQUEST."""
    if op is ops.recur.overload:
        return Reach(Requests.without_cache(args[6]), 1, None)
    if op is ops.dense_attention.overload:
        shared = encoder_attention.packed_width(chip, whole := encoder_attention.DenseCall(*args))
        why = None if shared else "each request is a call of its own"
        return Reach(Requests.without_cache(whole.query_starts), attention.ANY_ROWS, why)
    if op is ops.latent_attention.overload:
        own = LatentCall(*args)
        # A task's workspace is sized at capture, for requests of one row.
        return Reach(own.requests, 1, _as_reference(mla.why_unfused(own)))
    call = AttentionCall(*args)
    if chip.has_fused_attention:
        reason = _as_reference(attention.why_unfused(call))
        return Reach(call.requests, attention.short_rows(call), reason, attention.block_limit(call))
    rows = tiled_attention.short_rows(call)
    return Reach(call.requests, rows, None if rows else "a window needs a new mask at each step")


def _as_reference(reason: str | None) -> str | None:
    return reason and f"it runs as its reference, since {reason}"


def kernels_of(
    chip: Chip, mc2: Mc2 | None, mask: Tensor, ring: Ring, issuer: Issuer
) -> ops.Kernels:
    def paged_attention(*args: Any) -> None:
        call = AttentionCall(*args)
        if not chip.has_fused_attention:
            tiled_attention.TiledAttention(chip, issuer)(call)
        elif attention.why_unfused(call):
            ops.paged_attention.reference(*call)
        else:
            attention.FusedAttention(issuer, mask)(call)

    def latent_attention(*args: Any) -> None:
        call = LatentCall(*args)
        if mla.why_unfused(call):
            key_up, value_up = [call.key_up[0].mT], [call.value_up[0].mT]
            ops.latent_attention.reference(*call._replace(key_up=key_up, value_up=value_up))
        else:
            mla.LatentAttention(issuer, mask)(call)

    def gated_linear(
        x: Tensor, weight: list[Tensor], bias: Tensor | None, out_features: int, kind: str
    ) -> Tensor:
        both = gemm.linear(chip, x, weight, bias, out_features, x.dtype)
        return elementwise.gated_activation(chip, both, kind)

    def rotary_write_cache(*args: Any) -> Tensor:
        query, key = elementwise.rotary(chip, *args[:5])
        write_kv_cache.write_cache(chip, key, *args[5:])
        return query

    def device_print(label: str, x: Tensor) -> None:
        torch_npu.print_npugraph_tensor(x, tensor_name=label)

    kernels: dict[ops.Operator[..., Any], Any] = {
        # The references of the plain ones are calls to torch.distributed, and so to HCCL.
        **{each: each.reference for each in ops.COLLECTIVES},
        ops.start_passing: ring.start_passing,
        ops.pass_on: ring.pass_on,
        ops.linear_all_reduce: partial(hccl.linear_all_reduce, chip),
        ops.spread_experts: partial(hccl.spread_experts, chip, mc2),
        ops.assign: moe.assign,
        ops.linear: partial(gemm.linear, chip),
        ops.gated_linear: gated_linear,
        ops.embedding: gemm.embedding,
        ops.route: partial(moe.route, chip),
        ops.experts: partial(moe.experts, chip),
        ops.rms_norm: elementwise.rms_norm,
        ops.add_rms_norm: elementwise.add_rms_norm,
        ops.layer_norm: elementwise.layer_norm,
        ops.activation: elementwise.activation,
        ops.gated_activation: partial(elementwise.gated_activation, chip),
        ops.rotary: partial(elementwise.rotary, chip),
        ops.write_cache: partial(write_kv_cache.write_cache, chip),
        ops.rotary_write_cache: rotary_write_cache,
        ops.paged_attention: paged_attention,
        ops.latent_attention: latent_attention,
        ops.dense_attention: lambda *x: encoder_attention.dense_attention(
            chip, issuer, mask, encoder_attention.DenseCall(*x)
        ),
        ops.write_rows: dsa.write_rows,
        ops.choose_keys: partial(dsa.choose_keys, chip),
        ops.sparse_attention: lambda *x: dsa.sparse_attention(chip, dsa.SparseCall(*x)),
        ops.compress: dsa.compress,
        ops.convolve: ssm.convolve,
        ops.recur: partial(ssm.recur, chip),
        ops.enter_streams: partial(hyper_connections.enter_streams, chip),
        ops.leave_streams: partial(hyper_connections.leave_streams, chip),
        ops.linear_by_head: gemm.linear_by_head,
        ops.add_low_rank: gemm.add_low_rank,
        ops.merge_attention: merge_attention.merge_attention,
        ops.penalize: sampling.penalize,
        ops.sample: partial(sampling.sample, chip),
        ops.layer_written: ops.layer_written.reference,
        ops.device_print: device_print,
    }
    return {operator.name: kernel for operator, kernel in kernels.items()}
