"""What a layer of DeepSeek V4 needs to know of its configuration."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding
from vllm.config import VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.attention.dsa import turned
from vllm_piton.plugin.attention.kv_cache import max_seq_len

_INDEXED = "compressed_sparse_attention"
# In tokens. With the published sizes, the blocks of all four kinds of cache are then about alike.
_BLOCK, _WINDOWS_IN_BLOCK = 256, 8


class Rotation(nn.Module):
    """It turns the last pairs of each head."""

    def __init__(self, stock: Any, kind: str, positions: int) -> None:
        super().__init__()
        angles = torch.arange(positions).float()[:, None] * getattr(stock, f"{kind}_inv_freq")
        scale, dtype = getattr(stock, f"{kind}_attention_scaling"), torch.get_default_dtype()
        self._tables = [
            (torch.cat((angles.cos(), way * angles.sin()), dim=1) * scale).to(dtype)
            for way in (1, -1)
        ]

    def forward(self, x: Tensor, positions: Tensor, back: bool = False) -> Tensor:
        """In place."""
        table = self._tables[back]
        last = x[..., -table.shape[1] :]
        last.copy_(turned(last, positions, table, True))
        return x


class Sizes:
    def __init__(self, engine: VllmConfig, model: Any) -> None:
        self.engine, self.model, cache = engine, model, engine.cache_config
        ratios = model.compress_rates.values()
        if any(ratio & (ratio - 1) for ratio in ratios):
            raise StartupError(f"Piton compresses by powers of two, not by {list(ratios)}.")
        asked = cache.block_size if cache.user_specified_block_size else _BLOCK
        self.block_size = asked + -asked % max(*ratios, 2 * _WINDOWS_IN_BLOCK)
        self.window_block_size = self.block_size // _WINDOWS_IN_BLOCK

    def ratio(self, layer: int) -> int:
        """0 for a layer that has only its window, as the draft layers do."""
        kinds = self.model.layer_types
        return self.model.compress_rates.get(kinds[layer], 0) if layer < len(kinds) else 0

    def is_indexed(self, layer: int) -> bool:
        return self.model.layer_types[layer : layer + 1] == [_INDEXED]

    def is_hashed(self, layer: int) -> bool:
        return self.model.mlp_layer_types[layer : layer + 1] == ["hash_moe"]

    @cached_property
    def rotations(self) -> dict[str, Rotation]:
        stock, positions = DeepseekV4RotaryEmbedding(self.model), max_seq_len(self.engine)
        return {kind: Rotation(stock, kind, positions) for kind in ("main", "compress")}
