"""KV caches that Piton registers with vLLM itself, outside any `Attention` layer: SSM and DSA."""

from typing import Any, Self

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MambaSpec, MLAAttentionSpec

from vllm_piton.attention_metadata.dsa import DSAMetadata
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec, KVCacheLayer, LayerSpec, SSMLayerSpec


class CustomCache(KVCacheLayer):
    """A cache that acts as both an attention layer and its `impl`, so that it is given blocks.

    The constructor registers it under `name` in vLLM's `static_forward_context`, where it replaces
    any layer of that name.
    """

    kv_sharing_target_layer_name = None

    def __init__(self, config: VllmConfig, name: str, spec: LayerSpec) -> None:
        self.name, self.spec = name, spec
        config.compilation_config.static_forward_context[name] = self

    @property
    def impl(self) -> Self:
        """This object, so that `layer.impl` is a `KVCacheLayer` for every kind of layer."""
        return self

    @property
    def is_replicated(self) -> bool:
        """Whether each DCP rank holds all of this cache, and not a shard."""
        return True

    @property
    def metadata(self) -> Any:
        """The running step's `SSMMetadata` or `DSAMetadata` for this cache."""
        by_layer: Any = get_forward_context().attn_metadata
        return by_layer[self.name]

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        """Describe the cache to vLLM. `kv_cache.layer_configs` adds the `page_size_bytes`."""
        raise NotImplementedError


class SSMCache(CustomCache):
    """The `ssm_state` and `conv_state` of one SSM layer, in blocks of vLLM's `MambaManager`."""

    spec: SSMLayerSpec

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        cache_config = config.cache_config
        assert cache_config.mamba_block_size
        page_size = cache_config.mamba_page_size_padded
        return MambaManager.layer_config(
            MambaSpec(cache_config.mamba_block_size, (), (), page_size_padded=page_size),
            enable_prefix_caching=cache_config.enable_prefix_caching,
            num_speculative_blocks=config.num_speculative_tokens,
        )


class DSACache(CustomCache):
    """A one-head KV cache for `ops/dsa.py`: a DSA layer's, an indexer's or a compressor's."""

    spec: DSALayerSpec

    @property
    def is_replicated(self) -> bool:
        return self.spec.is_replicated

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        block_size = self.spec.block_size or config.cache_config.block_size
        vllm_spec = MLAAttentionSpec(
            block_size=block_size,
            tokens_per_state=block_size,
            num_kv_heads=1,
            head_size=self.spec.head_size,
            dtype=torch.uint8,
            dcp_sharded=not self.spec.is_transient,
        )
        if window := self.spec.sliding_window:
            return SlidingWindowManager.layer_config(
                vllm_spec, sliding_window=window, rebuilt_by_replay=self.spec.is_transient
            )
        return FullAttentionManager.layer_config(vllm_spec)

    def write_kv(self, key: Tensor, value: Tensor | None = None) -> DSAMetadata:
        """Cache `key` and any `value` [num_tokens, head_size], and return the step's metadata."""
        assert self.cache
        metadata: DSAMetadata = self.metadata
        metadata.write_kv(self.cache, key, value)
        self.notify_kv_written()
        return metadata
