"""Creates the attention metadata builders that a model's layers need beyond `InputBuffers`."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.attention_metadata.block_sparse import SelectedKeysBuilder
from vllm_piton.attention_metadata.builder import MetadataBuilder
from vllm_piton.attention_metadata.dsa import DSAAddressing, DSAMetadataBuilder
from vllm_piton.attention_metadata.lookups import (
    ImageLookupBuilder,
    LookupBuilder,
    chunk_runs,
    encoder_runs,
)
from vllm_piton.attention_metadata.ssm import SSMMetadataBuilder
from vllm_piton.attention_metadata.token_order import TokenOrderBuilder
from vllm_piton.batch.inputs import BlockTableShape, BufferLimits
from vllm_piton.errors import StartupError
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.backend import ImageAttentionInputs
from vllm_piton.plugin.attention.block_sparse import (
    BlockSparseInputs,
    BlockSparseLayerSpec,
    require_whole_blocks,
)
from vllm_piton.plugin.attention.custom_caches import DSACache, SSMCache


class LayerMetadataBuilders:
    """The metadata builders for the target's layers, or with `is_draft` for the drafter's.

    The caller fills each of `builders` before a forward pass. `ssm` is the builder of the SSM
    layers, if any. Causal paged attention needs none, since it reads the step's `InputBuffers`.
    """

    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        shapes: Mapping[int, BlockTableShape],
        context_parallel: ContextParallel,
        limits: BufferLimits,
        is_draft: bool,
    ) -> None:
        self.builders: list[MetadataBuilder] = []
        self.ssm: SSMMetadataBuilder | None = None
        # For each layer name, a function from `num_tokens` to the layer's metadata.
        self._views: dict[str, Callable[[int], object]] = {}
        group_ids = kv_cache.layer_group_ids(config, kv_cache_config)
        pcp_group = context_parallel.pcp_group
        layers = {
            name: layer
            for name, layer in kv_cache.kv_cache_layers(config).items()
            if layer.impl.spec.is_draft == is_draft
        }

        if ssm := {name: group_ids[name] for name, x in layers.items() if isinstance(x, SSMCache)}:
            (block_size,) = {kv_cache_config.kv_cache_groups[i].block_size for i in ssm.values()}
            self.ssm = SSMMetadataBuilder(
                set(ssm.values()), block_size, limits, pcp_group, context_parallel.max_decode_len
            )
            self.builders.append(self.ssm)
            self._views |= {name: partial(self.ssm.view, i) for name, i in ssm.items()}

        dsa: dict[DSAAddressing, DSAMetadataBuilder] = {}
        for name, layer in layers.items():
            if isinstance(layer, DSACache):
                addressing = _addressing(
                    config, kv_cache_config, group_ids[name], layer, context_parallel
                )
                if addressing not in dsa:
                    dsa[addressing] = DSAMetadataBuilder(addressing, limits, pcp_group)
                self._views[name] = dsa[addressing].view
        self.builders += dsa.values()

        if encoders := kv_cache.encoder_attention_layers(config):
            self.builders.append(order := TokenOrderBuilder(limits, pcp_group))
            self._views |= dict.fromkeys(encoders, order.view)

        self._lookups = _lookup_builders(layers, group_ids, shapes, limits)
        self.builders += dict.fromkeys(self._lookups.values())
        self._selections = _selection_builders(layers, group_ids, shapes, limits)
        self.builders += dict.fromkeys(self._selections.values())
        self._paged_group_ids = {
            name: group_ids[name] for name in kv_cache.paged_attention_layers(config)
        }

    def view(self, num_tokens: int, groups: Mapping[int, Any]) -> dict[str, object]:
        """Return each layer's metadata by layer name, for a step of `num_tokens` padded tokens.

        `groups` has the step's inputs for each KV cache group that it writes to.
        """
        metadata = {name: groups.get(i) for name, i in self._paged_group_ids.items()}
        for name, builder in self._lookups.items():
            if isinstance(builder, ImageLookupBuilder):
                metadata[name] = ImageAttentionInputs(metadata[name], builder.view(num_tokens))
            elif paged := metadata[name]:
                metadata[name] = paged._replace(lookup=builder.view())
            else:
                metadata[name] = builder.view()
        for name, selection in self._selections.items():
            metadata[name] = BlockSparseInputs(metadata[name], selection.view(num_tokens))
        return metadata | {name: view(num_tokens) for name, view in self._views.items()}


def _lookup_builders(
    layers: Mapping[str, Any],
    group_ids: Mapping[str, int],
    shapes: Mapping[int, BlockTableShape],
    limits: BufferLimits,
) -> dict[str, LookupBuilder | ImageLookupBuilder]:
    """Return the builders of the layers with chunked, cross or bidirectional-image attention."""

    @cache
    def builder(
        group_id: int, chunk_size: int, is_cross: bool
    ) -> LookupBuilder | ImageLookupBuilder:
        shape, num_reqs = shapes[group_id], limits.max_num_reqs
        if is_cross:
            return LookupBuilder(encoder_runs, group_id, shape, limits, num_reqs)
        if not chunk_size:
            return ImageLookupBuilder(group_id, shape, limits)
        if chunk_size % shape.block_size:
            raise StartupError(
                f"The model attends in chunks of {chunk_size} tokens, which blocks of "
                f"{shape.block_size} do not divide. Change --block-size."
            )
        shape = shape._replace(max_num_blocks=chunk_size // shape.block_size)
        num_runs = 2 * num_reqs + limits.max_num_tokens // chunk_size
        return LookupBuilder(partial(chunk_runs, chunk_size), group_id, shape, limits, num_runs)

    specs = {name: layer.impl.spec for name, layer in layers.items()}
    return {
        name: builder(group_ids[name], spec.chunk_size, spec.is_cross)
        for name, spec in specs.items()
        if spec.chunk_size or spec.is_cross or spec.sees_whole_images
    }


def _selection_builders(
    layers: Mapping[str, Any],
    group_ids: Mapping[str, int],
    shapes: Mapping[int, BlockTableShape],
    limits: BufferLimits,
) -> dict[str, SelectedKeysBuilder]:
    """Return the builders of the layers with block-sparse attention."""
    builder, builders = cache(partial(SelectedKeysBuilder, limits=limits)), {}
    for name, layer in layers.items():
        if isinstance(spec := layer.impl.spec, BlockSparseLayerSpec):
            require_whole_blocks(spec.selection, shapes[group_ids[name]].block_size)
            builders[name] = builder(spec.selection)
    return builders


def _addressing(
    config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    group_id: int,
    layer: DSACache,
    context_parallel: ContextParallel,
) -> DSAAddressing:
    vllm_spec = kv_cache_config.kv_cache_groups[group_id].kv_cache_specs[layer.name]
    return DSAAddressing(
        group_id,
        kv_cache.block_table_width(config, kv_cache_config, group_id),
        kv_cache.block_shape(config, layer, vllm_spec).block_size,
        layer.spec.compress_ratio,
        KVShard() if layer.is_replicated else context_parallel.shard,
        layer.spec.dsa_cp_group,
    )
