"""A row attends to a window of the latest tokens, and to entries that each stand for several.

What is not yet compressed lies in a window of its own, by position like any other cache. So
prefixes, drafts and transfers need to know nothing of it.
"""

from typing import Any

import torch
from torch import Tensor, nn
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

from vllm_piton import ops
from vllm_piton.attention_metadata.dsa import DSAMetadata
from vllm_piton.errors import StartupError
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.dsa import attend, choose, index_cache_dtype
from vllm_piton.plugin.attention.mla import LinearByHead
from vllm_piton.plugin.layers.finegrained_tp import mark_token_sharded
from vllm_piton.plugin.models.deepseek_v4.sizes import Sizes

_PLAIN: dict[str, Any] = {"bias": False, "return_bias": False}


def floats(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


class Compressor(nn.Module):
    def __init__(self, sizes: Sizes, layer: int, width: int, cache_dtype: str, prefix: str) -> None:
        super().__init__()
        self._ratio, self._width, turns = sizes.ratio(layer), width, 1 + sizes.is_indexed(layer)
        self.wkv_wgate = MergedColumnParallelLinear(
            sizes.model.hidden_size,
            [turns * width] * 2,
            prefix=f"{prefix}.wkv_wgate",
            disable_tp=True,
            **_PLAIN,
        )
        self.ape = floats(self._ratio, turns * width)
        self.norm = RMSNorm(width, sizes.model.rms_norm_eps)
        self.rotation = sizes.rotations["compress"]
        self._recent = DSACache(
            f"{prefix}.recent",
            (2 * turns * width, 0),
            "auto",
            sizes.window_block_size // turns,
            window=turns * self._ratio,
        ).enlisted(sizes.engine)
        self.entries = DSACache(
            f"{prefix}.entries", (width, 0), cache_dtype, sizes.block_size, self._ratio
        ).enlisted(sizes.engine)

    def forward(self, x: Tensor, positions: Tensor) -> DSAMetadata:
        """Stores the entries that these rows complete."""
        assert self._recent.cache
        recent, pooled = self._recent.store(self.wkv_wgate(x)), x.new_empty(x.shape[0], self._width)
        ops.compress_kv(pooled, self._recent.cache.keys, *recent.looks, self.ape)
        entry = self.rotation(self.norm(pooled).unsqueeze(1), positions & -self._ratio)
        return self.entries.store(entry.flatten(1))


class Indexer(nn.Module):
    def __init__(self, sizes: Sizes, layer: int, prefix: str) -> None:
        super().__init__()
        model, cache_dtype = sizes.model, index_cache_dtype(sizes.engine)
        self._heads = model.index_n_heads
        self._top_k = model.index_topk
        width = model.index_head_dim
        self.wq_b = ReplicatedLinear(
            model.q_lora_rank, self._heads * width, prefix=f"{prefix}.wq_b", **_PLAIN
        )
        self.weights_proj = ReplicatedLinear(
            model.hidden_size, self._heads, prefix=f"{prefix}.weights_proj", **_PLAIN
        )
        self.compressor = Compressor(sizes, layer, width, cache_dtype, f"{prefix}.compressor")

    def look_with(self, lookers: Group) -> None:
        self.compressor.entries.lookers = lookers
        mark_token_sharded(lookers, self.wq_b, self.weights_proj)

    def forward(self, x: Tensor, compressed_query: Tensor, positions: Tensor) -> Tensor:
        inputs, keys = self.compressor(x, positions), self.compressor.entries
        own_rows = keys.lookers.local_tokens
        query = self.wq_b(own_rows(compressed_query)).unflatten(1, (self._heads, -1))
        query = self.compressor.rotation(
            query, inputs.own_positions if keys.lookers.size > 1 else positions
        )
        chosen = choose(keys, query, self.weights_proj(own_rows(x)), inputs.own_looks, self._top_k)
        return keys.lookers.all_gather_tokens(chosen)


class GroupedOutput(nn.Module):
    """Each group of heads goes down to a low rank, and all of those to the model's width."""

    def __init__(self, model: Any, prefix: str) -> None:
        super().__init__()
        groups, rank = model.o_groups, model.o_lora_rank
        if groups % (ranks := get_tensor_model_parallel_world_size()):
            raise StartupError(
                f"--tensor-parallel-size is {ranks}, but must divide this model's {groups} "
                "groups of heads."
            )
        self.wo_a = LinearByHead(
            model.num_attention_heads * model.head_dim // groups, groups, rank, f"{prefix}.wo_a"
        )
        self.wo_b = RowParallelLinear(
            groups * rank, model.hidden_size, prefix=f"{prefix}.wo_b", **_PLAIN
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.wo_b(self.wo_a(x))


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, layer: int, prefix: str) -> None:
        super().__init__()
        model, cache_dtype = sizes.model, sizes.engine.cache_config.cache_dtype
        self._widths, self._epsilon = [model.q_lora_rank, model.head_dim], model.rms_norm_eps
        heads, width = model.num_attention_heads, model.head_dim
        self.wq_a_wkv = MergedColumnParallelLinear(
            model.hidden_size, self._widths, prefix=f"{prefix}.wq_a_wkv", disable_tp=True, **_PLAIN
        )
        self.q_norm, self.kv_norm = (RMSNorm(each, self._epsilon) for each in self._widths)
        self.wq_b = ColumnParallelLinear(
            model.q_lora_rank, heads * width, prefix=f"{prefix}.wq_b", **_PLAIN
        )
        self.attn_sink = floats(heads // get_tensor_model_parallel_world_size())
        set_weight_attrs(self.attn_sink, {"weight_loader": sharded_weight_loader(0)})
        self.grouped_output = GroupedOutput(model, prefix)
        self.rotation = sizes.rotations["compress" if sizes.ratio(layer) else "main"]
        self._window = DSACache(
            f"{prefix}.window",
            (width, 0),
            cache_dtype,
            sizes.window_block_size,
            window=model.sliding_window,
        ).enlisted(sizes.engine)
        self.compressor: Compressor | None = None
        if sizes.ratio(layer):
            self.compressor = Compressor(sizes, layer, width, cache_dtype, f"{prefix}.compressor")
        self.indexer = (
            Indexer(sizes, layer, f"{prefix}.indexer") if sizes.is_indexed(layer) else None
        )

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        compressed_query, key = self.wq_a_wkv(x).split(self._widths, dim=1)
        compressed_query = self.q_norm(compressed_query)
        query = self.wq_b(compressed_query).unflatten(1, (-1, key.shape[1]))
        out = query = self.rotation(ops.rms_norm(query, None, self._epsilon), positions)
        # A step is measured before there is a cache.
        if self._window.cache:
            key = self.rotation(self.kv_norm(key).unsqueeze(1), positions)
            out = self._attend(x, compressed_query, query, key.flatten(1), positions)
        # The keys are the values too, so the result has their turn in it.
        return self.grouped_output(self.rotation(out, positions, back=True).flatten(1))

    def _attend(
        self, x: Tensor, compressed_query: Tensor, query: Tensor, key: Tensor, positions: Tensor
    ) -> Tensor:
        (rows, heads, width), near = query.shape, self._window.store(key).looks
        scale = width**-0.5
        if not self.compressor:
            return attend(self._window, query, near, scale, sinks=self.attn_sink)
        far = self.compressor(x, positions).looks
        chosen = self.indexer(x, compressed_query, positions) if self.indexer else None
        parts = query.new_empty(rows, 2, heads, width)
        sums = query.new_empty((rows, 2, heads), dtype=torch.float32)
        out = query.new_empty(query.shape)
        attend(
            self._window, query, near, scale, sinks=self.attn_sink, into=(parts[:, 0], sums[:, 0])
        )
        attend(
            self.compressor.entries,
            query,
            far,
            scale,
            chosen=chosen,
            into=(parts[:, 1], sums[:, 1]),
        )
        ops.merge_attention(out, None, parts, sums)
        return out
