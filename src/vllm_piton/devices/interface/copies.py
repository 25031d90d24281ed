"""How a step's tensors travel between the host and a device, without either waiting."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class InputMemory(NamedTuple):
    """Device memory for a forward pass's inputs."""

    # Each input's bytes, with a storage of its own, by which graph capture tells them apart.
    parts: list[Tensor]
    # Copies host bytes to the start of the memory, in one copy. The caller may reuse them at once.
    upload: Callable[[Tensor], None]


class DeviceCopies(Protocol):
    """The copies of one device: `Device.copies`."""

    # True if operators return before they have run, so that the host can work ahead.
    is_asynchronous: bool

    def allocate_inputs(self, ranges: Sequence[range]) -> InputMemory:
        """Allocate zeroed memory in which each input has one of the ascending byte `ranges`."""

    def upload(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Return host `tensors` on the device, from one copy. The caller may reuse them at once."""

    def download(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Start copying `tensors` to the host. Return a function that waits for the copies.

        Any thread may call that function, any number of times. The caller must not write `tensors`
        afterwards.
        """
