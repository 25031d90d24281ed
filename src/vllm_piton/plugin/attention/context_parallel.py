"""Sets up context parallelism (PCP and DCP) for a loaded model, and ring attention's KV cache.

The attention algorithms themselves are in `parallel/context/`.
"""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache, LayerRegion
from vllm_piton.parallel.context.inputs import num_ring_blocks
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import cp_interleave_size
from vllm_piton.plugin.config.preflight import dtype_of


def context_parallel_of(config: VllmConfig, device: Device, ranks: Ranks) -> ContextParallel:
    """Return this rank's context parallel setup, with ring attention if all layers allow it.

    Otherwise PCP all-gathers each step's keys and values, and DCP raises `StartupError`. With
    context parallelism this is a collective call, which all ranks of the engine must make.
    """
    max_decode_len = 1 + config.num_speculative_tokens
    setup = ContextParallel(
        ranks.pcp_group, ranks.dcp_group, cp_interleave_size(config), max_decode_len
    )
    if not setup.is_on:
        return setup
    layers = kv_cache.paged_attention_layers(config).values()
    local_causes = [layer.impl.spec.why_no_partial_attention for layer in layers]
    # An SSM or DSA model may have no paged attention layer on any rank.
    if not any(ranks.engine_peers.all_gather_object(local_causes)):
        return setup
    by_rank = ranks.engine_peers.all_gather_object([*local_causes, device.why_no_attention_lse()])
    if not (cause := next((cause for causes in by_rank for cause in causes if cause), None)):
        return setup._replace(has_ring=True)
    if setup.dcp_group.size > 1:
        raise StartupError(
            f"Piton cannot run `--decode-context-parallel-size` with {cause}. Leave it out: "
            "`--prefill-context-parallel-size` works alone."
        )
    logger.info(
        "Piton's PCP all-gathers keys and values in place of ring attention, because of %s.", cause
    )
    return setup


def _ring_shapes(config: VllmConfig, device: Device) -> dict[str, KVBlockShape]:
    """Return the shape of one kernel block of each paged attention layer."""
    layers = kv_cache.paged_attention_layers(config)
    shapes = {
        name: kv_cache.block_shape(config, layers[name], layer_config.spec)
        for name, layer_config in kv_cache.layer_configs(config, device).items()
        if name in layers
    }
    return {
        name: replace(x, block_size=device.kv_cache.kernel_block_size(x))
        for name, x in shapes.items()
    }


def ring_attention_bytes(
    config: VllmConfig, device: Device, context_parallel: ContextParallel, limits: BufferLimits
) -> int:
    """Return the extra memory that ring attention takes: its scratch KV cache and temporaries."""
    shapes, model_config = set(_ring_shapes(config, device).values()), config.model_config
    cache_bytes = sum(
        num_ring_blocks(limits, shape.block_size) * device.kv_cache.page_size_bytes(shape)
        for shape in shapes
    )
    qk_size = v_size = model_config.get_head_size()
    if model_config.use_mla:
        hf_config = model_config.hf_text_config
        qk_size = hf_config.qk_nope_head_dim + hf_config.qk_rope_head_dim
        v_size = hf_config.v_head_dim
    # A partial output for each ring step and one for the KV cache. Then, for each DCP rank, the
    # gathered queries, their partial outputs, and the outputs that the all-to-all brings back.
    pcp_size, dcp_size = context_parallel.pcp_group.size, context_parallel.dcp_group.size
    per_head = (pcp_size + 1) * v_size + dcp_size * (qk_size + 2 * v_size)
    in_flight = 2 * max((x.num_heads * (x.head_size + x.head_size_v) for x in shapes), default=0)
    per_token = model_config.get_num_attention_heads(config.parallel_config) * per_head + in_flight
    # Like all temporaries, these count twice: in a graph's arena, and in an eager step.
    return cache_bytes + 2 * limits.max_num_tokens * per_token * dtype_of(config).itemsize


def allocate_ring_caches(
    config: VllmConfig, device: Device, context_parallel: ContextParallel, limits: BufferLimits
) -> dict[str, LayerKVCache]:
    """Allocate ring attention's scratch KV cache, by layer name. Empty without ring attention.

    Layers run one after another, so all layers of one block shape share the same memory.
    """
    if not context_parallel.has_ring:
        return {}
    shapes, caches = _ring_shapes(config, device), {}
    for shape in set(shapes.values()):
        num_blocks, size = (
            num_ring_blocks(limits, shape.block_size),
            device.kv_cache.page_size_bytes(shape),
        )
        regions = {"": LayerRegion(0, size, shape)}
        caches[shape] = device.kv_cache.allocate(num_blocks * size, num_blocks, regions).layers[""]
    return {name: caches[shape] for name, shape in shapes.items()}
