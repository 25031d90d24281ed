"""`ops.ring_shift` through torch.distributed, beside what is computed since `ops.start_ring_shift`."""

from collections.abc import Callable

from torch import Tensor

from vllm_piton import ops

# Takes the arguments of `ops.send_round`, and returns a function that waits for the arrival.
Sender = Callable[[Tensor, Tensor, str], Callable[[], object]]


def send_async(arriving: Tensor, x: Tensor, group: str) -> Callable[[], object]:
    return ops.ring_shift_async(arriving, x, group).wait


class Ring:
    def __init__(self, send: Sender = send_async) -> None:
        self._send = send
        # By group: what arrives, the wait for it, and what must live until it has left.
        self._in_flight: dict[str, tuple[Tensor, Callable[[], object], Tensor]] = {}

    def start_ring_shift(self, x: Tensor, group: str) -> None:
        arriving, leaving = x.new_empty(x.shape), x.contiguous()
        self._in_flight[group] = arriving, self._send(arriving, leaving, group), leaving

    def ring_shift(self, x: Tensor, group: str) -> Tensor:
        if group not in self._in_flight:
            self.start_ring_shift(x, group)
        arriving, wait, _leaving = self._in_flight.pop(group)
        wait()
        return arriving
