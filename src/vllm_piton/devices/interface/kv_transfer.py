"""How a device copies tokens between its KV cache and the host, for P/D disaggregation.

A read and a write each have two halves. One touches the KV cache, on the step thread, in order with
the steps. The other waits for copies and rearranges host bytes. If `Device.copies` is asynchronous,
that half may run on any thread that has called `attach_thread`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache

# Waits for a read, and returns its tensors on the host. On a synchronous device they may be views
# of the KV cache, so call it and copy them before the next write.
PendingRead = Callable[[], Sequence[Tensor]]
# Waits until the device no longer needs a write's host memory.
PendingWrite = Callable[[], None]
# Launches a write, on the step thread. All that is launched afterwards sees it.
StagedWrite = Callable[[], PendingWrite]


class StateUpdate(NamedTuple):
    """New `values`, on the host, for a flat `view` of an SSM state."""

    view: Tensor
    values: Tensor
    # Which elements to write. None for all.
    mask: Tensor | None = None


def no_wait() -> None:
    """The `PendingWrite` of a write that holds no host memory."""


class DeviceKVTransfer(Protocol):
    """What the KV connector needs of one device: `Device.kv_transfer`."""

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: Tensor, heads: slice
    ) -> PendingRead:
        """Start reading the keys, values and any per-token scales in `slots`, in the stored dtype.

        Each result is [num_tokens, num_heads, size], for the KV `heads`. `slots` is on the host.
        """

    def stage_tokens(
        self,
        kv_cache: LayerKVCache,
        shape: KVBlockShape,
        slots: Tensor,
        heads: slice,
        parts: Sequence[Tensor],
    ) -> StagedWrite:
        """Prepare to store `parts`, as `read_tokens` gives them, without quantizing again.

        The other KV heads of `slots` keep their values.
        """

    def read_states(self, views: Sequence[Tensor]) -> PendingRead:
        """Start reading flat views of SSM states."""

    def stage_states(self, updates: Sequence[StateUpdate]) -> StagedWrite:
        """Prepare to write SSM states."""

    def attach_thread(self) -> None:
        """Let the calling thread stage writes, and wait for reads and writes."""

    def allocate_buffer(self, size: int) -> Tensor:
        """Return `size` bytes of host memory that Mooncake's transfer engine can register."""

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        """Set up the environment of Mooncake's engine, and return the name of its protocol.

        `endpoints_folder` is the setting `ascend_local_comm_res_path`.
        """
