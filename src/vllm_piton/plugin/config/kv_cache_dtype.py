"""The values of `--kv-cache-dtype`, and what a device makes of a request for FP8."""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_piton.devices.interface.profile import KVCacheSizes
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.plugin.compat.logger import logger

# Both have a scale for each token and head.
INT8_KV_CACHE, FP8_KV_CACHE = QUANTIZED_KV_CACHES = "int8_per_token_head", "fp8_per_token_head"
# E4M3 with such scales has the range of E5M2, and needs no calibration.
FP8_SPELLINGS = FP8_KV_CACHE, "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"


def typical_block_shape(config: VllmConfig, cache_dtype: str) -> KVBlockShape:
    """Return the KV cache block of the model's attention layers, as far as its config tells."""
    model = config.model_config
    head_sizes = model.get_head_size(), model.get_head_size()
    is_dsa = hasattr(model.hf_text_config, "index_topk")
    if model.use_mla and not is_dsa:
        head_sizes = model.hf_text_config.kv_lora_rank, model.hf_text_config.qk_rope_head_dim
    num_kv_heads = model.get_num_kv_heads(config.parallel_config)
    sizes = config.cache_config.block_size, num_kv_heads, *head_sizes
    shape = KVBlockShape(*sizes, model.dtype, model.use_mla, is_dsa=is_dsa)  # type: ignore[arg-type]
    if cache_dtype not in QUANTIZED_KV_CACHES:
        return shape
    return replace(shape, scaled_by="token", is_fp8=cache_dtype == FP8_KV_CACHE)


def resolve_fp8_kv_cache(config: VllmConfig, device: KVCacheSizes) -> None:
    """Replace each request for an FP8 KV cache with the nearest dtype that the device has."""
    fields = (config.cache_config, "cache_dtype"), (config.speculative_config, "kv_cache_dtype")
    for section, name in fields:
        if getattr(section, name, None) in FP8_SPELLINGS:
            setattr(section, name, _nearest_to_fp8(config, device))


def _nearest_to_fp8(config: VllmConfig, device: KVCacheSizes) -> str:
    if device.has_fp8:
        return FP8_KV_CACHE
    try:
        device.page_size_bytes(typical_block_shape(config, INT8_KV_CACHE))
    except StartupError:
        logger.warning("This device has no 8-bit KV cache for this model. It stays in 16 bits.")
        return "auto"
    logger.info("This device has no FP8 KV cache. Piton uses int8, which has the same size.")
    return INT8_KV_CACHE
