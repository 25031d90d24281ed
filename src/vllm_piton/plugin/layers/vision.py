"""Vision encoder attention and multimodal RoPE (M-RoPE). Importing this module registers both."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mm_encoder_attention
from vllm.model_executor.layers.rotary_embedding import mrope

from vllm_piton import ops
from vllm_piton.plugin.layers.basic import rotary
from vllm_piton.plugin.layers.step_context import forward_pass_scratch

# The key of `arange(num_tokens)` in `forward_pass_scratch`, which the caller of a model provides.
TOKEN_INDICES = "token indices"


@mm_encoder_attention.MMEncoderAttention.register_oot
class MMEncoderAttention(mm_encoder_attention.MMEncoderAttention):
    """A vision encoder's bidirectional attention, on `ops.dense_attention`."""

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        """Attend within each image. The inputs and the result are [num_images, num_patches, ...].

        With `cu_seqlens` there is one row of patches, and attention stays within its sequences.
        """
        (num_images, num_patches), head_size = query.shape[:2], self.head_size
        if key.shape[1] != num_patches:
            return self.forward_native(query, key, value, cu_seqlens)
        starts = (
            torch.arange(num_images + 1) * num_patches if cu_seqlens is None else cu_seqlens.cpu()
        )
        heads = (x.reshape(num_images * num_patches, -1, head_size) for x in (query, key, value))
        queries, keys, values = (x if x.stride(-1) == 1 else x.contiguous() for x in heads)
        out = queries.new_empty(queries.shape)
        ops.dense_attention(out, queries, keys, values, starts.int(), self.scale, 0)
        return out.view(query.shape)


@mrope.MRotaryEmbedding.register_oot
class MRotaryEmbedding(mrope.MRotaryEmbedding):
    """M-RoPE, where each frequency takes its position from one axis: time, height or width.

    It builds a cos/sin row for each token once per forward pass, and then runs plain RoPE on those.
    """

    def __init__(
        self, head_size: int, rotary_dim: int, max_position_embeddings: int, *args: Any, **more: Any
    ) -> None:
        self._trained_len = max_position_embeddings
        super().__init__(head_size, rotary_dim, max_position_embeddings, *args, **more)

    def _compute_inv_freq(self, base: float) -> Tensor:
        """Base YaRN's ramp on the trained length. vLLM uses its table's, which is 4 times that."""
        trained = copy(self)
        trained.max_position_embeddings = self._trained_len
        return mrope.MRotaryEmbedding._compute_inv_freq(trained, base)

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Apply RoPE for `positions` [num_axes, num_tokens], or [num_tokens] for plain text."""
        table = self._match_cos_sin_cache_dtype(query)
        if positions.dim() == 2:
            scratch = forward_pass_scratch()
            if self not in scratch:
                scratch[self] = self._cos_sin_by_token(table, positions)
            table, positions = scratch[self], scratch[TOKEN_INDICES]
        return rotary(positions, query, key, self.head_size, table, self.is_neox_style)

    def _cos_sin_by_token(self, table: Tensor, positions: Tensor) -> Tensor:
        sections = self.mrope_section
        assert sections
        # The axis of each frequency.
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        if self.mrope_interleaved:
            rounds = (divmod(pair, len(sections)) for pair in range(len(axes)))
            axes = [axis if nth < sections[axis] else 0 for nth, axis in rounds]
        masks = table.new_tensor([[x == axis for x in axes * 2] for axis in range(len(sections))])
        first, *rest = (torch.embedding(table, positions[axis]) * x for axis, x in enumerate(masks))
        return sum(rest, first)
