"""The transfer of ring attention (PCP) over torch.distributed, overlapped with compute."""

from collections.abc import Callable

from torch import Tensor

from vllm_piton import ops

# Takes the arguments of `ops.ring_shift_async`, and returns a function that waits for the receive.
Sender = Callable[[Tensor, Tensor, str], Callable[[], object]]


def send_async(received: Tensor, x: Tensor, group: str) -> Callable[[], object]:
    """Start a ring shift as an asynchronous collective, and return its wait function."""
    return ops.ring_shift_async(received, x, group).wait


class Ring:
    """Implements `ops.start_ring_shift` and `ops.ring_shift`, with one transfer per group."""

    def __init__(self, send: Sender = send_async) -> None:
        self._send = send
        # Per group: the receive buffer, its wait function, and the send buffer to keep alive.
        self._in_flight: dict[str, tuple[Tensor, Callable[[], object], Tensor]] = {}

    def start_ring_shift(self, x: Tensor, group: str) -> None:
        """Start sending `x` to the next rank and receiving from the previous one."""
        received, outgoing = x.new_empty(x.shape), x.contiguous()
        self._in_flight[group] = received, self._send(received, outgoing, group), outgoing

    def ring_shift(self, x: Tensor, group: str) -> Tensor:
        """Return the previous rank's `x`, starting the transfer if it is not in flight yet."""
        if group not in self._in_flight:
            self.start_ring_shift(x, group)
        received, wait, _outgoing = self._in_flight.pop(group)
        wait()
        return received
