"""How a device sets up process groups, and when it prefers all-to-all for expert parallelism."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch.distributed import ProcessGroup

from vllm_piton.ops import PackedWeight


class MoEShape(NamedTuple):
    """The sizes of an MoE layer under expert parallelism."""

    ep_size: int
    num_local_experts: int
    top_k: int
    hidden_size: int


class DeviceCollectives(Protocol):
    """The communication between the ranks of one kind of device: `Device.collectives`."""

    # True if the MoE all-to-all takes a different number of tokens from each rank at no cost.
    supports_uneven_tokens: bool

    def backend(self, purpose: str) -> tuple[str, Any]:
        """Return torch.distributed's back end and options for a group, such as "tensor"."""

    def connect(self, group: ProcessGroup) -> None:
        """Prepare the collectives of a new group. All ranks of the group call this together."""

    def all_to_all_token_range(self, moe: MoEShape) -> range:
        """Return the token counts of one rank for which all-to-all beats all-gather in an MoE."""

    def can_fuse_all_to_all(self, moe: MoEShape, weights: Sequence[PackedWeight]) -> bool:
        """Return whether `ops.moe_all_gather` has a use for a `fused_group` with these experts."""

    def all_to_all_bytes(self, moe: MoEShape, num_tokens: int) -> int:
        """Return what an all-to-all of `num_tokens` per rank takes beyond a lone rank's profile."""
