"""The attention backend for MHA and GQA: paged attention in decoders, dense attention in encoders.

It covers prefill and decode, sliding windows, chunked local attention, soft caps, attention sinks,
ALiBi, cross-attention, and bidirectional attention within images.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_piton import ops
from vllm_piton.attention_metadata.lookups import ImageLookup
from vllm_piton.attention_metadata.token_order import TokenOrder
from vllm_piton.batch.inputs import PagedAttentionInputs, PagedLookup
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.parallel.context.attention import ContextParallelAttention
from vllm_piton.parallel.context.inputs import ContextParallelInputs
from vllm_piton.plugin.attention.kv_layer import KVCacheLayer, LayerSpec

# The key, in the forward context's `additional_kwargs`, of the list that the start-up probe
# collects the attention layers' inputs in.
ATTENTION_INPUTS = "attention inputs"


def record_attention_inputs(*inputs: Tensor | None) -> None:
    """Copy a layer's query, key and value for the start-up probe, if the probe is running."""
    if (recorded := get_forward_context().additional_kwargs.get(ATTENTION_INPUTS)) is not None:
        recorded += (tensor.clone() for tensor in inputs if tensor is not None)


class ImageAttentionInputs(NamedTuple):
    """The metadata of a layer in which the tokens of an image all attend to each other."""

    causal: Any
    images: ImageLookup


class PitonAttentionImpl(KVCacheLayer, AttentionImpl[Any]):
    """The `impl` of vLLM's `Attention` layer, for decoder, encoder-only and cross-attention."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extra_args: Any,
    ) -> None:
        unsupported = [name for name, value in extra_args.items() if value is not None]
        is_encoder = attn_type == AttentionType.ENCODER_ONLY
        if is_encoder:
            extras = {"ALiBi": alibi_slopes, "a soft cap": logits_soft_cap or None, "sinks": sinks}
            unsupported += (
                f"{name} without a KV cache" for name, value in extras.items() if value is not None
            )
        if attn_type == AttentionType.ENCODER or unsupported:
            raise StartupError(
                f"Piton does not support {', '.join(unsupported) or attn_type} in attention yet. "
                "Choose a model with plain causal attention."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.soft_cap = logits_soft_cap or 0.0
        self.sinks = sinks
        self.slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self._owns_kv_cache = kv_sharing_target_layer_name is None
        features = {
            "a sliding window": sliding_window,
            "ALiBi": alibi_slopes is not None,
            "attention sinks": sinks is not None,
            "layers that share a KV cache": not self._owns_kv_cache,
        }
        self.spec = LayerSpec(
            kv_cache_dtype=kv_cache_dtype,
            sliding_window=sliding_window or 0,
            is_encoder=is_encoder,
            is_cross=attn_type == AttentionType.ENCODER_DECODER,
            why_no_partial_attention=next((name for name, used in features.items() if used), None),
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Cache `key` and `value`, and attend into `output` [num_tokens, num_heads, head_size_v].

        vLLM's `kv_cache` argument is unused: the layer has its KV cache from `bind`.

        Nothing is cached by an encoder layer, or by one that reads another layer's KV cache. Before
        the KV cache is allocated, a decoder layer's output is zeros.
        """
        if self.spec.is_encoder and attn_metadata is not None:
            return self._encoder_attention(attn_metadata, output, query, key, value)
        # The profile run and the start-up probe come before the KV cache is allocated.
        if self.cache is None:
            record_attention_inputs(query, key, value)
            return output.zero_()
        if self.spec.is_cross:
            self._paged_attention(output, None, query, self.cache, attn_metadata, causal=False)
            return output
        new_kv = (key, value) if self._owns_kv_cache else None
        if not isinstance(attn_metadata, ImageAttentionInputs):
            self.write_and_attend(self._paged_attention, attn_metadata, output, query, new_kv)
            return output
        causal, (lookup, text_mask) = attn_metadata
        of_text, of_images = torch.empty_like(output), torch.empty_like(output)
        self.write_and_attend(self._paged_attention, causal, of_text, query, new_kv)
        self._paged_attention(of_images, None, query, self.cache, lookup, causal=False)
        mask = text_mask.to(output.dtype)
        merged = of_text.flatten(1) * mask + of_images.flatten(1) * (mask * -1 + 1)
        return output.copy_(merged.view(output.shape))

    def write_kv(
        self, metadata: PagedAttentionInputs | ContextParallelInputs, key: Tensor, value: Tensor
    ) -> None:
        """Cache `key` and `value` [num_tokens, num_kv_heads, head_size] without attending.

        A block drafter fills its layers' KV cache this way, from the target's hidden states.
        """
        assert self.cache
        if isinstance(metadata, ContextParallelInputs):
            attention = ContextParallelAttention(self._paged_attention, self.cache, None, metadata)
            attention.store(key, value)
        else:
            ops.write_kv_cache(key, value, *self.cache, metadata.slot_mapping)

    def _encoder_attention(self, order: TokenOrder, output: Tensor, *qkv: Tensor) -> Tensor:
        query, key, value = map(order.gather, qkv)
        has_pcp, window = order.pcp_group.size > 1, self.spec.sliding_window
        out = output.new_empty(query.shape[0], *output.shape[1:]) if has_pcp else output
        ops.dense_attention(out, query, key, value, order.query_start_loc, self.scale, window)
        return output.copy_(order.select_local(out)) if has_pcp else output

    def _paged_attention(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        cache: LayerKVCache,
        lookup: PagedLookup,
        causal: bool,
    ) -> None:
        options = self.scale, self.spec.sliding_window, self.soft_cap, self.sinks, self.slopes
        ops.paged_attention(out, log_sum_exp, query, *(*cache, *lookup, *options), causal)


class PitonAttentionBackend(AttentionBackend):
    """The backend that the platform gives vLLM for every attention layer that is not MLA."""

    @staticmethod
    def get_name() -> str:
        return AttentionBackendEnum.CUSTOM.name

    @staticmethod
    def get_impl_cls() -> type[PitonAttentionImpl]:
        return PitonAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        """Return a stub for vLLM's layers to subclass. Piton builds its own metadata."""
        return AttentionMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        """Accept any block size, since `--block-size` was already checked against the device."""
        return [MultipleOf(1)]

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Return a layout whose blocks are contiguous. The device lays out a block's inside."""
        return (KVCacheLayout.LBHNC,)
