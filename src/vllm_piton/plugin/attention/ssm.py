"""vLLM's state-space layers on Piton's operators. Importing this module registers them."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.linear import bailing_linear_attn

from vllm_piton import ops
from vllm_piton.attention_metadata.ssm import SSMMetadata
from vllm_piton.kv_cache.spec import ConvChannels, SSMStateShape
from vllm_piton.plugin.attention.custom_caches import SSMCache
from vllm_piton.plugin.compat.model_fixes import mamba2_dt_limits


def _state_of(
    layer: Any, heads: int, head_width: int, taps: int = 1, *channels: ConvChannels
) -> SSMCache:
    """The sizes are this rank's."""
    config, dtypes = get_current_vllm_config(), layer.get_state_dtype()
    shape = SSMStateShape(heads, head_width, dtypes[-1], taps - 1, channels, dtypes[0])
    total = heads * config.parallel_config.tensor_parallel_size
    return SSMCache(layer.prefix, shape, total).enlisted(config)


def _convolved(state: SSMCache, x: Tensor, conv: Any, kind: str) -> Tensor:
    assert state.cache
    inputs: SSMMetadata = state.inputs
    taps, where = conv.weight[:, 0].T.contiguous(), (inputs.depths, inputs.sources, inputs.targets)
    kind = "silu" if kind == "swish" else kind
    return ops.causal_conv1d(x, taps, conv.bias, state.cache.values, *where, kind)


def _recurred(
    state: SSMCache,
    heads: tuple[Tensor, Tensor, Tensor],
    decays: Tensor,
    strengths: Tensor | None,
    scale: float = 1.0,
    corrects: bool = False,
) -> Tensor:
    assert state.cache
    inputs: SSMMetadata = state.inputs
    where = state.cache.keys, inputs.order.query_starts, inputs.sources, inputs.targets
    out = ops.ssm_scan(*heads, decays, strengths, *where, scale, corrects, inputs.short)
    state.announce()
    return out


def _step_sizes(x: Tensor, bias: Tensor) -> Tensor:
    return ops.activation(x + bias.float(), "softplus")


def _normed_in_groups(x: Tensor, weight: Tensor, width: int, epsilon: float) -> Tensor:
    return ops.rms_norm(x.unflatten(1, (-1, width)), None, epsilon).flatten(1) * weight


@qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.register_oot
class QwenGatedDeltaNetAttention(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        key_heads, heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        keys = ConvChannels(key_heads * self.head_k_dim, key_heads)
        channels = keys, keys, ConvChannels(heads * self.head_v_dim, heads)
        width = self.head_k_dim * self.head_v_dim
        stated = get_current_vllm_config().model_config.hf_text_config
        self._may_overshoot = getattr(stated, "linear_allow_neg_eigval", False)
        self.state = _state_of(self, heads, width, self.conv_kernel_size, *channels)

    def forward(self, hidden_states: Tensor) -> Tensor:
        mixed, gate, gates = self._projected(hidden_states)
        # A step is measured before there is a cache.
        out = self._mix(mixed, gates) if self.state.cache else gate
        normed = ops.rms_norm(out, self.norm.weight, self.norm.eps)
        opening = ops.activation(gate.flatten(1), self.norm.activation)
        return self.out_proj(normed.flatten(1) * opening)[0]

    def _projected(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values; the result's gate by head; and strengths, then step sizes."""
        both, gates = self.in_proj_qkvz(x)[0], self.in_proj_ba(x)[0]
        if not self.gqa_interleaved_layout:
            mixed, gate = both.split(
                [self.conv_dim // self.tp_size, self.value_dim // self.tp_size], 1
            )
            return mixed, gate.unflatten(1, (-1, self.head_v_dim)), gates
        heads, group = self.num_k_heads // self.tp_size, self.value_dim // self.num_k_heads
        *parts, gate = both.unflatten(1, (heads, -1)).split([self.head_k_dim] * 2 + [group] * 2, 2)
        halves = gates.unflatten(1, (heads, -1)).chunk(2, dim=2)
        mixed, gates = (torch.cat([x.flatten(1) for x in own], dim=1) for own in (parts, halves))
        return mixed, gate.flatten(1).unflatten(1, (-1, self.head_v_dim)), gates

    def _mix(self, mixed: Tensor, gates: Tensor) -> Tensor:
        inputs: SSMMetadata = self.state.inputs
        mixed = _convolved(self.state, inputs.order.whole(mixed), self.conv1d, self.activation)
        *keys, value = mixed.split(
            [each.num_channels for each in self.state.shape.conv_channels], dim=1
        )
        width = self.head_k_dim
        to_unit = torch.full((width,), width**-0.5, device=mixed.device)
        query, key = (
            ops.rms_norm(x.unflatten(1, (-1, width)), to_unit, 1e-6 / width) for x in keys
        )

        strengths, steps = inputs.order.whole(gates).chunk(2, dim=1)
        decays = _step_sizes(steps, self.dt_bias) * -self.A_log.float().exp()
        strengths = ops.activation(strengths, "sigmoid")
        strengths = strengths * 2 if self._may_overshoot else strengths
        heads = query, key, value.unflatten(1, (-1, self.head_v_dim))
        out = _recurred(self.state, heads, decays, strengths, width**-0.5, corrects=True)
        return inputs.order.share(out)


@mamba_mixer2.MambaMixer2.register_oot
class MambaMixer2(mamba_mixer2.MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        groups, heads = self.n_groups // self.tp_size, self.tped_dt_size
        keys = ConvChannels(groups * self.ssm_state_size, groups)
        channels = ConvChannels(self.tped_intermediate_size, heads), keys, keys
        width = self.ssm_state_size * self.head_dim
        self._limits = mamba2_dt_limits(get_current_vllm_config().model_config)
        self.state = _state_of(self, heads, width, self.conv_kernel_size, *channels)

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = self.in_proj(hidden_states)[0]
        projected = projected if mup_vector is None else projected * mup_vector
        inner = self.tped_intermediate_size
        gate, rest = projected[:, :inner], projected[:, inner:]
        out = self._mix(rest) if self.state.cache else gate
        return self.out_proj(self._normed(out * ops.activation(gate, "silu")))[0]

    def _mix(self, projected: Tensor) -> Tensor:
        inputs: SSMMetadata = self.state.inputs
        mixed, steps = inputs.order.whole(projected).split(
            [self.tped_conv_size, self.tped_dt_size], dim=1
        )
        parts = self.state.shape.conv_channels
        mixed = _convolved(self.state, mixed, self.conv1d, self.activation)
        value, key, query = (
            x.unflatten(1, (own.num_groups, -1))
            for x, own in zip(
                mixed.split([own.num_channels for own in parts], dim=1), parts, strict=True
            )
        )
        steps = _step_sizes(steps, self.dt_bias)
        steps = steps if self._limits == (0, torch.inf) else steps.clamp(*self._limits)
        out = _recurred(self.state, (query, key, value), steps * self.A, steps)
        return inputs.order.share((out + value * self.D[:, None]).flatten(1))

    def _normed(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not norm.use_rms_norm:
            return x
        if norm.n_groups % self.tp_size == 0:
            return _normed_in_groups(x, norm.weight, norm.group_size, norm.variance_epsilon)
        whole = ops.rms_norm(tensor_model_parallel_all_gather(x), None, norm.variance_epsilon)
        return whole.chunk(self.tp_size, dim=1)[norm.tp_rank] * norm.weight


@bailing_linear_attn.BailingMoELinearAttention.register_oot
class BailingMoELinearAttention(bailing_linear_attn.BailingMoELinearAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state = _state_of(self, self.tp_heads, self.head_dim**2)

    def forward(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        mixed, gate = self.query_key_value(hidden_states)[0], self.g_proj(hidden_states)[0]
        mixed = ops.activation(mixed, "silu") if self.linear_silu else mixed
        query, key, value = mixed.unflatten(1, (-1, self.head_dim)).chunk(3, dim=1)
        if self.use_qk_norm:
            query, key = self.query_layernorm(query), self.key_layernorm(key)
        if self.linear_rope:
            query, key = self.rotary_emb(positions, query, key)
        out, norm = self._mix(query, key, value) if self.state.cache else gate, self.g_norm
        assert norm.group_size
        normed = _normed_in_groups(out, norm.weight, norm.group_size, norm.eps)
        output.copy_(self.dense(normed * ops.activation(gate, "sigmoid"))[0])

    def _mix(self, *heads: Tensor) -> Tensor:
        inputs: SSMMetadata = self.state.inputs
        query, key, value = map(inputs.order.whole, heads)
        decays = (-self.tp_slope.flatten()).expand(value.shape[0], -1)
        out = _recurred(self.state, (query, key, value), decays, None, self.scaling)
        return inputs.order.share(out.flatten(1))


@short_conv.ShortConv.register_oot
class ShortConv(short_conv.ShortConv):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        channels: int = self.conv.output_size_per_partition
        # Its channels stand for heads, when its state is sent.
        self.state = _state_of(self, channels, 0, self.L_cache, ConvChannels(channels, channels))

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        inward, outward, x = self.in_proj(hidden_states)[0].chunk(3, dim=1)
        if self.state.cache:
            inputs: SSMMetadata = self.state.inputs
            x = inputs.order.share(
                _convolved(self.state, inputs.order.whole(inward * x), self.conv, "identity")
            )
        output.copy_(self.out_proj(outward * x)[0])
