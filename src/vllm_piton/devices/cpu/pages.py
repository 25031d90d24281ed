"""The layouts of a page, as PitonLayout in csrc/piton.h describes them."""

import math

import torch

from vllm_piton.cache.pages import LayerCache, PageShape
from vllm_piton.devices.cpu._native import PANEL
from vllm_piton.devices.cpu.weights import padded
from vllm_piton.errors import StartupError


def _parts(shape: PageShape) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Each takes whole cache lines, so all are aligned."""
    heads, tokens = shape.heads, shape.block_size
    widths = padded(shape.key_width), padded(shape.value_width)
    if not shape.latent and not shape.scaled_by:
        return [(shape.dtype, (heads, tokens // PANEL, width, PANEL)) for width in widths]
    dtype = torch.int8 if shape.scaled_by else shape.dtype
    scales = [(torch.float32, (heads, tokens, 2))] if shape.scaled_by == "token" else []
    return [*((dtype, (heads, tokens, width)) for width in widths), *scales]


def _sizes(shape: PageShape) -> list[int]:
    return [math.prod(sizes) * dtype.itemsize for dtype, sizes in _parts(shape)]


def page_bytes(shape: PageShape) -> int:
    if shape.block_size % PANEL:
        raise StartupError(
            f"--block-size is {shape.block_size}, but this device needs a multiple of {PANEL}. "
            "Change it, or leave it out."
        )
    return sum(_sizes(shape))


def view_pages(memory: torch.Tensor, shape: PageShape) -> LayerCache:
    parts = zip(
        memory[:, : page_bytes(shape)].split(_sizes(shape), dim=1), _parts(shape), strict=True
    )
    return LayerCache(*(part.view(dtype).unflatten(1, sizes) for part, (dtype, sizes) in parts))
