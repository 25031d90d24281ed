"""How a device quantizes weights at load time, and packs them into its GEMM's layout."""

from collections.abc import Hashable, Iterable
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import torch

from vllm_piton.ops import PackedWeight
from vllm_piton.quant.matrix import Matrix
from vllm_piton.quant.online import Quantizer, WeightSite


class WeightRole(Enum):
    """The operators that will read a weight."""

    LINEAR = auto()
    MOE_ROUTER = auto()  # Its logits select experts, so they are computed in float32.
    TIED_EMBEDDING = auto()  # An lm_head that `ops.embedding` reads too.
    EMBEDDING = auto()  # Only `ops.embedding` reads it.
    EXPERTS = auto()  # [num_experts, N, K]
    PER_HEAD = auto()  # [num_heads, N, K], for MLA's projections.


class WeightUsage(NamedTuple):
    """What a weight is packed for."""

    dtype: torch.dtype  # Of the GEMM's input.
    role: WeightRole = WeightRole.LINEAR
    # True if EPLB or layer sharding will send the packed bytes to other ranks. The layout may then
    # depend only on the weight's format, and not on its values.
    movable: bool = False


class Extent(NamedTuple):
    """The bytes of a file that hold one tensor of a packed weight."""

    start: int
    end: int
    # The first size of the tensor's shape, and the weight's N.
    length: int
    out_features: int


class WeightFiles(Protocol):
    """How a device whose memory is the host's takes its packed weights from the weight cache."""

    # The number of threads that may read and hash files.
    num_threads: int
    # The layout of the packed weights in a few words, for `piton cache`.
    label: str
    # The native code that packs and reads the weights.
    library: Path

    def layout(self) -> str:
        """Return what, beside the code, decides whether another process's weights suit this one."""

    def map(self, file: BinaryIO, key: str) -> torch.Tensor | None:
        """Return a file's bytes in pages that processes share, or None if those would be slower."""

    def read(self, file: BinaryIO, extents: Iterable[Extent] = ()) -> torch.Tensor:
        """Return a private copy of a file's bytes, with `extents` placed as packing places them."""

    def note_packed_freed(self) -> None:
        """Note that the weights packed so far will be freed, and so pack no more beside them."""


class DeviceWeights(Protocol):
    """The weight formats of one device: `Device.weights`."""

    # Whether `pack` takes `QuantizedMatrix.unread` weights from their file with no copy.
    packs_unread_weights: bool

    @property
    def files(self) -> WeightFiles | None:
        """The device's side of the weight cache, or None if its packed weights cannot be cached."""

    def quantizer(self, method: str, role: WeightRole, site: WeightSite) -> Quantizer | None:
        """Return the quantizer for a `method` of `--quantization`, or None to keep the float."""

    def pack(self, matrix: Matrix, usage: WeightUsage) -> PackedWeight:
        """Pack a host weight [N, K] or [count, N, K] for the kernels. This may destroy `matrix`."""

    def format_key(self, weight: PackedWeight) -> Hashable:
        """Return a value that must be equal on all ranks for them to fuse GEMM and all-reduce."""

    def split_by_expert(self, weight: PackedWeight, num_experts: int) -> list[torch.Tensor]:
        """Return views [num_experts, -1] that cover all of a movable MoE weight, for EPLB."""
