"""Fills the KV cache of an encoder-decoder model's cross-attention layers, once for each request.

That happens before the request's first step. So all steps only read it, and replay the same graph.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.request import Request
from vllm_piton.plugin.attention import kv_cache


class CrossAttentionWriter:
    """Projects an encoder's output to each cross-attention layer's keys and values."""

    def __init__(self, config: VllmConfig, model: Any, kv_cache_config: KVCacheConfig) -> None:
        group_ids = kv_cache.layer_group_ids(config, kv_cache_config)
        names = {layer: name for name, layer in kv_cache.cross_attention_layers(config).items()}
        self._groups = kv_cache_config.kv_cache_groups
        # Each module that holds a cross-attention layer and its `kv_proj`, with its KV cache group.
        self._modules = [
            (module, group_ids[names[module.attn]])
            for module in model.modules()
            if getattr(module, "attn", None) in names
        ]

    def write(self, request: Request, encoder_output: Tensor) -> None:
        """Cache the keys and values for `encoder_output` [num_frames, hidden_size]."""
        frames = torch.arange(len(encoder_output))
        for module, group_id in self._modules:
            size, impl = self._groups[group_id].block_size, module.attn.impl
            slots = torch.tensor(request.block_ids[group_id])[frames // size] * size + frames % size
            projected = module.kv_proj(encoder_output)[0]
            key, value = projected.unflatten(1, (-1, impl.head_size)).chunk(2, dim=1)
            arguments: Any = key, value, *impl.cache, slots.to(key.device)
            ops.write_kv_cache(*arguments)
