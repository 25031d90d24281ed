"""What a layer knows of its KV cache: a frozen `LayerSpec`, and a `KVBinding` once it is allocated.

1. The layer's constructor makes the spec from the arguments that the model's code passes.
2. As loading ends, `complete_specs.py` adds what the model's code does not pass. The spec is final.
3. `kv_cache.py` sizes and allocates the KV cache from the specs, and calls `KVCacheLayer.bind`.

Until step 3, a forward pass only measures memory, and the layers skip their attention.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.inputs import PagedAttentionInputs
from vllm_piton.kv_cache.spec import CacheShape, KVBlockShape, LayerKVCache, SSMStateShape
from vllm_piton.parallel.context.attention import AttentionFn, ContextParallelAttention
from vllm_piton.parallel.context.inputs import ContextParallelInputs
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.config.kv_cache_dtype import FP8_KV_CACHE, QUANTIZED_KV_CACHES


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerSpec:
    """What an MHA or GQA layer needs of the KV cache. Other kinds of layer have subclasses."""

    kv_cache_dtype: str = "auto"
    # In tokens, or 0 for full attention.
    sliding_window: int = 0
    # An encoder-only layer attends within the step, and has no KV cache.
    is_encoder: bool = False
    # A cross-attention layer reads a KV cache of the encoder's output, and writes none in a step.
    is_cross: bool = False
    # The feature, if any, that prevents attending to parts of the keys and merging the results.
    why_no_partial_attention: str | None = None

    # `complete_layer_specs` sets the fields from here on.
    is_draft: bool = False
    # Over all TP ranks.
    total_num_kv_heads: int = 1
    # False only in a block drafter (DFlash, DSpark), whose draft tokens may all see each other.
    causal: bool = True
    # In chunked local attention, a token attends only within its chunk of this many. Otherwise 0.
    chunk_size: int = 0
    # Whether the tokens of an image also attend to that image's later tokens.
    sees_whole_images: bool = False
    # The checkpoint's static scales and offsets for an int8 KV cache:
    # [2, num_kv_heads, head_size + head_size_v].
    channel_scales: Tensor | None = None

    @property
    def scaled_by(self) -> Literal["token", "channel"] | None:
        """What has its own scale if the KV cache has 8 bits, and otherwise None."""
        if self.kv_cache_dtype in QUANTIZED_KV_CACHES:
            return "token"
        return None if self.channel_scales is None else "channel"

    def block_shape(self, vllm_spec: Any, dtype: torch.dtype) -> CacheShape:
        """Return the shape of one block, given vLLM's `KVCacheSpec` and the model's dtype."""
        heads = vllm_spec.num_kv_heads, vllm_spec.head_size, vllm_spec.head_size_v
        return KVBlockShape(vllm_spec.block_size, *heads, dtype, **self._quantization)

    @property
    def _quantization(self) -> dict[str, Any]:
        return {"scaled_by": self.scaled_by, "is_fp8": self.kv_cache_dtype == FP8_KV_CACHE}


@dataclass(frozen=True, kw_only=True, eq=False)
class MLALayerSpec(LayerSpec):
    """The spec of an MLA layer, which caches one compressed KV and one RoPE key for each token."""

    kv_lora_rank: int
    qk_rope_head_dim: int

    def block_shape(self, vllm_spec: Any, dtype: torch.dtype) -> KVBlockShape:
        head_sizes = self.kv_lora_rank, self.qk_rope_head_dim
        return KVBlockShape(vllm_spec.block_size, 1, *head_sizes, dtype, True, **self._quantization)


@dataclass(frozen=True, kw_only=True, eq=False)
class DSALayerSpec(LayerSpec):
    """The spec of a one-head cache for `ops/dsa.py`: of a DSA layer, an indexer or DeepSeek V4."""

    head_size: int
    head_size_v: int = 0
    # In tokens, or None for the engine's block size.
    block_size: int | None = None
    # The number of tokens that are compressed into one entry.
    compress_ratio: int = 1
    # Whether the sliding window only holds the tokens of an incomplete compressed entry. A block
    # ends with a complete one, so a prefix cache hit needs nothing of this cache.
    is_transient: bool = False
    # Whether each DCP rank holds all entries. Its blocks then hold `dcp_size` times as many.
    is_replicated: bool = True
    dcp_size: int = 1
    # Whether `enable_dsa_cp` splits the tokens that query this cache over the TP ranks.
    allows_dsa_cp: bool = False
    # The ranks that do so. `complete_layer_specs` sets this field.
    dsa_cp_group: Group = Group()  # noqa: RUF009  # A Group is frozen.

    def block_shape(self, vllm_spec: Any, dtype: torch.dtype) -> KVBlockShape:
        num_entries = vllm_spec.block_size // self.compress_ratio
        num_entries *= self.dcp_size if self.is_replicated else 1
        head_sizes = self.head_size, self.head_size_v
        return KVBlockShape(
            num_entries, 1, *head_sizes, dtype, True, is_dsa=True, **self._quantization
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class SSMLayerSpec(LayerSpec):
    """The spec of an SSM layer, which keeps one SSM state in each block."""

    shape: SSMStateShape

    def block_shape(self, vllm_spec: Any, dtype: torch.dtype) -> SSMStateShape:
        return self.shape


class KVBinding(NamedTuple):
    """Everything that a layer receives once the KV cache is allocated."""

    cache: LayerKVCache
    # Scratch blocks for ring attention under PCP, shared by all layers of the same block shape.
    ring_cache: LayerKVCache | None
    # The name under which the layer reports its writes to the KV connector, or None not to report.
    connector_layer_name: str | None


class KVCacheLayer:
    """The base of each attention `impl` and `CustomCache`: a spec, and later a binding."""

    spec: LayerSpec
    _binding: KVBinding | None = None

    def bind(self, binding: KVBinding) -> None:
        """Give the layer its KV cache. Graphs captured with an earlier binding must be dropped."""
        self._binding = binding

    @property
    def cache(self) -> LayerKVCache | None:
        """The layer's views of the KV cache, or None before `bind`."""
        return self._binding.cache if self._binding else None

    def write_and_attend(
        self,
        attend: AttentionFn,
        metadata: PagedAttentionInputs | ContextParallelInputs,
        out: Tensor,
        query: Tensor,
        new_kv: tuple[Tensor, Tensor] | None,
    ) -> None:
        """Write `new_kv` to the KV cache, and run `attend` into `out`, with or without CP.

        All tensors are [num_tokens, num_heads, head_size], each with its own sizes. A layer that
        reads another layer's KV cache passes no `new_kv`.
        """
        assert self._binding
        cache, ring_cache, _ = self._binding
        if isinstance(metadata, ContextParallelInputs):
            ContextParallelAttention(attend, cache, ring_cache, metadata)(out, query, new_kv)
            self.notify_kv_written()
            return
        if new_kv:
            ops.write_kv_cache(new_kv[0], new_kv[1], *cache, metadata.slot_mapping)
        self.notify_kv_written()
        attend(out, None, query, cache, metadata.lookup, self.spec.causal)

    def notify_kv_written(self) -> None:
        """Tell the KV connector of a P/D producer that this layer's KV cache is written."""
        if self._binding and (name := self._binding.connector_layer_name):
            ops.layer_written(self._binding.cache.keys, name)
