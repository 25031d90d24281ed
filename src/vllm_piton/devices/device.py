"""The one interface between Piton and the hardware."""

from typing import Protocol

import torch

from vllm_piton.cache.budget import Memory
from vllm_piton.cache.pages import LayerCache, PageShape
from vllm_piton.graph.plan import Plan
from vllm_piton.graph.replay import Replay
from vllm_piton.ops import Kernels
from vllm_piton.quant.matrix import Matrix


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

    def pack_weight(self, matrix: Matrix) -> list[torch.Tensor]:
        """A matrix or a stack of them, as the operators take it. Its own content may be lost."""

    def replay_of(self, plan: Plan) -> Replay: ...

    def page_bytes(self, shape: PageShape) -> int: ...

    def view_pages(self, memory: torch.Tensor, shape: PageShape) -> LayerCache:
        """Lays one layer's cache out in `memory`, which is bytes [blocks, page_bytes or more]."""
