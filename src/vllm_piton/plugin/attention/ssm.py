"""SSM and linear attention layers: Qwen's gated delta net, Mamba 2, Bailing and `ShortConv`.

Each class replaces vLLM's class of the same name, and runs on the causal convolution and the scan
of `ops/ssm.py`. Importing this module registers them. Until the KV cache is allocated, a forward
pass only measures memory, and skips both operators.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.linear import bailing_linear_attn

from vllm_piton import ops
from vllm_piton.attention_metadata.ssm import SSMMetadata
from vllm_piton.kv_cache.spec import ConvChannels, SSMStateShape
from vllm_piton.plugin.attention.custom_caches import SSMCache
from vllm_piton.plugin.attention.kv_layer import SSMLayerSpec
from vllm_piton.plugin.compat.model_fixes import mamba2_dt_limits


def register_state(
    layer: Any, num_heads: int, head_state_size: int, kernel_size: int = 1, *channels: ConvChannels
) -> SSMCache:
    """Create the cache for a layer's SSM state. The sizes are this TP rank's."""
    config, dtypes = get_current_vllm_config(), layer.get_state_dtype()
    shape = SSMStateShape(
        num_heads, head_state_size, dtypes[-1], kernel_size - 1, channels, dtypes[0]
    )
    total = num_heads * config.parallel_config.tensor_parallel_size
    return SSMCache(config, layer.prefix, SSMLayerSpec(shape=shape, total_num_kv_heads=total))


def causal_conv1d(state: SSMCache, x: Tensor, conv: Any, activation: str) -> Tensor:
    """Convolve `x` [num_tokens, num_channels], and update the `conv_state`."""
    assert state.cache
    metadata: SSMMetadata = state.metadata
    weight, conv_state = conv.weight[:, 0].T.contiguous(), state.cache.conv_state
    indices = metadata.query_offsets, metadata.src_blocks, metadata.dst_blocks
    activation = "silu" if activation == "swish" else activation
    return ops.causal_conv1d(x, weight, conv.bias, conv_state, *indices, activation)


def ssm_scan(
    state: SSMCache,
    qkv: tuple[Tensor, Tensor, Tensor],
    log_decay: Tensor,
    beta: Tensor | None,
    scale: float = 1.0,
    delta_rule: bool = False,
) -> Tensor:
    """Run the recurrence, and update the `ssm_state`. The gates are [num_tokens, num_heads]."""
    assert state.cache
    metadata: SSMMetadata = state.metadata
    ssm_state, max_decode_len = state.cache.ssm_state, metadata.max_decode_len
    indices = metadata.order.query_start_loc, metadata.src_blocks, metadata.dst_blocks
    out = ops.ssm_scan(
        *qkv, log_decay, beta, ssm_state, *indices, scale, delta_rule, max_decode_len
    )
    state.notify_kv_written()
    return out


def l2_normalized(x: Tensor) -> Tensor:
    """Normalize each head of x [num_tokens, num_heads, head_size], as the delta rule needs."""
    size = x.shape[-1]
    # With this weight and epsilon, an RMS norm is the L2 norm.
    return ops.rms_norm(x, torch.full((size,), size**-0.5, device=x.device), 1e-6 / size)


def _softplus_dt(dt: Tensor, dt_bias: Tensor) -> Tensor:
    return ops.activation(dt + dt_bias.float(), "softplus")


def _group_rms_norm(x: Tensor, weight: Tensor, group_size: int, epsilon: float) -> Tensor:
    return ops.rms_norm(x.unflatten(1, (-1, group_size)), None, epsilon).flatten(1) * weight


@qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.register_oot
class QwenGatedDeltaNetAttention(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    """The gated delta net (GDN) layer of Qwen3-Next and Qwen3.5."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        k_heads, v_heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        qk_channels = ConvChannels(k_heads * self.head_k_dim, k_heads)
        channels = qk_channels, qk_channels, ConvChannels(v_heads * self.head_v_dim, v_heads)
        state_size = self.head_k_dim * self.head_v_dim
        hf_config = get_current_vllm_config().model_config.hf_text_config
        self._doubles_beta = getattr(hf_config, "linear_allow_neg_eigval", False)
        self.state = register_state(self, v_heads, state_size, self.conv_kernel_size, *channels)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map `hidden_states` [num_tokens, hidden_size] to the layer's output of the same shape."""
        qkv, z, ba = self._project(hidden_states)
        out = self._mix(qkv, ba) if self.state.cache else z
        normed = ops.rms_norm(out, self.norm.weight, self.norm.eps)
        gate = ops.activation(z.flatten(1), self.norm.activation)
        return self.out_proj(normed.flatten(1) * gate)[0]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return Q, K and V side by side; the output gate z by head; and b (beta) beside a (dt)."""
        qkvz, ba = self.in_proj_qkvz(x)[0], self.in_proj_ba(x)[0]
        if not self.gqa_interleaved_layout:
            qkv, z = qkvz.split([self.conv_dim // self.tp_size, self.value_dim // self.tp_size], 1)
            return qkv, z.unflatten(1, (-1, self.head_v_dim)), ba
        k_heads, v_size = self.num_k_heads // self.tp_size, self.value_dim // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [v_size] * 2
        *qkv_parts, z = qkvz.unflatten(1, (k_heads, -1)).split(sizes, 2)
        ba_parts = ba.unflatten(1, (k_heads, -1)).chunk(2, dim=2)
        qkv, ba = (
            torch.cat([part.flatten(1) for part in parts], dim=1) for parts in (qkv_parts, ba_parts)
        )
        return qkv, z.flatten(1).unflatten(1, (-1, self.head_v_dim)), ba

    def _mix(self, qkv: Tensor, ba: Tensor) -> Tensor:
        metadata: SSMMetadata = self.state.metadata
        qkv = causal_conv1d(self.state, metadata.order.gather(qkv), self.conv1d, self.activation)
        sections = self.state.spec.shape.conv_channels
        *qk, value = qkv.split([section.num_channels for section in sections], dim=1)
        size = self.head_k_dim
        query, key = (l2_normalized(x.unflatten(1, (-1, size))) for x in qk)
        beta, dt = metadata.order.gather(ba).chunk(2, dim=1)
        log_decay = _softplus_dt(dt, self.dt_bias) * -self.A_log.float().exp()
        beta = ops.activation(beta, "sigmoid")
        beta = beta * 2 if self._doubles_beta else beta
        heads = query, key, value.unflatten(1, (-1, self.head_v_dim))
        out = ssm_scan(self.state, heads, log_decay, beta, size**-0.5, delta_rule=True)
        return metadata.order.select_local(out)


@olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention.register_oot
class OlmoHybridGatedDeltaNetAttention(
    QwenGatedDeltaNetAttention, olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention
):
    """OLMo Hybrid's GDN layer, which differs from Qwen's only in how it is built."""


@mamba_mixer2.MambaMixer2.register_oot
class MambaMixer2(mamba_mixer2.MambaMixer2):
    """The Mamba 2 mixer. In the scan, Mamba's C is the query, B is the key, and x is the value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        num_groups, num_heads = self.n_groups // self.tp_size, self.tped_dt_size
        bc_channels = ConvChannels(num_groups * self.ssm_state_size, num_groups)
        channels = ConvChannels(self.tped_intermediate_size, num_heads), bc_channels, bc_channels
        state_size = self.ssm_state_size * self.head_dim
        self._dt_limits = mamba2_dt_limits(get_current_vllm_config().model_config)
        self.state = register_state(self, num_heads, state_size, self.conv_kernel_size, *channels)

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        """Map `hidden_states` [num_tokens, hidden_size] to the layer's output of the same shape."""
        projected = self.in_proj(hidden_states)[0]
        projected = projected if mup_vector is None else projected * mup_vector
        size = self.tped_intermediate_size
        gate, xbc_dt = projected[:, :size], projected[:, size:]
        out = self._mix(xbc_dt) if self.state.cache else gate
        return self.out_proj(self._normalize(out * ops.activation(gate, "silu")))[0]

    def _mix(self, xbc_dt: Tensor) -> Tensor:
        metadata: SSMMetadata = self.state.metadata
        xbc, dt = metadata.order.gather(xbc_dt).split(
            [self.tped_conv_size, self.tped_dt_size], dim=1
        )
        sections = self.state.spec.shape.conv_channels
        xbc = causal_conv1d(self.state, xbc, self.conv1d, self.activation)
        parts = xbc.split([section.num_channels for section in sections], dim=1)
        value, key, query = (
            part.unflatten(1, (section.num_groups, -1))
            for part, section in zip(parts, sections, strict=True)
        )
        dt = _softplus_dt(dt, self.dt_bias)
        dt = dt if self._dt_limits == (0, torch.inf) else dt.clamp(*self._dt_limits)
        out = ssm_scan(self.state, (query, key, value), dt * self.A, dt)
        return metadata.order.select_local((out + value * self.D[:, None]).flatten(1))

    def _normalize(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not norm.use_rms_norm:
            return x
        if norm.n_groups % self.tp_size == 0:
            return _group_rms_norm(x, norm.weight, norm.group_size, norm.variance_epsilon)
        # The norm's one group spans the TP ranks.
        normed = ops.rms_norm(tensor_model_parallel_all_gather(x), None, norm.variance_epsilon)
        return normed.chunk(self.tp_size, dim=1)[norm.tp_rank] * norm.weight


@bailing_linear_attn.BailingMoELinearAttention.register_oot
class BailingMoELinearAttention(bailing_linear_attn.BailingMoELinearAttention):
    """Bailing's linear attention: a constant decay for each head, and no convolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state = register_state(self, self.tp_heads, self.head_dim**2)

    def forward(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        """Write the layer's result for `hidden_states` [num_tokens, hidden_size] into `output`."""
        qkv, gate = self.query_key_value(hidden_states)[0], self.g_proj(hidden_states)[0]
        qkv = ops.activation(qkv, "silu") if self.linear_silu else qkv
        query, key, value = qkv.unflatten(1, (-1, self.head_dim)).chunk(3, dim=1)
        if self.use_qk_norm:
            query, key = self.query_layernorm(query), self.key_layernorm(key)
        if self.linear_rope:
            query, key = self.rotary_emb(positions, query, key)
        out, norm = self._mix(query, key, value) if self.state.cache else gate, self.g_norm
        assert norm.group_size
        normed = _group_rms_norm(out, norm.weight, norm.group_size, norm.eps)
        output.copy_(self.dense(normed * ops.activation(gate, "sigmoid"))[0])

    def _mix(self, *qkv: Tensor) -> Tensor:
        metadata: SSMMetadata = self.state.metadata
        query, key, value = map(metadata.order.gather, qkv)
        log_decay = (-self.tp_slope.flatten()).expand(value.shape[0], -1)
        out = ssm_scan(self.state, (query, key, value), log_decay, None, self.scaling)
        return metadata.order.select_local(out.flatten(1))


@short_conv.ShortConv.register_oot
class ShortConv(short_conv.ShortConv):
    """LFM2's gated short convolution, which has a `conv_state` and no `ssm_state`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        size: int = self.conv.output_size_per_partition
        # KV transfer splits a state by heads, so each channel counts as a head.
        self.state = register_state(self, size, 0, self.L_cache, ConvChannels(size, size))

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        """Write the layer's result for `hidden_states` [num_tokens, hidden_size] into `output`."""
        in_gate, out_gate, x = self.in_proj(hidden_states)[0].chunk(3, dim=1)
        if self.state.cache:
            order = self.state.metadata.order
            x = causal_conv1d(self.state, order.gather(in_gate * x), self.conv, "identity")
            x = order.select_local(x)
        output.copy_(self.out_proj(out_gate * x)[0])
