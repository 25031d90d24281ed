"""DeepSeek V3 as a MindSpore Cell: MLA, and an MoE with grouped top-k routing."""

import math
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.layers import (
    Decoder,
    Layer,
    Linear,
    Mlp,
    PartialLinear,
    RmsNorm,
    parameter,
)
from vllm_piton.mindspore.rotary import ApplyRope, Rotary


def _softmax_scale(config: Any) -> float:
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return scale
    return scale * (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2


class SelfAttention(nn.Cell):
    """MLA with its projections, for this TP rank's heads."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, self.q_lora_rank = config.kv_lora_rank, config.q_lora_rank
        if self.q_lora_rank:
            self.q_a_proj = Linear(rank, hidden, self.q_lora_rank, bias)
            self.q_a_layernorm = RmsNorm(rank, self.q_lora_rank, config.rms_norm_eps)
            self.q_b_proj = Linear(rank, self.q_lora_rank, heads * (nope + rope), parts=rank.size)
        else:
            self.q_proj = Linear(rank, hidden, heads * (nope + rope), parts=rank.size)
        self.kv_a_proj_with_mqa = Linear(rank, hidden, latent + rope, bias)
        self.kv_a_layernorm = RmsNorm(rank, latent, config.rms_norm_eps)
        self.kv_b_proj = Linear(rank, latent, heads * (nope + value), parts=rank.size)
        self.o_proj = PartialLinear(rank, heads * value, hidden, bias)
        kv_b_weight = self.kv_b_proj.weight
        self.attend = rank.latent_attention(heads, nope, rope, kv_b_weight, _softmax_scale(config))

    def construct(self, x: Tensor, rope: ApplyRope) -> Tensor:
        """Return this TP rank's partial sum [num_tokens, hidden_size] of the attention output."""
        attend, num_tokens = self.attend, x.shape[0]
        if self.q_lora_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            query = self.q_proj(x)
        query, kv = query.reshape(num_tokens, attend.heads, -1), self.kv_a_proj_with_mqa(x)
        query = ops.cat(
            (query[..., : attend.plain_size], rope(query[..., attend.plain_size :])), -1
        )
        latent = self.kv_a_layernorm(kv[:, : attend.latent_size])
        k_pe = rope(kv[:, None, attend.latent_size :])
        return self.o_proj(attend(query, latent, k_pe))


class Router(nn.Cell):
    """The `noaux_tc` router. It computes in float32, since rounding would change the top-k."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        if (config.topk_method, config.scoring_func) != ("noaux_tc", "sigmoid"):
            raise StartupError(
                f"Piton's MindSpore DeepSeek V3 cannot route by {config.topk_method} and "
                f"{config.scoring_func}. Leave out --model-impl."
            )
        num_experts, self.config = config.n_routed_experts, config
        self.weight = parameter(mindspore.float32, num_experts, config.hidden_size)
        self.e_score_correction_bias = parameter(mindspore.float32, num_experts)
        self.matmul = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's expert ids and their weights, both [num_tokens, top_k]."""
        config, num_tokens = self.config, x.shape[0]
        scores = ops.sigmoid(self.matmul(x.astype(mindspore.float32), self.weight))
        grouped = (scores + self.e_score_correction_bias).reshape(num_tokens, config.n_group, -1)
        group_scores = ops.topk(grouped, 2)[0].sum(-1)
        threshold = ops.topk(group_scores, config.topk_group)[0][:, -1:]
        allowed = ops.masked_fill(grouped, (group_scores < threshold)[..., None], -math.inf)
        _, experts = ops.topk(allowed.reshape(num_tokens, -1), config.num_experts_per_tok)
        weights = ops.gather_elements(scores, 1, experts)
        if config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts, (weights * config.routed_scaling_factor).astype(x.dtype)


class MoE(nn.Cell):
    """The routed and the shared experts. Every TP rank holds a shard of every expert."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        size, self.gate = config.moe_intermediate_size, Router(config)
        self.experts = nn.CellList(
            [Mlp(config, rank, size) for _ in range(config.n_routed_experts)]
        )
        num_shared = config.n_shared_experts
        self.shared_experts = Mlp(config, rank, size * num_shared) if num_shared else None

    def construct(self, x: Tensor) -> Tensor:
        """Return this TP rank's partial sum [num_tokens, hidden_size] of the experts' outputs."""
        experts, weights = self.gate(x)
        expert_ids, top_k = experts.asnumpy().ravel(), experts.shape[1]
        order = np.argsort(expert_ids, kind="stable")
        used, starts = np.unique(expert_ids[order], return_index=True)
        results = [
            self.experts[int(expert)](ops.gather(x, Tensor(indices // top_k), 0))
            for expert, indices in zip(used, np.split(order, starts[1:]), strict=True)
        ]
        by_token = ops.gather(ops.cat(results), Tensor(np.argsort(order).reshape(-1, top_k)), 0)
        routed = (by_token * weights[..., None]).sum(1)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class DeepseekV3(Decoder):
    """The Cell that `--model-impl mindspore` selects for `DeepseekV3ForCausalLM`."""

    def __init__(self, config: Any, rank: Rank) -> None:
        def make_layer(index: int) -> Layer:
            is_dense = index < config.first_k_dense_replace
            mlp = Mlp(config, rank, config.intermediate_size) if is_dense else MoE(config, rank)
            return Layer(config, rank, SelfAttention(config, rank), mlp)

        interleaved = getattr(config, "rope_interleave", True)
        rotary = Rotary(config, config.qk_rope_head_dim, interleaved)
        super().__init__(config, rank, rotary, make_layer)
