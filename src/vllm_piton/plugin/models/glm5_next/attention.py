"""GLM-5.3's sparse attention: MLA without RoPE, over the pools of tokens that an indexer selects.

A pool is `index_kpool` consecutive tokens, and has one key in the indexer's cache. Until a pool is
complete, its tokens' keys wait in a sliding window cache, addressed by position like any KV cache.
So chunked prefill, speculative decoding and KV transfer need no special case for them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.layernorm import LayerNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

from vllm_piton import ops
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.dsa import indexer_cache_dtype, select_topk, share_topk
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec
from vllm_piton.plugin.models.deepseek_v4.attention import float32_parameter

# Of the indexer's layer norm, whatever `rms_norm_eps` is.
_KEY_EPSILON = 1e-6


def linear(cls: Any, prefix: str, *sizes: Any, bias: bool = False, **options: Any) -> Any:
    """Build one of vLLM's linear layers, whose `forward` returns only the output."""
    return cls(*sizes, bias=bias, prefix=prefix, return_bias=False, **options)


class PooledIndexer(nn.Module):
    """A lightning indexer that scores pools, each by a weighted mean of its tokens' keys."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        self._num_heads, self._head_size = hf_config.index_n_heads, hf_config.index_head_dim
        self._pool_size = pool_size = hf_config.index_kpool
        self._num_pools = hf_config.index_topk // pool_size
        query_size = self._num_heads * self._head_size
        self.wq_b = linear(ReplicatedLinear, f"{prefix}.wq_b", hf_config.q_lora_rank, query_size)
        # A token's key, the scores that weigh it within its pool, and the weights of its heads.
        self._sizes = [self._head_size, self._head_size, self._num_heads]
        self.wk_gate_weights_proj = linear(
            MergedColumnParallelLinear,
            f"{prefix}.wk_gate_weights_proj",
            hf_config.hidden_size,
            self._sizes,
            disable_tp=True,
        )
        self.k_norm = LayerNorm(self._head_size, _KEY_EPSILON)
        self.index_kpool_compress_ape = float32_parameter(pool_size, self._head_size)
        recent = DSALayerSpec(
            head_size=2 * self._head_size,
            sliding_window=pool_size,
            is_transient=True,
            allows_dsa_cp=True,
        )
        pools = DSALayerSpec(
            kv_cache_dtype=indexer_cache_dtype(config),
            head_size=self._head_size,
            compress_ratio=pool_size,
            dcp_size=config.parallel_config.decode_context_parallel_size,
            allows_dsa_cp=True,
        )
        self._recent = DSACache(config, f"{prefix}.recent", recent)
        self._pools = DSACache(config, f"{prefix}.k_cache", pools)

    @property
    def dsa_cp_projections(self) -> tuple[nn.Module, ...]:
        """The linear layers that get only this rank's tokens under `enable_dsa_cp`."""
        return (self.wq_b,)

    def forward(self, x: Tensor, q_c: Tensor) -> None:
        """Cache the step's keys, and select what each token attends to in the next MLA layers.

        That is its best pools, and the incomplete pool that it is part of. `x` is the hidden
        states, and `q_c` is MLA's compressed query [num_tokens, q_lora_rank].
        """
        # The profile run comes before the KV cache is allocated.
        if not self._recent.cache:
            return
        key, scores, weights = self.wk_gate_weights_proj(x).split(self._sizes, dim=1)
        recent = self._recent.write_kv(torch.cat((self.k_norm(key), scores), dim=1))
        pooled, bias = x.new_empty(x.shape[0], self._head_size), self.index_kpool_compress_ape
        ops.compress_kv(pooled, self._recent.cache.keys, *recent.lookup, bias)
        lookup, dsa_cp = self._pools.write_kv(pooled).dsa_cp_lookup, self._pools.spec.dsa_cp_group

        query = self.wq_b(dsa_cp.local_tokens(q_c)).unflatten(1, (self._num_heads, -1))
        # The published model scales the scores by positive constants, which cannot change a top-k.
        best = select_topk(
            self._pools, query, dsa_cp.local_tokens(weights), lookup, self._num_pools
        )
        share_topk(ops.expand_pools(best, recent.dsa_cp_lookup.num_entries, self._pool_size))


class SparseAttention(nn.Module):
    """Sparse MLA. Without `has_indexer`, it attends to what the latest indexer has selected."""

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str, has_indexer: bool) -> None:
        super().__init__()
        hidden_size, num_heads = hf_config.hidden_size, hf_config.num_attention_heads
        self._key_size = key_size = hf_config.qk_nope_head_dim
        value_size, bias = hf_config.v_head_dim, hf_config.attention_bias
        self._ranks = q_rank, kv_rank = [hf_config.q_lora_rank, hf_config.kv_lora_rank]
        self.fused_qkv_a_proj = linear(
            MergedColumnParallelLinear,
            f"{prefix}.fused_qkv_a_proj",
            hidden_size,
            self._ranks,
            bias=bias,
            disable_tp=True,
        )
        self.q_a_layernorm = RMSNorm(q_rank, hf_config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(kv_rank, hf_config.rms_norm_eps)
        self.q_b_proj = linear(
            ColumnParallelLinear, f"{prefix}.q_b_proj", q_rank, num_heads * key_size
        )
        self.kv_b_proj = linear(
            ColumnParallelLinear,
            f"{prefix}.kv_b_proj",
            kv_rank,
            num_heads * (key_size + value_size),
        )
        self.o_proj = linear(
            RowParallelLinear, f"{prefix}.o_proj", num_heads * value_size, hidden_size, bias=bias
        )
        self.indexer = (
            PooledIndexer(config, hf_config, f"{prefix}.indexer") if has_indexer else None
        )
        # Loading replaces this layer with a `PitonDSAAttention`.
        self.attn: nn.Module = MLAAttention(
            num_heads=num_heads // get_tensor_model_parallel_world_size(),
            scale=key_size**-0.5,
            qk_nope_head_dim=key_size,
            qk_rope_head_dim=0,
            v_head_dim=value_size,
            q_lora_rank=q_rank,
            kv_lora_rank=kv_rank,
            kv_b_proj=self.kv_b_proj,
            cache_config=config.cache_config,
            prefix=f"{prefix}.attn",
            use_sparse=True,
        )

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        """Map `x` [num_tokens, hidden_size] to the layer's output of the same shape."""
        q_c, kv_c = self.fused_qkv_a_proj(x).split(self._ranks, dim=1)
        q_c = self.q_a_layernorm(q_c)
        if self.indexer:
            self.indexer(x, q_c)
        query = self.q_b_proj(q_c).unflatten(1, (-1, self._key_size))
        return self.o_proj(self.attn(query, self.kv_a_layernorm(kv_c), None))
