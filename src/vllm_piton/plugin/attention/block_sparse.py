"""Block-sparse GQA, as in MiniMax M3: an indexer selects blocks of keys for each token and KV head.

The keys and values are in an ordinary paged KV cache, and the indexer's keys in a DSA cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from vllm_piton import ops
from vllm_piton.attention_metadata.block_sparse import BlockSelection, SelectedKeys
from vllm_piton.batch.inputs import PagedAttentionInputs
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.plugin.attention.backend import record_attention_inputs
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.dsa import indexer_cache_dtype
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec, LayerSpec


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockSparseLayerSpec(LayerSpec):
    """The spec of a GQA layer whose tokens attend only to the blocks that an indexer selects."""

    selection: BlockSelection


class BlockSparseInputs(NamedTuple):
    """The metadata of a block-sparse layer."""

    paged: PagedAttentionInputs | None
    selected: SelectedKeys


def require_whole_blocks(selection: BlockSelection, block_size: int) -> None:
    """Raise `StartupError` unless a sparse block consists of KV cache blocks of `block_size`."""
    if selection.block_size % block_size:
        raise StartupError(
            f"This model's block-sparse attention selects blocks of {selection.block_size} tokens, "
            f"which KV cache blocks of {block_size} do not divide. Set --block-size to "
            f"{selection.block_size}."
        )


class BlockSparseAttention(nn.Module):
    """Makes the GQA layer `attn` block-sparse, with an indexer that has one head per KV head."""

    def __init__(
        self, config: VllmConfig, attn: Attention, selection: BlockSelection, index_head_size: int
    ) -> None:
        super().__init__()
        require_whole_blocks(selection, config.cache_config.block_size)
        self.attn = attn
        impl: Any = attn.impl
        impl.spec = BlockSparseLayerSpec(**vars(impl.spec), selection=selection)
        # As in vLLM, this indexer's keys do not follow `--kv-cache-dtype`.
        is_default = config.attention_config.indexer_kv_dtype == "auto"
        spec = DSALayerSpec(
            kv_cache_dtype="auto" if is_default else indexer_cache_dtype(config),
            head_size=index_head_size,
        )
        self._index_cache = DSACache(config, f"{attn.layer_name}.index_cache", spec)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, index_query: Tensor, index_key: Tensor
    ) -> Tensor:
        """Cache the step's keys and values, and return the output, in the shape of `query`.

        Each argument is [num_tokens, heads, head_size], with its own sizes. `index_key` has one
        head, and `index_query` as many as `key`.
        """
        impl: Any = self.attn.impl
        out = query.new_empty(query.shape)
        # The profile run and the start-up probe come before the KV cache is allocated.
        if not (index_cache := self._index_cache.cache):
            record_attention_inputs(query, key, value, index_query, index_key)
            return out.zero_()
        block_size, top_k, num_local_blocks = impl.spec.selection
        lookup = self._index_cache.write_kv(index_key.flatten(1)).lookup
        keys = index_cache.keys, index_cache.token_scales
        topk_blocks = ops.block_topk(
            index_query, *keys, *lookup, block_size, num_local_blocks, top_k
        )

        by_layer: Any = get_forward_context().attn_metadata
        paged, selected = by_layer[self.attn.layer_name]
        cache: LayerKVCache = impl.cache
        ops.write_kv_cache(key, value, *cache, paged.slot_mapping)
        impl.notify_kv_written()
        table = paged.lookup.block_table
        arguments: Any = *cache, *selected, table, topk_blocks, block_size, impl.scale
        ops.block_sparse_attention(out, query, *arguments)
        return out
