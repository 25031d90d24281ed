"""Kimi's two kinds of attention: Kimi Delta Attention (KDA), and MLA without RoPE."""

from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from vllm_piton import ops
from vllm_piton.attention_metadata.ssm import SSMMetadata
from vllm_piton.kv_cache.spec import ConvChannels
from vllm_piton.plugin.attention.ssm import causal_conv1d, l2_normalized, register_state, ssm_scan


def _load_shard(parameter: nn.Parameter, tensor: Tensor, part: int = 0, num_parts: int = 1) -> None:
    """Copy this TP rank's rows of `tensor` into one of a parameter's equal parts."""
    target, size = parameter.data.chunk(num_parts)[part], get_tensor_model_parallel_world_size()
    target.copy_(tensor.reshape(size, *target.shape)[get_tensor_model_parallel_rank()])


def _sharded_parameter(*shape: int, num_parts: int = 1) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
    vars(parameter)["weight_loader"] = partial(_load_shard, num_parts=num_parts)
    return parameter


class _QKVConv(nn.Module):
    """The weights of the causal convolutions of Q, K and V, one after the other."""

    bias = None

    def __init__(self, num_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = _sharded_parameter(3 * num_channels, 1, kernel_size, num_parts=3)


class KDAConfig(NamedTuple):
    """The sizes and the gates of a model's KDA layers, over all TP ranks."""

    num_heads: int
    head_size: int
    conv_kernel_size: int
    # With a lower bound, the log of the decay is a sigmoid and not a softplus.
    min_log_decay: float | None = None
    has_full_rank_gate: bool = False


class DeltaAttention(nn.Module):
    """KDA: a gated delta net whose state decays at a separate rate for each key channel."""

    def __init__(self, config: VllmConfig, hf_config: Any, kda: KDAConfig, prefix: str) -> None:
        super().__init__()
        self.prefix, self._config, self._head_size = prefix, config, kda.head_size
        self._min_log_decay, self._has_full_rank_gate = kda.min_log_decay, kda.has_full_rank_gate
        hidden_size, kernel_size = hf_config.hidden_size, kda.conv_kernel_size
        size = kda.num_heads * self._head_size
        num_heads = kda.num_heads // get_tensor_model_parallel_world_size()
        channels = ConvChannels(num_heads * self._head_size, num_heads)

        def linear(cls: Any, name: str, *sizes: Any) -> None:
            setattr(self, name, cls(*sizes, False, prefix=f"{prefix}.{name}", return_bias=False))

        linear(MergedColumnParallelLinear, "qkv_proj", hidden_size, [size] * 3)
        linear(ColumnParallelLinear, "b_proj", hidden_size, kda.num_heads)
        linear(ReplicatedLinear, "f_a_proj", hidden_size, self._head_size)
        linear(ColumnParallelLinear, "f_b_proj", self._head_size, size)
        if self._has_full_rank_gate:
            linear(ColumnParallelLinear, "g_proj", hidden_size, size)
        else:
            linear(ReplicatedLinear, "g_a_proj", hidden_size, self._head_size)
            linear(ColumnParallelLinear, "g_b_proj", self._head_size, size)
        linear(RowParallelLinear, "o_proj", size, hidden_size)
        self.conv1d = _QKVConv(channels.num_channels, kernel_size)
        self.A_log, self.dt_bias = map(_sharded_parameter, (num_heads, channels.num_channels))
        self.o_norm = RMSNorm(self._head_size, hf_config.rms_norm_eps)
        self.state = register_state(
            self, num_heads, self._head_size**2, kernel_size, *[channels] * 3
        )

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        """Return the dtypes of the `conv_state` and the `ssm_state`."""
        cache = self._config.cache_config
        return MambaStateDtypeCalculator.gated_delta_net_state_dtype(
            self._config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        )

    def forward(self: Any, positions: Tensor, x: Tensor) -> Tensor:
        """Map `x` [num_tokens, hidden_size] to the layer's output of the same shape."""
        qkv, beta, dt = self.qkv_proj(x), self.b_proj(x), self.f_b_proj(self.f_a_proj(x))
        gate = self.g_proj(x) if self._has_full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        out = self._mix(qkv, beta, dt) if self.state.cache else self._by_head(gate)
        return self.o_proj(self.o_norm(out).flatten(1) * ops.activation(gate, "sigmoid"))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._head_size))

    def _mix(self, *projections: Tensor) -> Tensor:
        metadata: SSMMetadata = self.state.metadata
        qkv, beta, dt = map(metadata.order.gather, projections)
        mixed = causal_conv1d(self.state, qkv, self.conv1d, "silu")
        query, key, value = map(self._by_head, mixed.chunk(3, dim=1))
        dt, rates = dt + self.dt_bias, self.A_log.exp().repeat_interleave(self._head_size)
        if self._min_log_decay is None:
            log_decay = ops.activation(dt, "softplus") * -rates
        else:
            log_decay = ops.activation(dt * rates, "sigmoid") * self._min_log_decay
        heads = l2_normalized(query), l2_normalized(key), value
        gates = self._by_head(log_decay), ops.activation(beta, "sigmoid")
        out = ssm_scan(self.state, heads, *gates, self._head_size**-0.5, delta_rule=True)
        return metadata.order.select_local(out)


class LatentAttention(nn.Module):
    """MLA whose keys have no position. Kimi K3 adds a low-rank query and an output gate."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        hidden_size, num_heads = hf_config.hidden_size, hf_config.num_attention_heads
        nope_size, rope_size = hf_config.qk_nope_head_dim, hf_config.qk_rope_head_dim
        value_size, epsilon = hf_config.v_head_dim, hf_config.rms_norm_eps
        q_rank, kv_rank = hf_config.q_lora_rank, hf_config.kv_lora_rank
        query_size = num_heads * (nope_size + rope_size)

        def linear(cls: Any, name: str, *sizes: Any, **options: Any) -> None:
            setattr(self, name, cls(*sizes, bias=False, prefix=f"{prefix}.{name}", **options))

        if q_rank:
            sizes = [q_rank, kv_rank + rope_size]
            linear(
                MergedColumnParallelLinear, "fused_qkv_a_proj", hidden_size, sizes, disable_tp=True
            )
            linear(ColumnParallelLinear, "q_b_proj", q_rank, query_size)
            self.q_a_layernorm = RMSNorm(q_rank, epsilon)
        else:
            linear(ReplicatedLinear, "kv_a_proj_with_mqa", hidden_size, kv_rank + rope_size)
            linear(ColumnParallelLinear, "q_proj", hidden_size, query_size)
        self.kv_a_layernorm = RMSNorm(kv_rank, epsilon)
        linear(ColumnParallelLinear, "kv_b_proj", kv_rank, num_heads * (nope_size + value_size))
        linear(RowParallelLinear, "o_proj", num_heads * value_size, hidden_size)
        if hf_config.mla_use_output_gate:
            linear(ColumnParallelLinear, "g_proj", hidden_size, num_heads * value_size)

        modules: dict[str, Any] = {x.name: getattr(self, x.name, None) for x in fields(MLAModules)}
        modules["is_sparse"] = False
        self.mla_attn = MultiHeadLatentAttentionWrapper(
            hidden_size,
            num_heads // get_tensor_model_parallel_world_size(),
            (nope_size + rope_size) ** -0.5,
            nope_size,
            rope_size,
            value_size,
            q_rank,
            kv_rank,
            MLAModules(**modules),
            config.cache_config,
            prefix=prefix,
        )

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        """Map `x` [num_tokens, hidden_size] to the layer's output of the same shape."""
        return self.mla_attn(positions, x)
