"""The caches that Piton describes to vLLM itself: states, and entries that are picked."""

from dataclasses import dataclass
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
from vllm_piton.kv_cache.spec import KVBlockShape, SSMStateShape
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.attention.backend import KVCacheLayer


class CustomCache(KVCacheLayer):
    """Stands among an engine's attention layers, in the place of one and of its `impl`."""

    name: str
    kv_sharing_target_layer_name = None
    # Whether each of the ranks that share out a request's cache has all of this one.
    is_whole = True

    @property
    def impl(self) -> Self:
        return self

    @property
    def inputs(self) -> Any:
        layers: Any = get_forward_context().attn_metadata
        return layers[self.name]

    def enlisted(self, config: VllmConfig) -> Self:
        config.compilation_config.static_forward_context[self.name] = self
        return self

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        """The device's size of a page is filled in later."""
        raise NotImplementedError


@dataclass(eq=False)
class SSMCache(CustomCache):
    name: str
    shape: SSMStateShape
    total_heads: int
    kv_cache_dtype: str = "auto"

    def page_shape(self, spec: Any, dtype: torch.dtype) -> SSMStateShape:
        return self.shape

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        cache = config.cache_config
        assert cache.mamba_block_size
        spec = MambaSpec(
            cache.mamba_block_size, (), (), page_size_padded=cache.mamba_page_size_padded
        )
        return MambaManager.layer_config(
            spec,
            enable_prefix_caching=cache.enable_prefix_caching,
            num_speculative_blocks=config.num_speculative_tokens,
        )


@dataclass(eq=False)
class DSACache(CustomCache):
    name: str
    widths: tuple[int, int]
    kv_cache_dtype: str
    # In tokens, or None for the engine's.
    block_size: int | None = None
    ratio: int = 1
    window: int = 0
    is_whole: bool = True
    # The ranks that share out a request's cache, and those that share out the looking.
    shards: int = 1
    lookers: Group = Group()  # noqa: RUF009  # It is frozen.

    def page_shape(self, spec: Any, dtype: torch.dtype) -> KVBlockShape:
        entries = spec.block_size // self.ratio * (self.shards if self.is_whole else 1)
        return KVBlockShape(entries, 1, *self.widths, dtype, True, self.scaled_by, is_dsa=True)

    def get_kv_cache_config(self, config: VllmConfig) -> KVCacheLayerConfig:
        size = self.block_size or config.cache_config.block_size
        spec = MLAAttentionSpec(
            block_size=size,
            tokens_per_state=size,
            num_kv_heads=1,
            head_size=self.widths[0],
            dtype=torch.uint8,
        )
        if self.window:
            return SlidingWindowManager.layer_config(spec, sliding_window=self.window)
        return FullAttentionManager.layer_config(spec)

    def store(self, key: Tensor, value: Tensor | None = None) -> DSAMetadata:
        assert self.cache
        inputs: DSAMetadata = self.inputs
        inputs.store(self.cache, key, value)
        self.announce()
        return inputs
