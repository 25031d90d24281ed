"""DeepSeek V3: latent attention, and experts that are chosen among groups."""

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
from vllm_piton.mindspore.rotary import Rotary, Turn


def _scale(config: Any) -> float:
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return scale
    return scale * (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2


class SelfAttention(nn.Cell):
    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        width, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, self.query_rank = config.kv_lora_rank, config.q_lora_rank
        if self.query_rank:
            self.q_a_proj = Linear(rank, width, self.query_rank, bias)
            self.q_a_layernorm = RmsNorm(rank, self.query_rank, config.rms_norm_eps)
            self.q_b_proj = Linear(rank, self.query_rank, heads * (plain + rotary), parts=rank.size)
        else:
            self.q_proj = Linear(rank, width, heads * (plain + rotary), parts=rank.size)
        self.kv_a_proj_with_mqa = Linear(rank, width, latent + rotary, bias)
        self.kv_a_layernorm = RmsNorm(rank, latent, config.rms_norm_eps)
        self.kv_b_proj = Linear(rank, latent, heads * (plain + value), parts=rank.size)
        self.o_proj = PartialLinear(rank, heads * value, width, bias)
        expansion = self.kv_b_proj.weight
        self.attend = rank.latent_attention(heads, plain, rotary, expansion, _scale(config))

    def construct(self, x: Tensor, turn: Turn) -> Tensor:
        attend, rows = self.attend, x.shape[0]
        if self.query_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            query = self.q_proj(x)
        query, cached = query.reshape(rows, attend.heads, -1), self.kv_a_proj_with_mqa(x)
        query = ops.cat(
            (query[..., : attend.plain_size], turn(query[..., attend.plain_size :])), -1
        )
        latent = self.kv_a_layernorm(cached[:, : attend.latent_size])
        rotary_key = turn(cached[:, None, attend.latent_size :])
        return self.o_proj(attend(query, latent, rotary_key))


class Router(nn.Cell):
    """In float32, since a rounding would change which experts run."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        if (config.topk_method, config.scoring_func) != ("noaux_tc", "sigmoid"):
            raise StartupError(
                f"Piton's MindSpore DeepSeek V3 cannot route by {config.topk_method} and "
                f"{config.scoring_func}. Leave out --model-impl."
            )
        experts, self.config = config.n_routed_experts, config
        self.weight = parameter(mindspore.float32, experts, config.hidden_size)
        self.e_score_correction_bias = parameter(mindspore.float32, experts)
        self.multiply = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights."""
        config, rows = self.config, x.shape[0]
        scores = ops.sigmoid(self.multiply(x.astype(mindspore.float32), self.weight))
        grouped = (scores + self.e_score_correction_bias).reshape(rows, config.n_group, -1)
        merits = ops.topk(grouped, 2)[0].sum(-1)
        least = ops.topk(merits, config.topk_group)[0][:, -1:]
        allowed = ops.masked_fill(grouped, (merits < least)[..., None], -math.inf)
        _, experts = ops.topk(allowed.reshape(rows, -1), config.num_experts_per_tok)
        weights = ops.gather_elements(scores, 1, experts)
        if config.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return experts, (weights * config.routed_scaling_factor).astype(x.dtype)


class Mixture(nn.Cell):
    """Every rank has its share of each expert's width, and gives its summand."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        width, self.gate = config.moe_intermediate_size, Router(config)
        self.experts = nn.CellList(
            [Mlp(config, rank, width) for _ in range(config.n_routed_experts)]
        )
        shared = config.n_shared_experts
        self.shared_experts = Mlp(config, rank, width * shared) if shared else None

    def construct(self, x: Tensor) -> Tensor:
        experts, weights = self.gate(x)
        chosen, per_row = experts.asnumpy().ravel(), experts.shape[1]
        order = np.argsort(chosen, kind="stable")
        used, starts = np.unique(chosen[order], return_index=True)
        results = [
            self.experts[int(expert)](ops.gather(x, Tensor(places // per_row), 0))
            for expert, places in zip(used, np.split(order, starts[1:]), strict=True)
        ]
        by_row = ops.gather(ops.cat(results), Tensor(np.argsort(order).reshape(-1, per_row)), 0)
        routed = (by_row * weights[..., None]).sum(1)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class DeepseekV3(Decoder):
    def __init__(self, config: Any, rank: Rank) -> None:
        def layer(nth: int) -> Layer:
            is_dense = nth < config.first_k_dense_replace
            mlp = Mlp(config, rank, config.intermediate_size) if is_dense else Mixture(config, rank)
            return Layer(config, rank, SelfAttention(config, rank), mlp)

        interleaved = getattr(config, "rope_interleave", True)
        super().__init__(config, rank, Rotary(config, config.qk_rope_head_dim, interleaved), layer)
