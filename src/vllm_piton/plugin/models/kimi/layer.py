"""A decoder layer of Kimi: attention, a dense MLP or MoE, and Kimi K3's attention residuals."""

from collections.abc import Sequence
from typing import Any

import torch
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
from vllm_piton.plugin.models.kimi.attention import DeltaAttention, KDAConfig, LatentAttention


def _linear(cls: Any, prefix: str, *sizes: Any, **options: Any) -> Any:
    return cls(*sizes, bias=False, prefix=prefix, return_bias=False, **options)


def _kda_config(hf_config: Any) -> KDAConfig:
    kda = hf_config.linear_attn_config
    sizes = kda["num_heads"], kda["head_dim"], kda["short_conv_kernel_size"]
    return KDAConfig(*sizes, kda.get("gate_lower_bound"), kda.get("use_full_rank_gate", False))


def _soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return ops.activation(x / cap, "tanh") * cap if cap else x


class _MLP(nn.Module):
    def __init__(self, hf_config: Any, size: int, prefix: str, reduce_results: bool = True) -> None:
        super().__init__()
        self._config, hidden_size = hf_config, hf_config.hidden_size
        self.gate_up_proj = _linear(
            MergedColumnParallelLinear, f"{prefix}.gate_up_proj", hidden_size, [size] * 2
        )
        self.down_proj = _linear(
            RowParallelLinear,
            f"{prefix}.down_proj",
            size,
            hidden_size,
            reduce_results=reduce_results,
        )

    def forward(self, x: Tensor) -> Tensor:
        gate_up, config = self.gate_up_proj(x), self._config
        if config.hidden_act != "situ":
            return self.down_proj(ops.gated_activation(gate_up, config.hidden_act))
        gate, up = gate_up.float().chunk(2, dim=1)
        gate = _soft_capped(gate, config.activation_situ_beta or 1) * ops.activation(
            gate, "sigmoid"
        )
        return self.down_proj(
            (gate * _soft_capped(up, config.activation_situ_linear_beta)).to(x.dtype)
        )


class _MoE(nn.Module):
    """Routed and shared experts. In Kimi K3, the routed ones work in a narrower, latent space."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        hidden_size, size = hf_config.hidden_size, hf_config.moe_intermediate_size
        self._latent_size = latent_size = hf_config.routed_expert_hidden_size
        self.gate = ReplicatedLinear(
            hidden_size, hf_config.num_experts, bias=False, prefix=f"{prefix}.gate"
        )
        bias = torch.empty(hf_config.num_experts, dtype=torch.float32)
        self.gate.e_score_correction_bias = nn.Parameter(bias, requires_grad=False)
        self.shared_experts = None
        if count := hf_config.num_shared_experts:
            shared_prefix = f"{prefix}.shared_experts"
            self.shared_experts = _MLP(hf_config, count * size, shared_prefix, bool(latent_size))
        if latent_size:
            name = f"{prefix}.routed_expert_{{}}_proj".format
            self.routed_expert_down_proj = _linear(
                ReplicatedLinear, name("down"), hidden_size, latent_size
            )
            self.routed_expert_up_proj = _linear(
                ReplicatedLinear, name("up"), latent_size, hidden_size
            )
            self.routed_expert_norm: nn.Module = nn.Identity()
            if hf_config.latent_moe_use_norm:
                self.routed_expert_norm = RMSNorm(latent_size, hf_config.rms_norm_eps)
        self.experts = FusedMoEFactory(
            shared_experts=None if latent_size else self.shared_experts,
            num_experts=hf_config.num_experts,
            top_k=hf_config.num_experts_per_token,
            hidden_size=latent_size or hidden_size,
            intermediate_size=size,
            activation=hf_config.hidden_act,
            activation_situ_beta=hf_config.activation_situ_beta,
            activation_situ_linear_beta=hf_config.activation_situ_linear_beta,
            renormalize=hf_config.moe_renormalize,
            use_grouped_topk=hf_config.use_grouped_topk,
            num_expert_group=hf_config.num_expert_group,
            topk_group=hf_config.topk_group,
            scoring_func=hf_config.moe_router_activation_func,
            e_score_correction_bias=self.gate.e_score_correction_bias,
            routed_scaling_factor=hf_config.routed_scaling_factor,
            enable_eplb=config.parallel_config.enable_eplb,
            num_redundant_experts=config.parallel_config.eplb_config.num_redundant_experts,
            ckpt_names=("w1", "w2", "w3"),
            gate=None if latent_size else self.gate,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self._latent_size:
            return self.experts(hidden_states=x, router_logits=x)
        logits = self.gate.quant_method.apply(self.gate, x, None, torch.float32)
        routed = self.experts(hidden_states=self.routed_expert_down_proj(x), router_logits=logits)
        out = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return out + self.shared_experts(x) if self.shared_experts else out


def add_residual_scorer(module: nn.Module, name: str, hf_config: Any, prefix: str) -> None:
    """Give `module` the norm and the projection with which `attend_to_residuals` scores."""
    size = hf_config.hidden_size
    setattr(module, f"{name}_res_norm", RMSNorm(size, hf_config.rms_norm_eps))
    setattr(
        module, f"{name}_res_proj", _linear(ReplicatedLinear, f"{prefix}.{name}_res_proj", size, 1)
    )


def attend_to_residuals(module: nn.Module, name: str, residuals: Sequence[Tensor]) -> Tensor:
    """Return the mean of `residuals`, each [num_tokens, hidden_size], under a softmax of scores."""
    if len(residuals) == 1:
        return residuals[0]
    norm, proj = (getattr(module, f"{name}_res_{part}") for part in ("norm", "proj"))
    scores = [proj.quant_method.apply(proj, norm(x), None, torch.float32) for x in residuals]
    stacked = torch.cat(list(residuals), dim=1).unflatten(1, (len(residuals), 1, -1))
    out = torch.empty_like(residuals[0])[:, None]
    ops.merge_attention(out, None, stacked, torch.cat(scores, dim=1)[..., None])
    return out[:, 0]


class DecoderLayer(nn.Module):
    """One layer. It takes and returns the list of residuals, each [num_tokens, hidden_size].

    Kimi Linear has one. In Kimi K3, each block of layers starts another, and every sublayer reads
    a weighted mean of all that exist.
    """

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        index, block_size = extract_layer_index(prefix), hf_config.attn_res_block_size
        self.self_attn = (
            DeltaAttention(config, hf_config, _kda_config(hf_config), f"{prefix}.self_attn")
            if hf_config.is_kda_layer(index)
            else LatentAttention(config, hf_config, f"{prefix}.self_attn")
        )
        is_sparse = (
            index >= hf_config.first_k_dense_replace and not index % hf_config.moe_layer_freq
        )
        self.mlp: nn.Module
        if hf_config.is_moe and is_sparse:
            self.mlp = _MoE(config, hf_config, f"{prefix}.mlp")
        else:
            self.mlp = _MLP(hf_config, hf_config.intermediate_size, f"{prefix}.mlp")
        self.input_layernorm = RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
        self._starts_block = bool(block_size) and index % block_size == 0
        for name in ("self_attention", "mlp") if block_size else ():
            add_residual_scorer(self, name, hf_config, prefix)

    def forward(self, positions: Tensor, residuals: list[Tensor]) -> list[Tensor]:
        """Add the attention's and the MLP's output to the last residual, or to a new one."""
        x = attend_to_residuals(self, "self_attention", residuals)
        out = self.self_attn(positions, self.input_layernorm(x))
        *earlier, last = (
            [*residuals, out] if self._starts_block else [*residuals[:-1], residuals[-1] + out]
        )
        x = attend_to_residuals(self, "mlp", [*earlier, last])
        return [*earlier, last + self.mlp(self.post_attention_layernorm(x))]
