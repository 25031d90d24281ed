"""A cache whose entries are picked: how they lie, and how they are written and gathered.

Its pages may lie apart, among those of other layers. torch_npu would copy such a view whole before
it indexed it, so entries are addressed as rows of all the memory between the first page and the
last.

In int8, the layouts are those of the vendor's operators. Keys alone have float16 scales beside
them. A latent is followed in its row by its unrounded rotary part, and a float32 scale for each 128
codes.
"""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.gemm import to_int8
from vllm_piton.kv_cache.spec import KVBlockShape

_TILE = 128


def entry_layout(shape: KVBlockShape) -> list[tuple[torch.dtype, int]]:
    """The type and the width of an entry in each view."""
    key, value = shape.head_size, shape.head_size_v
    if not shape.scaled_by:
        return [(shape.dtype, key), (shape.dtype, value)]
    if not value:
        return [(torch.int8, key), (torch.int8, 0), (torch.float16, 1)]
    return [(torch.int8, key + 2 * value + 4 * -(-key // _TILE)), (torch.int8, 0)]


def _rows_at(view: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the memory that a view spans, and the numbers of these entries among them."""
    width = view.shape[-1]
    apart = view.stride(0) // width
    rows = view.as_strided(((len(view) - 1) * apart + view.shape[1], width), (width, 1))
    return rows, blocks.long() * apart + offsets


def as_contiguous_blocks(view: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous pages, among which are the view's, and the table for those."""
    if (apart := view.stride(0) // view[0].numel()) == 1:
        return view, table
    shape = (len(view) - 1) * apart + 1, *view.shape[1:]
    return view.as_strided(shape, (view[0].numel(), *view.stride()[1:])), table * apart


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes, and a scale for each row."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return to_int8(x, scales.masked_fill(scales == 0, 1), scales.new_zeros(())), scales


class DsaCache(NamedTuple):
    keys: Tensor
    values: Tensor | None
    scales: Tensor | None

    @property
    def is_int8(self) -> bool:
        return self.keys.dtype == torch.int8

    def write(
        self, slots: Tensor, key: Tensor, value: Tensor | None, scales: Tensor | None = None
    ) -> None:
        """All are [rows, width]. With `scales`, the keys are codes already."""
        if self.is_int8 and scales is None:
            key, scales = quantize_per_token(key)
        if scales is not None and value is not None:
            tiled = scales.repeat(1, -(-key.shape[1] // _TILE))
            key = torch.cat([x.contiguous().view(torch.int8) for x in (key, value, tiled)], dim=1)
        # The operator takes no negative slot. Slot 0 is in the null block, which no request owns.
        slots, size = slots.clamp(min=0), self.keys.shape[1]
        for view, own in zip(self, (key, value, scales), strict=True):
            if view is not None and own is not None:
                rows, places = _rows_at(view, slots // size, slots % size)
                torch_npu.npu_scatter_nd_update_(
                    rows, places[:, None], own.to(rows.dtype).contiguous()
                )

    def read_raw(
        self, blocks: Tensor, offsets: Tensor, widths: tuple[int, int], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The keys as they lie, the values, and any scales of the keys."""

        def picked(view: Tensor) -> Tensor:
            rows, places = _rows_at(view, blocks, offsets)
            return rows.index_select(0, places.flatten()).view(*places.shape, -1)

        keys, (key, value) = picked(self.keys), widths
        if self.is_int8 and value:
            values, scales = keys[..., key : key + 2 * value], keys[..., -4:]
            return (
                keys[..., :key],
                values.contiguous().view(dtype),
                scales.contiguous().view(torch.float32),
            )
        values = keys[..., :0].to(dtype) if self.values is None else picked(self.values)
        return keys, values, None if self.scales is None else picked(self.scales).float()

    def read(
        self, table: Tensor, entries: Tensor, widths: tuple[int, int], dtype: torch.dtype
    ) -> Tensor:
        """For each row its `entries`, in float32, with each key followed by its value."""
        size = self.keys.shape[1]
        blocks = table.gather(1, (entries // size).clamp(0, table.shape[1] - 1).long())
        keys, values, scales = self.read_raw(blocks, entries.clamp(min=0) % size, widths, dtype)
        keys = keys.float() if scales is None else keys * scales
        return torch.cat((keys, values.float()), dim=-1) if widths[1] else keys
