"""The one interface between Piton and the hardware."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed import ProcessGroup

from vllm_piton.graph.ir import Graph
from vllm_piton.graph.replay import Replay
from vllm_piton.kv_cache.budget import Memory
from vllm_piton.kv_cache.raw_blocks import CachePool
from vllm_piton.kv_cache.spec import LayerCache, PageShape, Region, Shape, StateShape
from vllm_piton.ops import Kernels
from vllm_piton.quant.matrix import Matrix
from vllm_piton.quant.online import Quantizer


class Role(Enum):
    LINEAR = auto()
    ROUTER = auto()  # Its products choose experts, so they are wanted in float32.
    TIED = auto()  # `ops.embedding` reads it too.
    TABLE = auto()  # Only `ops.embedding` reads it.
    EXPERTS = auto()
    HEADS = auto()  # A stack for `ops.latent_attention` or `ops.linear_by_head`.


class Usage(NamedTuple):
    """What a matrix is packed for."""

    dtype: torch.dtype  # Of its inputs.
    role: Role = Role.LINEAR
    # Whether its bytes will be sent to other ranks. Its form then follows from its format alone.
    movable: bool = False


@dataclass(frozen=True)
class Seat:
    """A worker's place among those that share its host."""

    index: int = 0
    count: int = 1
    local_rank: int = 0
    # The card that its launcher has chosen, by the host's own numbers.
    card: int | None = None


ONLY_SEAT = Seat()


class Mixture(NamedTuple):
    """A model's experts, over the ranks that hold them."""

    ranks: int
    per_rank: int
    top_k: int
    width: int


class Device(Protocol):
    torch_device: torch.device
    # How many of the host's compute a step.
    threads: int
    # Whether its memory and its limits can be asked for before `claim`.
    answers_unclaimed: bool
    # In tokens, if the device wants another than vLLM's.
    default_block_size: int | None
    # The most bytes that one layer's cache can have, if there is a limit.
    largest_layer_cache: int | None
    # Of recurrent states, if they are not kept in the model's type.
    state_dtype: torch.dtype | None

    # Whether states lie in memory of their own, beside that of attention.
    @property
    def keeps_states_apart(self) -> bool: ...

    @property
    def scratch_bytes(self) -> int:
        """The most memory that the kernels take for their own use."""

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that a model can run in, best first."""

    @property
    def kernels(self) -> Kernels: ...

    def describe(self) -> dict[str, str]:
        """Facts for people, by name."""

    def advice(self) -> list[str]:
        """What about this machine holds the device back, and how to change it."""

    def claim(self, seat: Seat = ONLY_SEAT) -> None:
        """Prepares this process to serve on the device."""

    def collective_backend(self, purpose: str) -> tuple[str, Any]:
        """torch.distributed's back end for such a group, and its options."""

    def connect(self, group: ProcessGroup) -> None:
        """Prepares the collectives of a new group. All its ranks call this together."""

    @property
    def spreads_uneven_rows(self) -> bool:
        """Whether `ops.spread_experts` takes a different number from each rank, at no cost."""

    def all_to_all_rows(self, mixture: Mixture) -> range:
        """The row counts of one rank for which `ops.spread_experts` is the better exchange."""

    def why_no_partial_attention(self) -> str | None:
        """None if its attention gives the log-sum-exp, by which parts are merged."""

    def memory(self) -> Memory: ...

    def peak_bytes(self, run: Callable[[int], object], rows: int) -> int:
        """The most memory that the temporaries of `run(rows)` take at one time."""

    def quantizer(self, bits: int, role: Role, is_lm_head: bool) -> Quantizer | None:
        """What quantizes one float matrix as it loads, or None if it stays in float."""

    def pack_weight(self, matrix: Matrix, usage: Usage) -> list[torch.Tensor]:
        """A matrix or a stack on the host, as the operators take it. Its content may be lost."""

    def form_of(self, weight: list[torch.Tensor]) -> Hashable:
        """Ranks can join in a fused collective only if this is the same for their weights."""

    def by_expert(self, weight: list[torch.Tensor], count: int) -> list[torch.Tensor]:
        """Views of all that a movable stack holds for each of its `count` matrices, in rows."""

    def graph_sizes(self, most_rows: int) -> list[int]:
        """The row counts to offer `Replay.specialize`, if steps mostly have up to `most_rows`."""

    def replay_of(self, graph: Graph, capacity: int) -> Replay: ...

    def page_bytes(self, shape: Shape) -> int:
        """Of one block. Raises StartupError if the device has no such page."""

    def page_alignment(self, shape: Shape) -> int:
        """What must divide the distance between its blocks, if other layers' pages lie between."""

    def page_tokens(self, shape: PageShape) -> int:
        """Attention may take a long block as several pages, of so many tokens."""

    def holds_state(self, page: PageShape, state: StateShape) -> bool:
        """Whether a block of that attention layer can hold such a state instead."""

    def allocate_cache(self, size: int, blocks: int, regions: Mapping[str, Region]) -> CachePool:
        """Zeroed, and taken from the available memory now, not on first use."""

    def why_no_sleep(self) -> str | None: ...

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        """Gives their memory back. The result takes it again, with zeros in it.

        With a `folder`, their content is kept: there, if the host has no other memory for it. Views
        of them hold, but what `Replay.specialize` has prepared does not.
        """

    def read_tokens(
        self, cache: LayerCache, shape: PageShape, slots: torch.Tensor
    ) -> list[torch.Tensor]:
        """The keys, the values and any token scales in these slots, as they are stored.

        Each is [tokens, heads, width], on the host like `slots`.
        """

    def write_tokens(
        self,
        cache: LayerCache,
        shape: PageShape,
        slots: torch.Tensor,
        parts: Sequence[torch.Tensor],
    ) -> None:
        """The reverse of `read_tokens`."""

    def transfer_buffer(self, size: int) -> torch.Tensor:
        """Bytes of the host's memory that Mooncake's engine can register."""

    def mooncake_protocol(self, endpoints: str | None) -> str:
        """Prepares for that engine. `endpoints` is the setting `ascend_local_comm_res_path`."""
