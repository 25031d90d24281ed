"""Checks that a model exists and can fit in memory, before its weights are downloaded or loaded."""

import re
from collections.abc import Sequence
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
from vllm_piton.plugin.config.kv_cache_dtype import QUANTIZED_KV_CACHES, typical_block_shape
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.plugin.config.weight_sizes import min_weight_sizes
from vllm_piton.plugin.gguf.names import parse_name, refuse_gguf_repository

# Flags that change where vLLM looks for a model.
_REDIRECTING_FLAGS = ("--hf", "--config", "--revision", "--download")


def require_model(name: str, flags: Sequence[str]) -> None:
    """Raise `StartupError` if `name` is certainly no model. If in doubt, let vLLM try.

    `flags` is the command line, which may redirect vLLM's search.
    """
    elsewhere = envs.VLLM_USE_MODELSCOPE or any(
        flag.startswith(_REDIRECTING_FLAGS) for flag in flags
    )
    if parse_name(name) or Path(name).exists() or ":" in name or elsewhere:
        return None
    try:
        hf_hub_download(name, "config.json")
        return None
    except errors.HFValidationError:
        cause = "it is neither a folder nor a name on the Hugging Face Hub"
    except errors.RepositoryNotFoundError:
        cause = (
            "it is no folder, and the Hugging Face Hub does not have it or needs HF_TOKEN for it"
        )
    except errors.LocalEntryNotFoundError:
        cause = "it is no folder, it is not downloaded, and the Hugging Face Hub does not serve it"
    except errors.RemoteEntryNotFoundError:
        return refuse_gguf_repository(name)
    except OSError:
        return None
    raise StartupError(
        f"There is no model at {name!r}: {cause}. Name a folder with a config.json, or a model "
        "such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def dtype_of(config: VllmConfig) -> torch.dtype:
    """Return the model's dtype, as vLLM has resolved it from `--dtype`."""
    dtype = config.model_config.dtype
    assert isinstance(dtype, torch.dtype), "vLLM resolves the name"
    return dtype


def layer_index_of(tensor: str) -> int | None:
    """Return N for a checkpoint tensor named `model.layers.N.*`, or None for any other."""
    match = re.match(r"model\.layers\.(\d+)\.", tensor)
    return int(match[1]) if match else None


def is_mtp_weight(model: ModelConfig, tensor: str) -> bool:
    """Return whether a checkpoint tensor belongs to an MTP layer.

    DeepSeek V3 and similar models store their MTP layers after the last decoder layer.
    """
    config, layer = model.hf_text_config, layer_index_of(tensor)
    has_mtp = getattr(config, "num_nextn_predict_layers", 0)
    return bool(has_mtp and layer and layer >= config.num_hidden_layers)


def check_model_fits(config: VllmConfig, device: Device) -> None:
    """Raise `StartupError` if the weights and one full-length request's KV cache cannot fit.

    This uses lower bounds, so that it needs no download. The worker checks the exact sizes later.
    """
    memory, model = device.memory.info(), config.model_config
    has_paged_kv_cache = not (
        model.is_attention_free
        or model.attn_type == "encoder_only"
        or hasattr(model.hf_text_config, "index_topk")
    )
    if has_paged_kv_cache:
        device.kv_cache.page_size_bytes(
            typical_block_shape(config, config.cache_config.cache_dtype)
        )
    sizes, world_size = min_weight_sizes(config, dtype_of(config)), layout_of(config).world_size
    weight_bytes = sizes.packed // world_size
    require_address_space(sizes.in_float // world_size, sizes.largest_file, Host().address_space())
    require_memory_for_weights(weight_bytes, memory)
    cache, auto_max_model_len = config.cache_config, model.original_max_model_len == -1
    num_kv_heads = model.get_num_kv_heads(config.parallel_config)
    elements_per_token = model.get_head_size() * (1 if model.use_mla else 2 * num_kv_heads)
    # A quantized checkpoint may have the scales that turn on an int8 KV cache.
    maybe_8_bits = cache.cache_dtype in QUANTIZED_KV_CACHES or quant_format_of(model)
    bytes_per_token = elements_per_token * (1 if maybe_8_bits else dtype_of(config).itemsize)
    min_kv_cache = 0
    is_local = model.get_sliding_window() or model.attention_chunk_size
    if has_paged_kv_cache and not (is_local or model.is_hybrid):
        num_layers = model.get_num_layers_by_block_type(config.parallel_config)
        min_kv_cache = num_layers * bytes_per_token * model.max_model_len
    min_kv_cache //= layout_of(config).dcp_size
    kv_cache_bytes(
        memory.after_loading(weight_bytes),
        MemoryDemand(weight_bytes, device.scratch_bytes, min_kv_cache),
        cache.kv_cache_memory_bytes,
        cache.gpu_memory_utilization,
        auto_max_model_len,
    )
