"""Decides how a loaded model's attention is spread over context-parallel ranks."""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_piton.batch.inputs import Room
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import PageShape, Region
from vllm_piton.parallel.context.inputs import ring_blocks
from vllm_piton.parallel.context.rank import Spread
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import interleave_of
from vllm_piton.plugin.config.preflight import dtype_of


def spread_of(config: VllmConfig, device: Device, ranks: Ranks) -> Spread:
    short = 1 + config.num_speculative_tokens
    spread = Spread(ranks.context, ranks.cache, interleave_of(config), short)
    if not spread.is_on:
        return spread
    own = [layer.impl.why_undivided for layer in kv_cache.paged_layers(config).values()]
    if not any(ranks.engine_peers.gathered(own)):
        return spread
    causes = ranks.engine_peers.gathered([*own, device.why_no_attention_lse()])
    if not (cause := next((each for own in causes for each in own if each), None)):
        return spread._replace(has_ring=True)
    if spread.cache.size > 1:
        raise StartupError(
            f"Piton cannot run `--decode-context-parallel-size` with {cause}. Leave it out: "
            "`--prefill-context-parallel-size` works alone."
        )
    logger.info("Piton gathers a step's keys before it attends to them, because of %s.", cause)
    return spread


def _ring_shapes(config: VllmConfig, device: Device) -> dict[str, PageShape]:
    layers = kv_cache.paged_layers(config)
    shapes = {
        name: kv_cache.page_shape(config, layers[name], own.spec)
        for name, own in kv_cache.layer_configs(config, device).items()
        if name in layers
    }
    return {
        name: replace(x, block_size=device.kv_cache.kernel_block_size(x))
        for name, x in shapes.items()
    }


def ring_bytes(config: VllmConfig, device: Device, spread: Spread, room: Room) -> int:
    """What attention in parts takes beyond the plain one: the ring's cache, and temporaries."""
    shapes, model = set(_ring_shapes(config, device).values()), config.model_config
    pages = sum(
        ring_blocks(room, each.block_size) * device.kv_cache.page_size_bytes(each)
        for each in shapes
    )
    query = value = model.get_head_size()
    if model.use_mla:
        sizes = model.hf_text_config
        query, value = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim, sizes.v_head_dim
    # The ring's parts; then for each shard the queries, their answers, and those that return.
    head = (spread.rows.size + 1) * value + spread.cache.size * (query + 2 * value)
    passing = 2 * max((x.heads * (x.key_width + x.value_width) for x in shapes), default=0)
    width = model.get_num_attention_heads(config.parallel_config) * head + passing
    # Twice, like the other temporaries.
    return pages + 2 * room.rows * width * dtype_of(config).itemsize


def allocate_ring_cache(config: VllmConfig, device: Device, room: Room) -> None:
    """Hands it to the layers, which use it one after another."""
    if all(layer.impl.ring_cache for layer in kv_cache.paged_layers(config).values()):
        return
    shapes, caches = _ring_shapes(config, device), {}
    for shape in set(shapes.values()):
        blocks, page = ring_blocks(room, shape.block_size), device.kv_cache.page_size_bytes(shape)
        pool = device.kv_cache.allocate(blocks * page, blocks, {"": Region(0, page, shape)})
        caches[shape] = pool.layers[""]
    for name, layer in kv_cache.paged_layers(config).items():
        scales = layer.impl.channel_scales
        layer.impl.ring_cache = caches[shapes[name]]._replace(channel_scales=scales)
