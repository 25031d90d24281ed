"""DeepSeek V4's decoder layer: attention and then an MoE, each within a hyper-connection (mHC).

The residual is `hc_mult` parallel streams: [num_tokens, hc_mult, hidden_size].
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

from vllm_piton import ops
from vllm_piton.plugin.models.deepseek_v4.attention import Attention, float32_parameter
from vllm_piton.plugin.models.deepseek_v4.config import V4Config


class HyperConnection(nn.Module):
    """Mixes the residual streams into a sublayer's input.

    With `pre_only`, as before the `lm_head`, it has no weights for mixing an output back in.
    """

    def __init__(self, hf_config: Any, pre_only: bool = False) -> None:
        super().__init__()
        num_streams = hf_config.hc_mult
        self._num_logits = (2 + num_streams) * num_streams
        num_logits, num_scales = (num_streams, 1) if pre_only else (self._num_logits, 3)
        self.fn = float32_parameter(num_logits, num_streams * hf_config.hidden_size)
        self.scale = float32_parameter(num_scales)
        self.base = float32_parameter(num_logits)
        self._options = hf_config.rms_norm_eps, hf_config.hc_eps, hf_config.hc_sinkhorn_iters

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input [num_tokens, hidden_size], and `hyper_connection_post`'s weights."""
        weight, scales, offsets = self.fn.data, self.scale.data, self.base.data
        # The operator takes only the full set of weights, so the `pre_only` ones are padded.
        if missing := self._num_logits - len(offsets):
            weight = functional.pad(weight, (0, 0, 0, missing))
            offsets = functional.pad(offsets, (0, missing))
            scales = scales.repeat(3)
        return ops.hyper_connection_pre(streams, weight, scales, offsets, *self._options)


class SharedExpert(nn.Module):
    """The shared expert: a SwiGLU MLP whose gate and up projections are clamped."""

    def __init__(self, hf_config: Any, prefix: str) -> None:
        super().__init__()
        intermediate_size = hf_config.moe_intermediate_size * hf_config.n_shared_experts
        hidden_size, self._limit = hf_config.hidden_size, hf_config.swiglu_limit
        self.w1_w3 = MergedColumnParallelLinear(
            hidden_size, [intermediate_size] * 2, False, prefix=f"{prefix}.w1_w3"
        )
        self.w2 = RowParallelLinear(
            intermediate_size, hidden_size, False, reduce_results=False, prefix=f"{prefix}.w2"
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return this TP rank's partial sum [num_tokens, hidden_size], which the MoE reduces."""
        gate, up = self.w1_w3(x)[0].chunk(2, dim=-1)
        gate = ops.activation(gate.clamp(max=self._limit), "silu")
        return self.w2(gate * up.clamp(-self._limit, self._limit))[0]


class MoE(nn.Module):
    """The MoE block. In the first layers, the table `tid2eid` gives each token id its experts."""

    def __init__(self, config: V4Config, layer: int, prefix: str) -> None:
        super().__init__()
        hf_config, parallel = config.hf_config, config.vllm_config.parallel_config
        num_experts, top_k = hf_config.n_routed_experts, hf_config.num_experts_per_tok
        self.gate = ReplicatedLinear(
            hf_config.hidden_size, num_experts, False, prefix=f"{prefix}.gate"
        )
        table = correction = None
        if config.has_hash_routing(layer):
            zeros = torch.zeros(hf_config.vocab_size, top_k, dtype=torch.int32)
            self.gate.tid2eid = table = nn.Parameter(zeros, requires_grad=False)
        else:
            self.gate.correction = correction = float32_parameter(num_experts)
        self.shared_experts = SharedExpert(hf_config, f"{prefix}.shared_experts")
        self.experts = FusedMoEFactory(
            shared_experts=self.shared_experts,
            gate=self.gate,
            num_experts=num_experts,
            top_k=top_k,
            hidden_size=hf_config.hidden_size,
            intermediate_size=hf_config.moe_intermediate_size,
            renormalize=hf_config.norm_topk_prob,
            prefix=f"{prefix}.experts",
            scoring_func=hf_config.scoring_func,
            routed_scaling_factor=hf_config.routed_scaling_factor,
            e_score_correction_bias=correction,
            hash_indices_table=table,
            swiglu_limit=hf_config.swiglu_limit,
            enable_eplb=parallel.enable_eplb,
            num_redundant_experts=parallel.eplb_config.num_redundant_experts or 0,
            ckpt_names=("w1", "w2", "w3"),
        )

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        """Return the sum [num_tokens, hidden_size] of the routed and the shared experts."""
        return self.experts(hidden_states=x, router_logits=x, input_ids=token_ids)


class DecoderLayer(nn.Module):
    """One of DeepSeek V4's decoder layers."""

    def __init__(self, config: V4Config, layer: int, prefix: str) -> None:
        super().__init__()
        hf_config = config.hf_config
        self.attn = Attention(config, layer, f"{prefix}.attn")
        self.ffn = MoE(config, layer, f"{prefix}.ffn")
        self.attn_norm, self.ffn_norm = (
            RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps) for _ in range(2)
        )
        self.hc_attn, self.hc_ffn = HyperConnection(hf_config), HyperConnection(hf_config)

    def forward(
        self,
        streams: Tensor,
        token_ids: Tensor,
        positions: Tensor,
        block_ends: Tensor | None = None,
    ) -> Tensor:
        """Return the residual streams [num_tokens, hc_mult, hidden_size] after this layer.

        Only DSpark passes `block_ends`, as `Attention.forward` describes.
        """
        x, mix = self.hc_attn(streams)
        x = self.attn(self.attn_norm(x), positions, block_ends)
        streams = ops.hyper_connection_post(streams, x, mix)
        x, mix = self.hc_ffn(streams)
        return ops.hyper_connection_post(streams, self.ffn(self.ffn_norm(x), token_ids), mix)
