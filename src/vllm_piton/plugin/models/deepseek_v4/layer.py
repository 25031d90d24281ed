"""One layer of DeepSeek V4: attention, then experts, each between hyper-connections."""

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
from vllm_piton.plugin.models.deepseek_v4.attention import Attention, floats
from vllm_piton.plugin.models.deepseek_v4.sizes import Sizes


class HyperConnection(nn.Module):
    def __init__(self, model: Any, only_enters: bool = False) -> None:
        super().__init__()
        streams = model.hc_mult
        self._logits = (2 + streams) * streams
        logits, scales = (streams, 1) if only_enters else (self._logits, 3)
        self.fn = floats(logits, streams * model.hidden_size)
        self.scale = floats(scales)
        self.base = floats(logits)
        self._options = model.rms_norm_eps, model.hc_eps, model.hc_sinkhorn_iters

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        weight, scales, offsets = self.fn.data, self.scale.data, self.base.data
        if missing := self._logits - len(offsets):
            weight = functional.pad(weight, (0, 0, 0, missing))
            offsets = functional.pad(offsets, (0, missing))
            scales = scales.repeat(3)
        return ops.hyper_connection_pre(streams, weight, scales, offsets, *self._options)


class SharedExpert(nn.Module):
    def __init__(self, model: Any, prefix: str) -> None:
        super().__init__()
        inner = model.moe_intermediate_size * model.n_shared_experts
        self._limit = model.swiglu_limit
        self.w1_w3 = MergedColumnParallelLinear(
            model.hidden_size, [inner] * 2, False, prefix=f"{prefix}.w1_w3"
        )
        self.w2 = RowParallelLinear(
            inner, model.hidden_size, False, reduce_results=False, prefix=f"{prefix}.w2"
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1_w3(x)[0].chunk(2, dim=-1)
        opening = ops.activation(gate.clamp(max=self._limit), "silu")
        return self.w2(opening * up.clamp(-self._limit, self._limit))[0]


class Experts(nn.Module):
    """In the first layers, a table gives each token's experts."""

    def __init__(self, sizes: Sizes, layer: int, prefix: str) -> None:
        super().__init__()
        model, parallel = sizes.model, sizes.engine.parallel_config
        count, top_k = model.n_routed_experts, model.num_experts_per_tok
        self.gate = ReplicatedLinear(model.hidden_size, count, False, prefix=f"{prefix}.gate")
        table = correction = None
        if sizes.is_hashed(layer):
            blank = torch.zeros(model.vocab_size, top_k, dtype=torch.int32)
            self.gate.tid2eid = table = nn.Parameter(blank, requires_grad=False)
        else:
            self.gate.correction = correction = floats(count)
        self.shared_experts = SharedExpert(model, f"{prefix}.shared_experts")
        self.experts = FusedMoEFactory(
            shared_experts=self.shared_experts,
            gate=self.gate,
            num_experts=count,
            top_k=top_k,
            hidden_size=model.hidden_size,
            intermediate_size=model.moe_intermediate_size,
            renormalize=model.norm_topk_prob,
            prefix=f"{prefix}.experts",
            scoring_func=model.scoring_func,
            routed_scaling_factor=model.routed_scaling_factor,
            e_score_correction_bias=correction,
            hash_indices_table=table,
            swiglu_limit=model.swiglu_limit,
            enable_eplb=parallel.enable_eplb,
            num_redundant_experts=parallel.eplb_config.num_redundant_experts or 0,
            ckpt_names=("w1", "w2", "w3"),
        )

    def forward(self, x: Tensor, token_ids: Tensor) -> Tensor:
        return self.experts(hidden_states=x, router_logits=x, input_ids=token_ids)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, layer: int, prefix: str) -> None:
        super().__init__()
        model = sizes.model
        self.attn = Attention(sizes, layer, f"{prefix}.attn")
        self.ffn = Experts(sizes, layer, f"{prefix}.ffn")
        self.attn_norm, self.ffn_norm = (
            RMSNorm(model.hidden_size, model.rms_norm_eps) for _ in range(2)
        )
        self.hc_attn, self.hc_ffn = HyperConnection(model), HyperConnection(model)

    def forward(self, streams: Tensor, token_ids: Tensor, positions: Tensor) -> Tensor:
        x, mixing = self.hc_attn(streams)
        streams = ops.hyper_connection_post(
            streams, self.attn(self.attn_norm(x), positions), mixing
        )
        x, mixing = self.hc_ffn(streams)
        return ops.hyper_connection_post(streams, self.ffn(self.ffn_norm(x), token_ids), mixing)
