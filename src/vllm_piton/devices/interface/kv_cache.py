"""How a device lays out and allocates the blocks of the KV cache."""

from collections.abc import Mapping
from typing import Protocol

import torch

from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import CacheShape, KVBlockShape, LayerRegion, SSMStateShape


class DeviceKVCache(Protocol):
    """The KV cache layout of one device: `Device.kv_cache`."""

    # The most bytes that one layer's KV cache can have, if there is a limit.
    max_layer_bytes: int | None
    # The dtype of SSM states, if they are not kept in the model's dtype.
    ssm_state_dtype: torch.dtype | None
    # True if SSM states need memory of their own, and cannot share attention's blocks.
    separate_ssm_memory: bool

    def page_size_bytes(self, shape: CacheShape) -> int:
        """Return the bytes of one block of one layer. Raise StartupError if it is unsupported."""

    def block_alignment(self, shape: CacheShape) -> int:
        """Return what must divide a layer's block stride, when layers' blocks are interleaved."""

    def kernel_block_size(self, shape: KVBlockShape) -> int:
        """Return the block size that attention runs with, which divides `shape.block_size`."""

    def fits_ssm_state(self, block: KVBlockShape, state: SSMStateShape) -> bool:
        """Return whether a block of an attention layer can hold an SSM state instead."""

    def allocate(
        self, size: int, num_blocks: int, regions: Mapping[str, LayerRegion]
    ) -> KVCachePool:
        """Allocate `size` zeroed bytes now, not on first use, and view each layer's region."""
