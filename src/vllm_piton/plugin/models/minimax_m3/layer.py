"""A decoder layer of MiniMax M3: full or block-sparse GQA, and then a dense MLP or an MoE."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    MinimaxM3QKVParallelLinearWithIndexer,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.utils import extract_layer_index

from vllm_piton import ops
from vllm_piton.plugin.attention.block_sparse import BlockSparseAttention
from vllm_piton.plugin.models.deepseek_v4.attention import float32_parameter
from vllm_piton.plugin.models.minimax_m3 import config as m3


class _Attention(nn.Module):
    """GQA with a norm on each head of the queries and keys, and an indexer if `is_sparse`."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str, is_sparse: bool) -> None:
        super().__init__()
        self._head_size = head_size = hf_config.head_dim
        hidden_size, total_heads = hf_config.hidden_size, hf_config.num_attention_heads
        sizes = hidden_size, head_size, total_heads, hf_config.num_key_value_heads
        self.qkv_proj = (
            MinimaxM3QKVParallelLinearWithIndexer(
                *sizes, hf_config.index_n_heads, head_size, prefix=f"{prefix}.qkv_proj"
            )
            if is_sparse
            else QKVParallelLinear(*sizes, bias=False, prefix=f"{prefix}.qkv_proj")
        )
        self.o_proj = RowParallelLinear(
            total_heads * head_size, hidden_size, bias=False, prefix=f"{prefix}.o_proj"
        )
        self.q_norm = GemmaRMSNorm(head_size, hf_config.rms_norm_eps)
        self.k_norm = GemmaRMSNorm(head_size, hf_config.rms_norm_eps)
        self.rotary_emb = get_rope(
            head_size,
            max_position=hf_config.max_position_embeddings,
            rope_parameters=hf_config.rope_parameters,
        )
        num_heads, num_kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        # The heads in the output of `qkv_proj`: query, key, value, and the indexer's query and key.
        self._head_counts = [num_heads, num_kv_heads, num_kv_heads]
        self.attn: Any = Attention(
            num_heads,
            head_size,
            head_size**-0.5,
            num_kv_heads=num_kv_heads,
            cache_config=config.cache_config,
            prefix=f"{prefix}.attn",
        )
        if is_sparse:
            self._head_counts += [num_kv_heads, 1]
            self.index_q_norm = GemmaRMSNorm(head_size, hf_config.rms_norm_eps)
            self.index_k_norm = GemmaRMSNorm(head_size, hf_config.rms_norm_eps)
            selection = m3.block_selection(hf_config)
            self.attn = BlockSparseAttention(config, self.attn, selection, head_size)

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        heads = self.qkv_proj(x)[0].unflatten(1, (-1, self._head_size))
        query, key, value, *index = heads.split(self._head_counts, dim=1)
        query, key = self.rotary_emb(positions, self.q_norm(query), self.k_norm(key))
        if index:
            normed = self.index_q_norm(index[0]), self.index_k_norm(index[1])
            out = self.attn(query, key, value, *self.rotary_emb(positions, *normed)).flatten(1)
        else:
            out = self.attn(query.flatten(1), key.flatten(1), value.flatten(1))
        return self.o_proj(out)[0]


class _MLP(nn.Module):
    """An MLP with gpt-oss's clamped SwiGLU."""

    def __init__(self, hf_config: Any, size: int, prefix: str, reduce_results: bool = True) -> None:
        super().__init__()
        hidden_size, self._limit = hf_config.hidden_size, hf_config.swiglu_limit
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden_size, [size] * 2, bias=False, prefix=f"{prefix}.gate_up_proj"
        )
        self.down_proj = RowParallelLinear(
            size,
            hidden_size,
            bias=False,
            reduce_results=reduce_results,
            prefix=f"{prefix}.down_proj",
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x)[0].chunk(2, dim=1)
        gate = ops.activation(gate.clamp(max=self._limit), "quick_gelu")
        return self.down_proj(gate * (up.clamp(-self._limit, self._limit) + 1))[0]


class _MoE(nn.Module):
    """Routed experts and a shared one. The router has sigmoid scores and a correction bias."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        num_experts = hf_config.num_local_experts
        self.gate = ReplicatedLinear(
            hf_config.hidden_size,
            num_experts,
            bias=False,
            params_dtype=torch.float32,
            prefix=f"{prefix}.gate",
        )
        self.e_score_correction_bias = float32_parameter(num_experts)
        self.shared_experts = _MLP(
            hf_config,
            hf_config.shared_intermediate_size,
            f"{prefix}.shared_experts",
            reduce_results=False,
        )
        self.experts = FusedMoEFactory(
            shared_experts=self.shared_experts,
            gate=self.gate,
            num_experts=num_experts,
            top_k=hf_config.num_experts_per_tok,
            hidden_size=hf_config.hidden_size,
            intermediate_size=hf_config.intermediate_size,
            renormalize=True,
            scoring_func="sigmoid",
            e_score_correction_bias=self.e_score_correction_bias,
            routed_scaling_factor=hf_config.routed_scaling_factor,
            activation="swigluoai_uninterleave",
            swiglu_limit=hf_config.swiglu_limit,
            ckpt_names=("w1", "w2", "w3"),
            enable_eplb=config.parallel_config.enable_eplb,
            num_redundant_experts=config.parallel_config.eplb_config.num_redundant_experts or 0,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(hidden_states=x, router_logits=x)


class DecoderLayer(nn.Module):
    """One layer, whose modules have the names of the published checkpoint."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        index = extract_layer_index(prefix)
        is_sparse = m3.is_sparse_layer(hf_config, index)
        self.self_attn = _Attention(config, hf_config, f"{prefix}.self_attn", is_sparse)
        self._has_experts = m3.has_experts(hf_config, index)
        if self._has_experts:
            self.block_sparse_moe = _MoE(config, hf_config, f"{prefix}.block_sparse_moe")
        else:
            self.mlp = _MLP(hf_config, hf_config.dense_intermediate_size, f"{prefix}.mlp")
        self.input_layernorm = GemmaRMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
        self.post_attention_layernorm = GemmaRMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)

    def forward(
        self, positions: Tensor, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual that it is yet to be added to.

        `x` and `residual` are those of the layer before, or the embeddings and None.
        """
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        return (self.block_sparse_moe if self._has_experts else self.mlp)(x), residual
