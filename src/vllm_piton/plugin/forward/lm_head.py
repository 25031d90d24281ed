"""The pass from some of a step's hidden states to their logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.devices.interface.device import Device
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.parallel.peers import Peers


class LmHead:
    hidden: Tensor
    # Where each of the step's rows lies in it.
    places: Sequence[int] = range(1)

    def __init__(
        self, compute: Callable[[Tensor], Tensor], device: Device, capacity: int, peers: Peers
    ) -> None:
        """`peers` hold the rest of its matrix, and have steps of their own."""
        self._compute, self._device, self._capacity, self._peers = compute, device, capacity, peers
        self._chosen = StagingBuffer("q", max(capacity, MAX_TRACE_TOKENS), device.torch_device)
        self.graph: GraphedPass | None = None

    def capture(self, hidden: Tensor) -> GraphedPass:
        """From here on, it reads the hidden states in this place."""
        self.hidden, inputs = hidden, [hidden, self._chosen.tensor]
        self.graph = GraphedPass(self._eager, inputs, self._capacity, self._device)
        return self.graph

    def logits(self, rows: Sequence[int]) -> Tensor:
        """Valid until the next call."""
        if not self._peers:
            return self._of(rows)
        count, _ = self._peers.all_reduce_max(len(rows), True)
        return self._of([*rows, *[0] * (count - len(rows))])[: len(rows)]

    def last_logits(self, rows: Sequence[int]) -> Tensor | None:
        """Ends a step: stays until its peers need this rank's part of the matrix no more."""
        if not self._peers:
            return self._of(rows) if rows else None
        own, others_go_on = None, 1
        while others_go_on:
            count, others_go_on = self._peers.all_reduce_max(len(rows), False)
            if count:
                logits = self._of([*rows, *[0] * (count - len(rows))])
                # A copy, which outlasts the calls for the peers.
                own, rows = logits[: len(rows)].clone() if rows else own, ()
        return own

    def _of(self, rows: Sequence[int]) -> Tensor:
        self._chosen.write([self.places[row] for row in rows])
        self._chosen.copy_to_device(count := len(rows))
        return self.graph(count) if self.graph and self.graph.covers(count) else self._eager(count)

    def _eager(self, rows: int) -> Tensor:
        chosen = self._chosen.tensor[:rows]
        return self._compute(torch.embedding(self.hidden, chosen)).float()
