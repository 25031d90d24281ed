"""DeepSeek V3 as a MindSpore Cell: MLA, and an MoE with grouped top-k routing."""

import math
from typing import Any

from mindspore import Parameter, Tensor, nn
from mindspore.common.initializer import initializer

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.decoder import ApplyRope, Decoder, Layer, Mlp
from vllm_piton.mindspore.layers import (
    ColumnParallelLinear,
    FusedMoE,
    Linear,
    RMSNorm,
    RotaryEmbedding,
    RowParallelLinear,
    concat,
)


def _softmax_scale(config: Any) -> float:
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return scale
    return scale * (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2


class _Expansion(nn.Cell):
    """Names the `kv_b_proj` weight [outputs, inputs] of this TP rank, which MLA takes over."""

    def __init__(self, rank: Rank, inputs: int, outputs: int) -> None:
        super().__init__()
        shape = rank.share(outputs), inputs
        self.weight = Parameter(initializer("zeros", shape, rank.dtype), requires_grad=False)


class SelfAttention(nn.Cell):
    """MLA with its projections, for this TP rank's heads."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, self.q_lora_rank = config.kv_lora_rank, config.q_lora_rank
        if self.q_lora_rank:
            self.q_a_proj = Linear(rank, hidden, self.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(rank, self.q_lora_rank, config.rms_norm_eps)
            self.q_b_proj = ColumnParallelLinear(rank, self.q_lora_rank, heads * (nope + rope))
        else:
            self.q_proj = ColumnParallelLinear(rank, hidden, heads * (nope + rope))
        self.kv_a_proj_with_mqa = Linear(rank, hidden, latent + rope, bias)
        self.kv_a_layernorm = RMSNorm(rank, latent, config.rms_norm_eps)
        self.kv_b_proj = _Expansion(rank, latent, heads * (nope + value))
        self.o_proj = RowParallelLinear(rank, heads * value, hidden, bias)
        kv_b_weight = self.kv_b_proj.weight
        self.attend = rank.latent_attention(heads, nope, rope, kv_b_weight, _softmax_scale(config))

    def construct(self, x: Tensor, rope: ApplyRope) -> Tensor:
        """Map [num_tokens, hidden_size] to the attention's output, of the same shape."""
        attend, num_tokens = self.attend, x.shape[0]
        if self.q_lora_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            query = self.q_proj(x)
        query, kv = query.reshape(num_tokens, attend.heads, -1), self.kv_a_proj_with_mqa(x)
        q_pe, k_pe = rope(query[..., attend.plain_size :], kv[:, None, attend.latent_size :])
        query = concat((query[..., : attend.plain_size], q_pe))
        latent = self.kv_a_layernorm(kv[:, : attend.latent_size])
        return self.o_proj(attend(query, latent, k_pe))


class MoE(nn.Cell):
    """The routed experts with the `noaux_tc` router, and the shared experts."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        if (config.topk_method, config.scoring_func) != ("noaux_tc", "sigmoid"):
            raise StartupError(
                f"Piton's MindSpore DeepSeek V3 cannot route by {config.topk_method} and "
                f"{config.scoring_func}. Leave out --model-impl."
            )
        size, num_shared = config.moe_intermediate_size, config.n_shared_experts
        self.experts = FusedMoE(
            rank,
            config.n_routed_experts,
            config.num_experts_per_tok,
            config.hidden_size,
            size,
            scoring="sigmoid",
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            num_groups=config.n_group,
            topk_groups=config.topk_group,
            has_correction_bias=True,
        )
        self.shared_experts = Mlp(config, rank, size * num_shared) if num_shared else None

    def construct(self, x: Tensor) -> Tensor:
        """Map [num_tokens, hidden_size] to the sum of the experts' outputs, of the same shape."""
        routed = self.experts(x)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class DeepseekV3(Decoder):
    """The Cell that `--model-impl mindspore` selects for `DeepseekV3ForCausalLM`."""

    def __init__(self, config: Any, rank: Rank) -> None:
        def make_layer(index: int) -> Layer:
            is_dense = index < config.first_k_dense_replace
            mlp = Mlp(config, rank, config.intermediate_size) if is_dense else MoE(config, rank)
            return Layer(config, rank, SelfAttention(config, rank), mlp)

        interleaved = getattr(config, "rope_interleave", True)
        rotary = RotaryEmbedding(rank, config, config.qk_rope_head_dim, interleaved=interleaved)
        super().__init__(config, rank, rotary, make_layer)
