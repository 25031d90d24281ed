"""Replacements for the layers of vision models. Importing this module registers them."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mm_encoder_attention
from vllm.model_executor.layers.rotary_embedding import mrope

from vllm_piton import ops
from vllm_piton.plugin.layers.basic import rotary
from vllm_piton.plugin.layers.step_context import forward_pass_scratch

TOKEN_INDICES = "row numbers"


@mm_encoder_attention.MMEncoderAttention.register_oot
class MMEncoderAttention(mm_encoder_attention.MMEncoderAttention):
    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        """All are [images, patches, ...]. `cu_seqlens` cut the patches of a single one."""
        (images, patches), width = query.shape[:2], self.head_size
        if key.shape[1] != patches:
            return self.forward_native(query, key, value, cu_seqlens)
        starts = torch.arange(images + 1) * patches if cu_seqlens is None else cu_seqlens.cpu()
        heads = (x.reshape(images * patches, -1, width) for x in (query, key, value))
        queries, keys, values = (x if x.stride(-1) == 1 else x.contiguous() for x in heads)
        out = queries.new_empty(queries.shape)
        ops.dense_attention(out, queries, keys, values, starts.int(), self.scale, 0)
        return out.view(query.shape)


@mrope.MRotaryEmbedding.register_oot
class MRotaryEmbedding(mrope.MRotaryEmbedding):
    """Each pair turns by the position on its own axis. So each row gets its own angles."""

    def __init__(
        self, head_size: int, rotary_dim: int, max_position_embeddings: int, *args: Any, **more: Any
    ) -> None:
        self._trained_len = max_position_embeddings
        super().__init__(head_size, rotary_dim, max_position_embeddings, *args, **more)

    def _compute_inv_freq(self, base: float) -> Tensor:
        """YaRN's ramp goes by the trained length. vLLM takes its table's, which is 4 times that."""
        trained = copy(self)
        trained.max_position_embeddings = self._trained_len
        return mrope.MRotaryEmbedding._compute_inv_freq(trained, base)

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        table = self._match_cos_sin_cache_dtype(query)
        if positions.dim() == 2:
            shared = forward_pass_scratch()
            if self not in shared:
                shared[self] = self._angles(table, positions)
            table, positions = shared[self], shared[TOKEN_INDICES]
        return rotary(positions, query, key, self.head_size, table, self.is_neox_style)

    def _angles(self, table: Tensor, positions: Tensor) -> Tensor:
        counts = self.mrope_section
        assert counts
        axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
        if self.mrope_interleaved:
            turns = (divmod(pair, len(counts)) for pair in range(len(axes)))
            axes = [axis if turn < counts[axis] else 0 for turn, axis in turns]
        masks = table.new_tensor([[own == axis for own in axes * 2] for axis in range(len(counts))])
        first, *rest = (torch.embedding(table, positions[axis]) * x for axis, x in enumerate(masks))
        return sum(rest, first)
