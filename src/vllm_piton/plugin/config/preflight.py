"""Checks on a model's files, made before anything is loaded."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import errors, hf_hub_download
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import (
    MemoryDemand,
    kv_cache_bytes,
    require_address_space,
    require_memory_for_weights,
)
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.plugin.config.weight_sizes import min_weight_sizes

# Flags that change where vLLM looks for a model.
_REDIRECTS = ("--hf", "--config", "--revision", "--download")


def require_model(name: str, flags: Sequence[str]) -> None:
    """Refuses a name that certainly leads to no model. In any doubt, vLLM gets its try."""
    elsewhere = envs.VLLM_USE_MODELSCOPE or any(flag.startswith(_REDIRECTS) for flag in flags)
    if Path(name).exists() or ":" in name or elsewhere:
        return
    try:
        hf_hub_download(name, "config.json")
        return
    except errors.HFValidationError:
        cause = "it is neither a folder nor a name on the Hugging Face Hub"
    except errors.RepositoryNotFoundError:
        cause = (
            "it is no folder, and the Hugging Face Hub does not have it or needs HF_TOKEN for it"
        )
    except errors.LocalEntryNotFoundError:
        cause = "it is no folder, it is not downloaded, and the Hugging Face Hub does not serve it"
    except OSError:
        return
    raise StartupError(
        f"There is no model at {name!r}: {cause}. Name a folder with a config.json, or a model "
        "such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def dtype_of(config: VllmConfig) -> torch.dtype:
    dtype = config.model_config.dtype
    assert isinstance(dtype, torch.dtype), "vLLM resolves the name"
    return dtype


def layer_index_of(tensor: str) -> int | None:
    found = re.match(r"model\.layers\.(\d+)\.", tensor)
    return int(found[1]) if found else None


def is_mtp_weight(model: ModelConfig, tensor: str) -> bool:
    """DeepSeek V3 and its kin keep layers for predicting further tokens after their last."""
    config, layer = model.hf_text_config, layer_index_of(tensor)
    has_some = getattr(config, "num_nextn_predict_layers", 0)
    return bool(has_some and layer and layer >= config.num_hidden_layers)


def check_model_fits(config: VllmConfig, device: Device) -> None:
    """Refuses before any download what cannot fit at best. The worker checks the exact figures."""
    memory, model = device.memory.info(), config.model_config
    is_plain = not (
        model.is_attention_free
        or model.attn_type == "encoder_only"
        or hasattr(model.hf_text_config, "index_topk")
    )
    if is_plain:
        device.kv_cache.page_size_bytes(_typical_page(config))
    sizes, ranks = min_weight_sizes(config, dtype_of(config)), layout_of(config).world_size
    weights = sizes.packed // ranks
    require_address_space(sizes.in_float // ranks, sizes.largest_file, Host().address_space())
    require_memory_for_weights(weights, memory)
    cache, may_shorten = config.cache_config, model.original_max_model_len == -1
    heads = model.get_num_kv_heads(config.parallel_config)
    elements = model.get_head_size() * (1 if model.use_mla else 2 * heads)
    # A quantized checkpoint may bring scales for an int8 cache.
    maybe_int8 = cache.cache_dtype.startswith("int8") or quant_format_of(model)
    width = elements * (1 if maybe_int8 else dtype_of(config).itemsize)
    one_sequence = 0
    if is_plain and not (model.get_sliding_window() or model.is_hybrid):
        layers = model.get_num_layers_by_block_type(config.parallel_config)
        one_sequence = layers * width * model.max_model_len
    one_sequence //= layout_of(config).dcp_size
    kv_cache_bytes(
        replace(memory, available=memory.available - weights),
        MemoryDemand(weights, device.scratch_bytes, one_sequence),
        cache.kv_cache_memory_bytes,
        cache.gpu_memory_utilization,
        may_shorten,
    )


def _typical_page(config: VllmConfig) -> KVBlockShape:
    model, cache = config.model_config, config.cache_config
    widths = model.get_head_size(), model.get_head_size()
    if model.use_mla:
        widths = model.hf_text_config.kv_lora_rank, model.hf_text_config.qk_rope_head_dim
    heads = model.get_num_kv_heads(config.parallel_config)
    page = KVBlockShape(cache.block_size, heads, *widths, dtype_of(config), model.use_mla)
    return replace(page, scaled_by="token") if cache.cache_dtype.startswith("int8") else page
