"""Extends the cos/sin tables of vLLM's RoPE layers to every position that an engine serves."""

from copy import copy
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding


def extend_rope_tables(model: nn.Module, max_len: int) -> None:
    """Grow each RoPE layer's `cos_sin_cache` to at least `max_len` positions.

    vLLM sizes the table by `max_position_embeddings`, which `--max-model-len` may exceed.
    """
    for layer in model.modules():
        if isinstance(layer, RotaryEmbeddingBase) and hasattr(layer, "cos_sin_cache"):
            # A video's M-RoPE positions may run ahead of its tokens.
            needed = max_len * (2 if isinstance(layer, MRotaryEmbedding) else 1)
            if len(layer.cos_sin_cache) < needed and layer.cos_sin_cache.dim() == 2:
                _extend(layer, needed)


def max_mrope_positions(model: nn.Module) -> int | None:
    """Return the number of positions in the model's M-RoPE table, or None without M-RoPE."""
    layers = (module for module in model.modules() if isinstance(module, MRotaryEmbedding))
    return min((len(layer.cos_sin_cache) for layer in layers), default=None)


def _extend(layer: Any, needed: int) -> None:
    """Append positions to a RoPE table. Its rows stay, since all models of a process share it."""
    table, longer = layer.cos_sin_cache, copy(layer)
    # YaRN's frequencies depend on `max_position_embeddings`, so they come from the original.
    vars(longer)["_compute_inv_freq"] = layer._compute_inv_freq
    rows = layer._compute_cos_sin_cache()
    longer.max_position_embeddings = -(-layer.max_position_embeddings * (needed + 1) // len(rows))
    extended = longer._compute_cos_sin_cache()[:needed]
    # A layer that computes its angles in another way keeps its table. If that table is too short,
    # the start-up probe reports it.
    if torch.allclose(extended[: len(rows)], rows, atol=1e-5):
        layer.cos_sin_cache = torch.cat((table, extended[len(table) :].to(table)))
