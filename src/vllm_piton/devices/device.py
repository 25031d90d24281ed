"""The one interface between Piton and the hardware."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch

from vllm_piton.cache.budget import Memory
from vllm_piton.cache.pages import PageShape, Region
from vllm_piton.cache.pool import CachePool
from vllm_piton.graph.ir import Graph
from vllm_piton.graph.replay import Replay
from vllm_piton.ops import Kernels
from vllm_piton.quant.matrix import Matrix


class Role(Enum):
    LINEAR = auto()
    ROUTER = auto()  # Its products choose experts, so they are wanted in float32.
    TIED = auto()  # `ops.embedding` reads it too.
    EXPERTS = auto()
    HEADS = auto()  # A stack for `ops.latent_attention`.


class Usage(NamedTuple):
    """What a matrix is packed for."""

    dtype: torch.dtype  # Of its inputs.
    role: Role = Role.LINEAR


class Device(Protocol):
    torch_device: torch.device
    distributed_backend: str
    # Whether its memory and its limits can be asked for before `claim`.
    answers_unclaimed: bool
    # In tokens, if the device wants another than vLLM's.
    default_block_size: int | None
    # The most bytes that one layer's cache can have, if there is a limit.
    largest_layer_cache: int | None
    # The most memory that the kernels take for their own use.
    scratch_bytes: int

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that a model can run in, best first."""

    @property
    def kernels(self) -> Kernels: ...

    def describe(self) -> dict[str, str]:
        """Facts for people, by name."""

    def advice(self) -> list[str]:
        """What about this machine holds the device back, and how to change it."""

    def claim(self, index: int = 0) -> None:
        """Prepares this process to serve on the device, as that one of this host's workers."""

    def memory(self) -> Memory: ...

    def peak_bytes(self, run: Callable[[int], object], rows: int) -> int:
        """The most memory that the temporaries of `run(rows)` take at one time."""

    def pack_weight(self, matrix: Matrix, usage: Usage) -> list[torch.Tensor]:
        """A matrix or a stack on the host, as the operators take it. Its content may be lost."""

    def graph_sizes(self, most_rows: int) -> list[int]:
        """The row counts to offer `Replay.specialize`, if steps mostly have up to `most_rows`."""

    def replay_of(self, graph: Graph, capacity: int) -> Replay: ...

    def page_bytes(self, shape: PageShape) -> int:
        """Raises StartupError if the device has no such page."""

    def allocate_cache(self, size: int, blocks: int, regions: Mapping[str, Region]) -> CachePool:
        """Zeroed, and taken from the available memory now, not on first use."""
