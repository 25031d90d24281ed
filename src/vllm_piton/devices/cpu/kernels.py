"""Each operator as calls to the native entries.

A function takes a launcher, which runs or records the calls, then the operator's results, then its
arguments.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vllm_piton import ops
from vllm_piton.devices.cpu._native import Launcher


def _linear(
    launch: Launcher, out: Tensor, x: Tensor, weight: list[Tensor], bias: Tensor | None, *_: object
) -> None:
    launch.linear(out, x, weight, bias, "identity")


def _gated_linear(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: list[Tensor],
    bias: Tensor | None,
    out_features: int,
    kind: str,
) -> None:
    launch.linear(out, x, weight, bias, kind)


def _embedding(
    launch: Launcher, out: Tensor, ids: Tensor, weight: list[Tensor], count: int, *rest: Any
) -> None:
    launch.embedding(out, ids, weight, count, rest[-1])


def _rms_norm(
    launch: Launcher, out: Tensor, x: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    launch.norm(out, None, x, None, weight, None, epsilon, False)


def _add_rms_norm(
    launch: Launcher,
    out: Tensor,
    total: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
) -> None:
    launch.norm(out, total, x, residual, weight, None, epsilon, False)


def _layer_norm(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> None:
    launch.norm(out, None, x, None, weight, bias, epsilon, True)


def _activation(launch: Launcher, out: Tensor, x: Tensor, kind: str) -> None:
    launch.activate(out, x, None, kind)


def _gated_activation(launch: Launcher, out: Tensor, x: Tensor, kind: str) -> None:
    gate, up = x.chunk(2, dim=-1)
    launch.activate(out, gate, up, kind)


def _rotary(
    launch: Launcher, query_out: Tensor, key_out: Tensor, query: Tensor, key: Tensor, *rotation: Any
) -> None:
    launch.rotary(query_out, query, *rotation)
    launch.rotary(key_out, key, *rotation)


def _write_cache(launch: Launcher, key: Tensor, value: Tensor, *target: Any) -> None:
    launch.write_kv_cache(None, None, False, key, value, *target)


def _rotary_write_cache(
    launch: Launcher,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    value: Tensor,
    *target: Any,
) -> None:
    launch.rotary(out, query, positions, cos_sin, interleaved)
    launch.write_kv_cache(positions, cos_sin, interleaved, key, value, *target)


def _merge_attention(
    launch: Launcher, out: Tensor, log_sum_exp: Tensor | None, results: Tensor, sums: Tensor
) -> None:
    launch.merge_attention(out, log_sum_exp, results.view(len(out), -1, out.shape[2]), sums)


def _linear_by_head(launch: Launcher, out: Tensor, x: Tensor, weight: list[Tensor], _: int) -> None:
    launch.linear_by_head(out, x, weight)


def _recur(launch: Launcher, *args: Any) -> None:
    launch.ssm_scan(*args[:-1])


def _by_capsule(entry: Callable[..., None]) -> Callable[..., None]:
    """For entries that run at every step: a tensor's own `__dlpack__` takes seven times as long."""
    return lambda launch, *tensors: entry(launch, *map(to_dlpack, tensors))


LAUNCHES: Mapping[ops.Operator[..., Any], Callable[..., None]] = MappingProxyType(
    {
        ops.linear: _linear,
        ops.gated_linear: _gated_linear,
        ops.linear_by_head: _linear_by_head,
        ops.apply_lora: Launcher.low_rank,
        ops.moe_route: Launcher.route,
        ops.map_experts: Launcher.assign,
        ops.moe_experts: Launcher.experts,
        ops.embedding: _embedding,
        ops.rms_norm: _rms_norm,
        ops.add_rms_norm: _add_rms_norm,
        ops.layer_norm: _layer_norm,
        ops.activation: _activation,
        ops.gated_activation: _gated_activation,
        ops.rotary: _rotary,
        ops.write_kv_cache: _write_cache,
        ops.rope_write_kv_cache: _rotary_write_cache,
        ops.paged_attention: Launcher.attention,
        ops.mla_attention: Launcher.latent_attention,
        ops.dense_attention: Launcher.dense_attention,
        ops.write_dsa_cache: Launcher.write_dsa_cache,
        ops.indexer_topk: Launcher.indexer_topk,
        ops.dsa_attention: Launcher.dsa_attention,
        ops.compress_kv: Launcher.compress,
        ops.causal_conv1d: Launcher.causal_conv1d,
        ops.ssm_scan: _recur,
        ops.hyper_connection_pre: Launcher.hyper_connection_pre,
        ops.hyper_connection_post: Launcher.hyper_connection_post,
        ops.merge_attention: _merge_attention,
        ops.penalize: _by_capsule(Launcher.penalize),
        ops.sample: _by_capsule(Launcher.sample),
    }
)


def run(launch: Callable[..., None], operator: ops.Operator[..., Any], *args: Any) -> Any:
    result = operator.shape(*args)
    results = (result,) if isinstance(result, torch.Tensor) else result or ()
    launch(*results, *args)
    return result


def eager_kernels(launcher: Launcher) -> ops.Kernels:
    return {op.name: partial(run, partial(each, launcher), op) for op, each in LAUNCHES.items()}
