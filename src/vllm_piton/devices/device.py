"""The one interface between Piton and the hardware."""

from typing import Protocol

import torch

from vllm_piton.cache.budget import Memory
from vllm_piton.cache.pages import LayerCache, PageShape
from vllm_piton.graph.plan import Plan
from vllm_piton.graph.replay import Replay
from vllm_piton.ops import Kernels


class Device(Protocol):
    torch_device: torch.device
    distributed_backend: str
    # A block's size is a multiple of this many tokens.
    block_multiple: int
    # The most memory that the kernels take for their own use.
    scratch_bytes: int

    @property
    def kernels(self) -> Kernels: ...

    def describe(self) -> dict[str, str]:
        """Facts for people, by name."""

    def advice(self) -> list[str]:
        """What about this machine holds the device back, and how to change it."""

    def claim(self) -> None:
        """Prepares this process to serve on the device."""

    def memory(self) -> Memory: ...

    def allocate(self, size: int) -> torch.Tensor:
        """Zeroed bytes that are taken from the available memory now, not on first use."""

    def pack_weight(self, matrix: torch.Tensor) -> list[torch.Tensor]:
        """A matrix in the form that the linear operators take. Its own content may be lost."""

    def replay_of(self, plan: Plan) -> Replay: ...

    def page_bytes(self, shape: PageShape) -> int: ...

    def view_pages(self, pages: torch.Tensor, shape: PageShape) -> LayerCache:
        """Lays one layer's cache out in `pages`, which are bytes [blocks, page_bytes or more]."""
