"""The KV cache layout for DSA on Ascend, with scatter and gather of single entries.

A layer's blocks may be strided, with other layers' blocks between them. torch_npu would copy such a
view whole before indexing it, so entries are addressed as rows of one matrix that spans all memory
from the first block to the last.

The int8 layouts are those of the vendor's operators. Indexer keys have a separate tensor of float16
scales. An MLA latent is followed in its row by its unquantized RoPE part, and then by one float32
scale per 128 elements.
"""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.elementwise import floor_divide
from vllm_piton.devices.ascend.gemm import to_int8
from vllm_piton.devices.ascend.kv_sizes import SCALE_TILE
from vllm_piton.devices.ascend.per_step import PerStep
from vllm_piton.devices.ascend.write_kv_cache import valid_slots


def _as_rows(view: Tensor) -> tuple[Tensor, int]:
    """Return the memory that `view` spans as a matrix of entries, and the rows of a block."""
    entry_size = view.shape[-1]
    block_stride = view.stride(0) // entry_size
    shape = (len(view) - 1) * block_stride + view.shape[1], entry_size
    return view.as_strided(shape, (entry_size, 1)), block_stride


def _rows_of_slots(slots: Tensor, block_size: int, block_stride: int) -> Tensor:
    # The operator rejects negative slots.
    slots = valid_slots(slots)[:, None]
    if block_stride == block_size:
        return slots
    return floor_divide(slots, block_size).long() * block_stride + slots % block_size


def as_contiguous_blocks(view: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor]:
    """Return a contiguous tensor that contains the blocks of `view`, and a block table for it."""
    if (block_stride := view.stride(0) // view[0].numel()) == 1:
        return view, block_table
    shape = (len(view) - 1) * block_stride + 1, *view.shape[1:]
    return view.as_strided(shape, (view[0].numel(), *view.stride()[1:])), block_table * block_stride


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize the last dimension to symmetric int8. Return the result and scales [..., 1]."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return to_int8(x, scales.masked_fill(scales == 0, 1), scales.new_zeros(())), scales


class DsaCache(NamedTuple):
    """One DSA layer's KV cache. Each view is [num_blocks, block_size, 1, entry_size]."""

    keys: Tensor
    values: Tensor | None
    scales: Tensor | None

    @property
    def is_int8(self) -> bool:
        """Whether the keys are quantized."""
        return self.keys.dtype == torch.int8

    def write(
        self,
        slots: Tensor,
        key: Tensor,
        value: Tensor | None,
        scales: Tensor | None = None,
        *,
        per_step: PerStep,
    ) -> None:
        """Scatter entries [num_tokens, size] to `slots`. With `scales`, `key` is already int8."""
        if self.is_int8 and scales is None:
            key, scales = quantize_per_token(key)
        if scales is not None and value is not None:
            tiled = scales.repeat(1, -(-key.shape[1] // SCALE_TILE))
            key = torch.cat([x.contiguous().view(torch.int8) for x in (key, value, tiled)], dim=1)
        for view, update in zip(self, (key, value, scales), strict=True):
            if view is not None and update is not None:
                rows, block_stride = _as_rows(view)
                row_indices = per_step(_rows_of_slots, slots, view.shape[1], block_stride)
                torch_npu.npu_scatter_nd_update_(
                    rows, row_indices, update.to(rows.dtype).contiguous()
                )

    def read_raw(
        self, block_ids: Tensor, offsets: Tensor, head_sizes: tuple[int, int], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Gather entries without dequantizing. Return keys, values, and key scales or None."""

        def gather(view: Tensor) -> Tensor:
            rows, block_stride = _as_rows(view)
            row_indices = block_ids.long() * block_stride + offsets
            return rows.index_select(0, row_indices.flatten()).view(*row_indices.shape, -1)

        keys, (key_size, value_size) = gather(self.keys), head_sizes
        if self.is_int8 and value_size:
            values, scales = keys[..., key_size : key_size + 2 * value_size], keys[..., -4:]
            return (
                keys[..., :key_size],
                values.contiguous().view(dtype),
                scales.contiguous().view(torch.float32),
            )
        values = keys[..., :0].to(dtype) if self.values is None else gather(self.values)
        return keys, values, None if self.scales is None else gather(self.scales).float()

    def read(
        self, block_table: Tensor, entries: Tensor, head_sizes: tuple[int, int], dtype: torch.dtype
    ) -> Tensor:
        """Gather and dequantize `entries` [num_tokens, n], using each token's block table.

        Returns float32 [num_tokens, n, sum(head_sizes)], with each key followed by its value.
        """
        block_size = self.keys.shape[1]
        block_ids = block_table.gather(
            1, floor_divide(entries, block_size).clamp(0, block_table.shape[1] - 1).long()
        )
        keys, values, scales = self.read_raw(
            block_ids, entries.clamp(min=0) % block_size, head_sizes, dtype
        )
        keys = keys.float() if scales is None else keys * scales
        return torch.cat((keys, values.float()), dim=-1) if head_sizes[1] else keys
