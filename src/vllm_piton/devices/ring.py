"""`ops.pass_on` through torch.distributed, beside what is computed since `ops.start_passing`."""

from collections.abc import Callable

from torch import Tensor

from vllm_piton import ops

# Takes the arguments of `ops.send_round`, and returns a function that waits for the arrival.
Sender = Callable[[Tensor, Tensor, str], Callable[[], object]]


def in_the_background(arriving: Tensor, x: Tensor, group: str) -> Callable[[], object]:
    return ops.send_round(arriving, x, group).wait


class Ring:
    def __init__(self, send: Sender = in_the_background) -> None:
        self._send = send
        # By group: what arrives, the wait for it, and what must live until it has left.
        self._underway: dict[str, tuple[Tensor, Callable[[], object], Tensor]] = {}

    def start_passing(self, x: Tensor, group: str) -> None:
        arriving, leaving = x.new_empty(x.shape), x.contiguous()
        self._underway[group] = arriving, self._send(arriving, leaving, group), leaving

    def pass_on(self, x: Tensor, group: str) -> Tensor:
        if group not in self._underway:
            self.start_passing(x, group)
        arriving, wait, _leaving = self._underway.pop(group)
        wait()
        return arriving
