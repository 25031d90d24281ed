"""DeepSeek V4's attention: a sliding window of recent tokens, plus compressed KV entries.

Each compressed entry pools several tokens. The compressor's inputs wait in a sliding window cache
of their own, addressed by position like any KV cache. So prefix caching, speculative decoding and
KV transfer need no special case for them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_piton import ops
from vllm_piton.attention_metadata.dsa import DSALookup, DSAMetadata
from vllm_piton.errors import StartupError
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.dsa import attend, indexer_cache_dtype, select_topk
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec
from vllm_piton.plugin.attention.mla import LinearByHead
from vllm_piton.plugin.models.deepseek_v4.config import V4Config

_NO_BIAS: dict[str, Any] = {"bias": False, "return_bias": False}


def float32_parameter(*shape: int) -> nn.Parameter:
    """Return an uninitialized parameter that is float32 whatever the model's dtype."""
    return nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


class Compressor(nn.Module):
    """Pools every `compress_ratio` tokens into one entry of `head_size` in its cache, `entries`."""

    def __init__(
        self,
        config: V4Config,
        layer: int,
        head_size: int,
        kv_cache_dtype: str,
        prefix: str,
        for_indexer: bool = False,
    ) -> None:
        super().__init__()
        self._ratio, self._head_size = config.compress_ratio(layer), head_size
        # In a layer with an indexer, an entry also pools the tokens of the entry before it.
        overlap = 1 + config.has_indexer(layer)
        self.wkv_wgate = MergedColumnParallelLinear(
            config.hf_config.hidden_size,
            [overlap * head_size] * 2,
            prefix=f"{prefix}.wkv_wgate",
            disable_tp=True,
            **_NO_BIAS,
        )
        self.ape = float32_parameter(self._ratio, overlap * head_size)
        self.norm = RMSNorm(head_size, config.hf_config.rms_norm_eps)
        self.rope = config.ropes["compress"]
        recent = DSALayerSpec(
            head_size=2 * overlap * head_size,
            block_size=config.window_block_size // overlap,
            sliding_window=overlap * self._ratio,
        )
        entries = DSALayerSpec(
            kv_cache_dtype=kv_cache_dtype,
            head_size=head_size,
            block_size=config.block_size,
            compress_ratio=self._ratio,
            allows_dsa_cp=for_indexer,
        )
        self._recent = DSACache(config.vllm_config, f"{prefix}.recent", recent)
        self.entries = DSACache(config.vllm_config, f"{prefix}.entries", entries)

    def forward(self, x: Tensor, positions: Tensor) -> DSAMetadata:
        """Cache the entries that this step's tokens complete, and return that cache's metadata."""
        assert self._recent.cache
        recent = self._recent.write_kv(self.wkv_wgate(x))
        pooled = x.new_empty(x.shape[0], self._head_size)
        ops.compress_kv(pooled, self._recent.cache.keys, *recent.lookup, self.ape)
        # An entry has the position of its first token. The ratio is a power of two.
        entry = self.rope(self.norm(pooled).unsqueeze(1), positions & -self._ratio)
        return self.entries.write_kv(entry.flatten(1))


class Indexer(nn.Module):
    """The lightning indexer, which scores compressed entries by keys from its own `Compressor`."""

    def __init__(self, config: V4Config, layer: int, prefix: str) -> None:
        super().__init__()
        hf_config, cache_dtype = config.hf_config, indexer_cache_dtype(config.vllm_config)
        self._num_heads = hf_config.index_n_heads
        self._top_k = hf_config.index_topk
        head_size = hf_config.index_head_dim
        self.wq_b = ReplicatedLinear(
            hf_config.q_lora_rank, self._num_heads * head_size, prefix=f"{prefix}.wq_b", **_NO_BIAS
        )
        self.weights_proj = ReplicatedLinear(
            hf_config.hidden_size, self._num_heads, prefix=f"{prefix}.weights_proj", **_NO_BIAS
        )
        self.compressor = Compressor(
            config, layer, head_size, cache_dtype, f"{prefix}.compressor", for_indexer=True
        )

    @property
    def dsa_cp_projections(self) -> tuple[nn.Module, ...]:
        """The linear layers that get only this rank's tokens under `enable_dsa_cp`."""
        return self.wq_b, self.weights_proj

    def forward(self, x: Tensor, q_c: Tensor, positions: Tensor) -> Tensor:
        """Return the indices [num_tokens, index_topk] of the entries that each token attends to.

        `x` is the hidden states, and `q_c` is the compressed query [num_tokens, q_lora_rank].
        """
        metadata, k_cache = self.compressor(x, positions), self.compressor.entries
        dsa_cp = k_cache.spec.dsa_cp_group
        query = self.wq_b(dsa_cp.local_tokens(q_c)).unflatten(1, (self._num_heads, -1))
        query = self.compressor.rope(
            query, metadata.dsa_cp_positions if dsa_cp.size > 1 else positions
        )
        weights = self.weights_proj(dsa_cp.local_tokens(x))
        topk = select_topk(k_cache, query, weights, metadata.dsa_cp_lookup, self._top_k)
        return dsa_cp.all_gather_tokens(topk)


class GroupedOutput(nn.Module):
    """The low-rank output projection: `wo_a` for each group of heads, then one `wo_b` for all."""

    def __init__(self, hf_config: Any, prefix: str) -> None:
        super().__init__()
        num_groups, o_lora_rank = hf_config.o_groups, hf_config.o_lora_rank
        if num_groups % (tp_size := get_tensor_model_parallel_world_size()):
            raise StartupError(
                f"--tensor-parallel-size is {tp_size}, but must divide this model's {num_groups} "
                "groups of heads (o_groups)."
            )
        group_size = hf_config.num_attention_heads * hf_config.head_dim // num_groups
        self.wo_a = LinearByHead(group_size, num_groups, o_lora_rank, f"{prefix}.wo_a")
        self.wo_b = RowParallelLinear(
            num_groups * o_lora_rank, hf_config.hidden_size, prefix=f"{prefix}.wo_b", **_NO_BIAS
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map [num_tokens, num_heads * head_dim] to [num_tokens, hidden_size]."""
        return self.wo_b(self.wo_a(x))


class _WindowCache(DSACache):
    """A layer's sliding window, which attention reads along with `num_block_tokens` tokens more.

    A DSpark block sees the window of the token before it. So all layers have vLLM keep the same
    tokens, and are in one KV cache group.
    """

    def __init__(self, config: V4Config, name: str, num_block_tokens: int) -> None:
        self._num_kept = config.hf_config.sliding_window
        spec = DSALayerSpec(
            kv_cache_dtype=config.vllm_config.cache_config.cache_dtype,
            head_size=config.hf_config.head_dim,
            block_size=config.window_block_size,
            sliding_window=self._num_kept + num_block_tokens,
        )
        super().__init__(config.vllm_config, name, spec)

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        vllm_spec = super().get_kv_cache_config(config).spec
        return SlidingWindowManager.layer_config(vllm_spec, sliding_window=self._num_kept)


class Attention(nn.Module):
    """MQA with attention sinks, over a sliding window and any compressed entries. K is also V."""

    def __init__(self, config: V4Config, layer: int, prefix: str) -> None:
        super().__init__()
        hf_config, cache_dtype = config.hf_config, config.vllm_config.cache_config.cache_dtype
        num_heads, head_size = hf_config.num_attention_heads, hf_config.head_dim
        self._q_kv_sizes, self._epsilon = [hf_config.q_lora_rank, head_size], hf_config.rms_norm_eps
        self.wq_a_wkv = MergedColumnParallelLinear(
            hf_config.hidden_size,
            self._q_kv_sizes,
            prefix=f"{prefix}.wq_a_wkv",
            disable_tp=True,
            **_NO_BIAS,
        )
        self.q_norm, self.kv_norm = (RMSNorm(size, self._epsilon) for size in self._q_kv_sizes)
        self.wq_b = ColumnParallelLinear(
            hf_config.q_lora_rank, num_heads * head_size, prefix=f"{prefix}.wq_b", **_NO_BIAS
        )
        self.attn_sink = float32_parameter(num_heads // get_tensor_model_parallel_world_size())
        set_weight_attrs(self.attn_sink, {"weight_loader": sharded_weight_loader(0)})
        self.grouped_output = GroupedOutput(hf_config, prefix)
        self.rope = config.ropes["compress" if config.compress_ratio(layer) else "main"]
        self._window = _WindowCache(config, f"{prefix}.window", config.num_block_tokens)
        self.compressor: Compressor | None = None
        if config.compress_ratio(layer):
            self.compressor = Compressor(
                config, layer, head_size, cache_dtype, f"{prefix}.compressor"
            )
        self.indexer = (
            Indexer(config, layer, f"{prefix}.indexer") if config.has_indexer(layer) else None
        )

    def forward(self, x: Tensor, positions: Tensor, block_ends: Tensor | None = None) -> Tensor:
        """Map hidden states [num_tokens, hidden_size] to the layer's output of the same shape.

        In DSpark, a token also sees the later tokens of its block, which ends before `block_ends`.
        """
        q_c, key = self.wq_a_wkv(x).split(self._q_kv_sizes, dim=1)
        q_c = self.q_norm(q_c)
        query = self.wq_b(q_c).unflatten(1, (-1, key.shape[1]))
        out = query = self.rope(ops.rms_norm(query, None, self._epsilon), positions)
        # The profile run comes before the KV cache is allocated.
        if self._window.cache:
            window = self._window.write_kv(self._finished_key(key, positions)).lookup
            if block_ends is not None:
                window = window._replace(num_entries=block_ends)
            out = self._attend(x, q_c, query, window, positions)
        # The keys are also the values, so the output carries their RoPE, which is undone here.
        return self.grouped_output(self.rope(out, positions, inverse=True).flatten(1))

    def write_context_kv(self, x: Tensor, positions: Tensor, running: "Attention") -> None:
        """Cache the keys of `x` [num_tokens, hidden_size] during another model's forward pass.

        They go to the same slots as those of that model's layer `running`.
        """
        # The profile run comes before the KV cache is allocated.
        if cache := self._window.cache:
            _, key = self.wq_a_wkv(x).split(self._q_kv_sizes, dim=1)
            running._window.metadata.write_kv(cache, self._finished_key(key, positions))

    def _finished_key(self, key: Tensor, positions: Tensor) -> Tensor:
        return self.rope(self.kv_norm(key).unsqueeze(1), positions).flatten(1)

    def _attend(
        self, x: Tensor, q_c: Tensor, query: Tensor, window: DSALookup, positions: Tensor
    ) -> Tensor:
        num_tokens, num_heads, head_size = query.shape
        scale = head_size**-0.5
        if not self.compressor:
            return attend(self._window, query, window, scale, sinks=self.attn_sink)
        compressed = self.compressor(x, positions).lookup
        topk = self.indexer(x, q_c, positions) if self.indexer else None
        partials = query.new_empty(num_tokens, 2, num_heads, head_size)
        lses = query.new_empty((num_tokens, 2, num_heads), dtype=torch.float32)
        out = query.new_empty(query.shape)
        first = partials[:, 0], lses[:, 0]
        attend(self._window, query, window, scale, sinks=self.attn_sink, into=first)
        second = partials[:, 1], lses[:, 1]
        attend(self.compressor.entries, query, compressed, scale, topk_indices=topk, into=second)
        ops.merge_attention(out, None, partials, lses)
        return out
