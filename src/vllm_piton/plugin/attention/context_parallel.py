"""Decides how a loaded model's attention is spread over context-parallel ranks."""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.parallel.context.inputs import num_ring_blocks
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import cp_interleave_size
from vllm_piton.plugin.config.preflight import dtype_of


def context_parallel_of(config: VllmConfig, device: Device, ranks: Ranks) -> ContextParallel:
    short = 1 + config.num_speculative_tokens
    spread = ContextParallel(ranks.pcp_group, ranks.dcp_group, cp_interleave_size(config), short)
    if not spread.is_on:
        return spread
    own = [layer.impl.why_undivided for layer in kv_cache.paged_attention_layers(config).values()]
    if not any(ranks.engine_peers.all_gather_object(own)):
        return spread
    causes = ranks.engine_peers.all_gather_object([*own, device.why_no_attention_lse()])
    if not (cause := next((each for own in causes for each in own if each), None)):
        return spread._replace(has_ring=True)
    if spread.dcp_group.size > 1:
        raise StartupError(
            f"Piton cannot run `--decode-context-parallel-size` with {cause}. Leave it out: "
            "`--prefill-context-parallel-size` works alone."
        )
    logger.info("Piton gathers a step's keys before it attends to them, because of %s.", cause)
    return spread


def _ring_shapes(config: VllmConfig, device: Device) -> dict[str, KVBlockShape]:
    layers = kv_cache.paged_attention_layers(config)
    shapes = {
        name: kv_cache.block_shape(config, layers[name], own.spec)
        for name, own in kv_cache.layer_configs(config, device).items()
        if name in layers
    }
    return {
        name: replace(x, block_size=device.kv_cache.kernel_block_size(x))
        for name, x in shapes.items()
    }


def ring_attention_bytes(
    config: VllmConfig, device: Device, spread: ContextParallel, room: BufferLimits
) -> int:
    """What attention in parts takes beyond the plain one: the ring's cache, and temporaries."""
    shapes, model = set(_ring_shapes(config, device).values()), config.model_config
    pages = sum(
        num_ring_blocks(room, each.block_size) * device.kv_cache.page_size_bytes(each)
        for each in shapes
    )
    query = value = model.get_head_size()
    if model.use_mla:
        sizes = model.hf_text_config
        query, value = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim, sizes.v_head_dim
    # The ring's parts; then for each shard the queries, their answers, and those that return.
    head = (spread.pcp_group.size + 1) * value + spread.dcp_group.size * (query + 2 * value)
    passing = 2 * max((x.num_heads * (x.head_size + x.head_size_v) for x in shapes), default=0)
    width = model.get_num_attention_heads(config.parallel_config) * head + passing
    # Twice, like the other temporaries.
    return pages + 2 * room.max_num_tokens * width * dtype_of(config).itemsize


def allocate_ring_cache(config: VllmConfig, device: Device, room: BufferLimits) -> None:
    """Hands it to the layers, which use it one after another."""
    if all(layer.impl.ring_cache for layer in kv_cache.paged_attention_layers(config).values()):
        return
    shapes, caches = _ring_shapes(config, device), {}
    for shape in set(shapes.values()):
        blocks, page = (
            num_ring_blocks(room, shape.block_size),
            device.kv_cache.page_size_bytes(shape),
        )
        pool = device.kv_cache.allocate(blocks * page, blocks, {"": LayerRegion(0, page, shape)})
        caches[shape] = pool.layers[""]
    for name, layer in kv_cache.paged_attention_layers(config).items():
        scales = layer.impl.channel_scales
        layer.impl.ring_cache = caches[shapes[name]]._replace(channel_scales=scales)
