"""DeepSeek V4's per-layer settings, KV cache block sizes and RoPE tables."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding
from vllm.config import VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.attention.dsa import apply_rope
from vllm_piton.plugin.attention.kv_cache import max_seq_len

_LAYER_TYPE_WITH_INDEXER = "compressed_sparse_attention"
# A compressed cache's block covers this many tokens, and a sliding window's block an eighth of
# that. With the published sizes, the blocks of all four kinds of cache then take similar memory.
_DEFAULT_BLOCK_SIZE, _WINDOW_BLOCKS_PER_BLOCK = 256, 8


class TrailingRope(nn.Module):
    """Interleaved RoPE on the last dimensions of each head, with transformers' frequencies."""

    def __init__(self, hf_rope: Any, kind: str, num_positions: int) -> None:
        super().__init__()
        angles = torch.arange(num_positions).float()[:, None] * getattr(hf_rope, f"{kind}_inv_freq")
        scale, dtype = getattr(hf_rope, f"{kind}_attention_scaling"), torch.get_default_dtype()
        self._tables = [
            (torch.cat((angles.cos(), sign * angles.sin()), dim=1) * scale).to(dtype)
            for sign in (1, -1)
        ]

    def forward(self, x: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
        """Rotate `x` [num_tokens, num_heads, head_size] in place, backwards if `inverse`."""
        table = self._tables[inverse]
        rope_part = x[..., -table.shape[1] :]
        rope_part.copy_(apply_rope(rope_part, positions, table, True))
        return x


class V4Config:
    """The engine's config, the checkpoint's config, and what all layers derive from the two."""

    def __init__(self, vllm_config: VllmConfig, hf_config: Any, num_block_tokens: int = 0) -> None:
        """`num_block_tokens` is the size of a block for DSpark's layers, and 0 for any others."""
        self.num_block_tokens = num_block_tokens
        self.vllm_config, self.hf_config, cache = vllm_config, hf_config, vllm_config.cache_config
        ratios = hf_config.compress_rates.values()
        if any(ratio & (ratio - 1) for ratio in ratios):
            raise StartupError(
                f"Piton's DeepSeek V4 needs compress_rates that are powers of two, but config.json "
                f"has {list(ratios)}. Choose another model."
            )
        requested = cache.block_size if cache.user_specified_block_size else _DEFAULT_BLOCK_SIZE
        self.block_size = requested + -requested % max(*ratios, 2 * _WINDOW_BLOCKS_PER_BLOCK)
        self.window_block_size = self.block_size // _WINDOW_BLOCKS_PER_BLOCK

    def compress_ratio(self, layer: int) -> int:
        """Return a layer's tokens per compressed entry: 0 with only a window, as in MTP layers."""
        types = self.hf_config.layer_types
        return self.hf_config.compress_rates.get(types[layer], 0) if layer < len(types) else 0

    def has_indexer(self, layer: int) -> bool:
        """Return whether a layer attends to only the top-k of its compressed entries."""
        return self.hf_config.layer_types[layer : layer + 1] == [_LAYER_TYPE_WITH_INDEXER]

    def has_hash_routing(self, layer: int) -> bool:
        """Return whether a layer looks up each token's experts in a table, by token id."""
        return self.hf_config.mlp_layer_types[layer : layer + 1] == ["hash_moe"]

    @cached_property
    def ropes(self) -> dict[str, TrailingRope]:
        """The RoPE modules that all layers share: "compress" with a compressor, else "main"."""
        hf_rope, length = DeepseekV4RotaryEmbedding(self.hf_config), max_seq_len(self.vllm_config)
        return {kind: TrailingRope(hf_rope, kind, length) for kind in ("main", "compress")}
