"""The attention back end: vLLM's attention layers call the cache operators through it."""

from typing import Any, Literal

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType, MultipleOf
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_piton import ops
from vllm_piton.attention_metadata.token_order import TokenOrder
from vllm_piton.batch.inputs import PagedAttentionInputs, PagedLookup
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import CacheShape, KVBlockShape, LayerKVCache
from vllm_piton.parallel.context.attention import AttentionFn, ContextParallelAttention
from vllm_piton.parallel.context.inputs import ContextParallelInputs

INT8_KV_CACHE = "int8_per_token_head"
# In a forward context without a KV cache: a list that collects what the attention layers are given.
ATTENTION_INPUTS = "attention inputs"


def record_attention_inputs(*inputs: torch.Tensor | None) -> None:
    """Copies a layer's queries, keys and values for the start-up probe, if that is running."""
    if (seen := get_forward_context().additional_kwargs.get(ATTENTION_INPUTS)) is not None:
        seen += (each.clone() for each in inputs if each is not None)


class KVCacheLayer:
    """What an attention layer's implementation knows of its cache."""

    kv_cache_dtype: str
    cache: LayerKVCache | None = None
    ring_cache: LayerKVCache | None = None
    # Its name, if its cache may be sent to another server.
    announced_as: str | None = None
    # Those of the checkpoint, if they are to be used.
    channel_scales: torch.Tensor | None = None
    # How many heads of keys the layer has, on all ranks together.
    total_heads: int = 1
    of_drafter: bool = False
    causal: bool = True
    window: int = 0
    is_encoder: bool = False

    @property
    def scaled_by(self) -> Literal["token", "channel"] | None:
        if self.kv_cache_dtype == INT8_KV_CACHE:
            return "token"
        return None if self.channel_scales is None else "channel"

    @property
    def why_undivided(self) -> str | None:
        """What keeps its attention from being computed over parts of the keys."""
        return None

    def serve(
        self,
        attend: AttentionFn,
        inputs: PagedAttentionInputs | ContextParallelInputs,
        out: torch.Tensor,
        query: torch.Tensor,
        new: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> None:
        """Caches the `new` keys and values, and attends."""
        assert self.cache
        if isinstance(inputs, ContextParallelInputs):
            ContextParallelAttention(attend, self.cache, self.ring_cache, inputs)(out, query, new)
            self.announce()
            return
        if new:
            ops.write_kv_cache(new[0], new[1], *self.cache, inputs.slot_mapping)
        self.announce()
        attend(out, None, query, self.cache, inputs.lookup, self.causal)

    def announce(self) -> None:
        """That its cache has this step's rows."""
        if self.announced_as and self.cache:
            ops.layer_written(self.cache.keys, self.announced_as)

    def page_shape(self, spec: Any, dtype: torch.dtype) -> CacheShape:
        sizes = spec.block_size, spec.num_kv_heads, spec.head_size, spec.head_size_v
        return KVBlockShape(*sizes, dtype, scaled_by=self.scaled_by)


class PitonAttentionImpl(KVCacheLayer, AttentionImpl[Any]):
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
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        unknown = [name for name, value in others.items() if value is not None]
        self.is_encoder = attn_type == AttentionType.ENCODER_ONLY
        if self.is_encoder:
            traits = {"ALiBi": alibi_slopes, "a soft cap": logits_soft_cap or None, "sinks": sinks}
            unknown += (f"{name} without a cache" for name, x in traits.items() if x is not None)
        if not (self.is_encoder or attn_type == AttentionType.DECODER) or unknown:
            raise StartupError(
                f"Piton does not support {', '.join(unknown) or attn_type} in attention yet. "
                "Choose a model with plain causal attention."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window or 0
        self.soft_cap = logits_soft_cap or 0.0
        self.sinks = sinks
        self.slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.owns_cache = kv_sharing_target_layer_name is None

    @property
    def why_undivided(self) -> str | None:
        traits = {
            "a sliding window": self.window,
            "ALiBi": self.slopes is not None,
            "attention sinks": self.sinks is not None,
            "layers that share a cache": not self.owns_cache,
        }
        return next((name for name, has in traits.items() if has), None)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.is_encoder and attn_metadata is not None:
            return self._encode(attn_metadata, output, query, key, value)
        # A step is measured before there is a cache.
        if self.cache is None:
            record_attention_inputs(query, key, value)
            return output.zero_()
        self.serve(
            self._attend, attn_metadata, output, query, (key, value) if self.owns_cache else None
        )
        return output

    def store(
        self,
        inputs: PagedAttentionInputs | ContextParallelInputs,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> None:
        """Caches keys and values that the layer has not made itself."""
        assert self.cache
        if isinstance(inputs, ContextParallelInputs):
            ContextParallelAttention(self._attend, self.cache, None, inputs).store(key, value)
        else:
            ops.write_kv_cache(key, value, *self.cache, inputs.slot_mapping)

    def _encode(
        self, order: TokenOrder, output: torch.Tensor, *heads: torch.Tensor
    ) -> torch.Tensor:
        query, key, value = map(order.whole, heads)
        is_shared = order.ranks.size > 1
        out = output.new_empty(query.shape[0], *output.shape[1:]) if is_shared else output
        ops.dense_attention(out, query, key, value, order.query_starts, self.scale, self.window)
        return output.copy_(order.share(out)) if is_shared else output

    def _attend(
        self,
        out: torch.Tensor,
        log_sum_exp: torch.Tensor | None,
        query: torch.Tensor,
        cache: LayerKVCache,
        lookup: PagedLookup,
        causal: bool,
    ) -> None:
        options = self.scale, self.window, self.soft_cap, self.sinks, self.slopes
        ops.paged_attention(out, log_sum_exp, query, *(*cache, *lookup, *options), causal)


class PitonAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return AttentionBackendEnum.CUSTOM.name

    @staticmethod
    def get_impl_cls() -> type[PitonAttentionImpl]:
        return PitonAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        """The runner builds the metadata itself, but vLLM's encoder layers derive from this."""
        return object

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
        """Any here: the configuration has been checked against the device."""
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """All that matters is that a page is contiguous. The device lays out its inside."""
        return (KVCacheLayout.LBHNC,)
