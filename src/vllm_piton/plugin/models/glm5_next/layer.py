"""A decoder layer of GLM-5.3: KDA or sparse MLA, and then a dense MLP or an MoE."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.models.utils import extract_layer_index

from vllm_piton import ops
from vllm_piton.plugin.models.deepseek_v4.attention import float32_parameter
from vllm_piton.plugin.models.deepseek_v4.layer import HyperConnection
from vllm_piton.plugin.models.glm5_next import config as glm
from vllm_piton.plugin.models.glm5_next.attention import SparseAttention, linear
from vllm_piton.plugin.models.kimi.attention import DeltaAttention


class _MLP(nn.Module):
    """A SwiGLU MLP whose gate and up projections are clamped."""

    def __init__(self, hf_config: Any, size: int, prefix: str, reduce_results: bool = True) -> None:
        super().__init__()
        hidden_size, self._limit = hf_config.hidden_size, hf_config.swiglu_limit
        self.gate_up_proj = linear(
            MergedColumnParallelLinear, f"{prefix}.gate_up_proj", hidden_size, [size] * 2
        )
        self.down_proj = linear(
            RowParallelLinear,
            f"{prefix}.down_proj",
            size,
            hidden_size,
            reduce_results=reduce_results,
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=1)
        gate = ops.activation(gate.clamp(max=self._limit), "silu")
        return self.down_proj(gate * up.clamp(-self._limit, self._limit))


class _MoE(nn.Module):
    """Routed and shared experts, with DeepSeek V3's router."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        num_experts, size = hf_config.n_routed_experts, hf_config.moe_intermediate_size
        self.gate = ReplicatedLinear(
            hf_config.hidden_size, num_experts, bias=False, prefix=f"{prefix}.gate"
        )
        # A config that transformers has saved lacks the two keys that it hard-codes.
        correction = None
        if getattr(hf_config, "topk_method", "noaux_tc") == "noaux_tc":
            self.gate.e_score_correction_bias = correction = float32_parameter(num_experts)
        self.shared_experts = None
        if count := hf_config.n_shared_experts:
            self.shared_experts = _MLP(
                hf_config, count * size, f"{prefix}.shared_experts", reduce_results=False
            )
        self.experts = FusedMoEFactory(
            shared_experts=self.shared_experts,
            gate=self.gate,
            num_experts=num_experts,
            top_k=hf_config.num_experts_per_tok,
            hidden_size=hf_config.hidden_size,
            intermediate_size=size,
            renormalize=hf_config.norm_topk_prob,
            use_grouped_topk=True,
            num_expert_group=hf_config.n_group,
            topk_group=hf_config.topk_group,
            scoring_func=getattr(hf_config, "scoring_func", "sigmoid"),
            e_score_correction_bias=correction,
            routed_scaling_factor=hf_config.routed_scaling_factor,
            swiglu_limit=hf_config.swiglu_limit,
            enable_eplb=config.parallel_config.enable_eplb,
            num_redundant_experts=config.parallel_config.eplb_config.num_redundant_experts or 0,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(hidden_states=x, router_logits=x)


class DecoderLayer(nn.Module):
    """One layer, which maps the residual to the next layer's.

    With hyper-connections (mHC), the residual is [num_tokens, hc_mult, hidden_size]. Without them,
    as in an MTP layer, it is [num_tokens, hidden_size].
    """

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        index, attention_prefix = extract_layer_index(prefix), f"{prefix}.self_attn"
        self.self_attn = (
            DeltaAttention(config, hf_config, glm.kda_config(hf_config), attention_prefix)
            if glm.is_kda_layer(hf_config, index)
            else SparseAttention(
                config, hf_config, attention_prefix, glm.has_indexer(hf_config, index)
            )
        )
        self.mlp = (
            _MoE(config, hf_config, f"{prefix}.mlp")
            if glm.has_experts(hf_config, index)
            else _MLP(hf_config, hf_config.intermediate_size, f"{prefix}.mlp")
        )
        self.input_layernorm = RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
        self._has_streams = glm.num_streams(hf_config) and not glm.is_mtp(hf_config, index)
        if self._has_streams:
            self.hc_attn, self.hc_ffn = HyperConnection(hf_config), HyperConnection(hf_config)

    def forward(self, positions: Tensor, residual: Tensor) -> Tensor:
        """Add the attention's and then the MLP's output to `residual`."""
        if not self._has_streams:
            residual = residual + self.self_attn(positions, self.input_layernorm(residual))
            return residual + self.mlp(self.post_attention_layernorm(residual))
        x, mix = self.hc_attn(residual)
        x = self.self_attn(positions, self.input_layernorm(x))
        residual = ops.hyper_connection_post(residual, x, mix)
        x, mix = self.hc_ffn(residual)
        return ops.hyper_connection_post(residual, self.mlp(self.post_attention_layernorm(x)), mix)
