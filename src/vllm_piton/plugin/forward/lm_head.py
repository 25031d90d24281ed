"""The `lm_head` pass: from the hidden states of selected tokens to their logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from vllm_piton.batch.staging_buffer import StagingBuffer, StagingGroup
from vllm_piton.batch.step import HiddenStates
from vllm_piton.devices.interface.device import Device
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.parallel.peers import Peers


class LogitInput(Protocol):
    """One more input of the `lm_head`, with a value for each row of logits: LoRA's slot indices."""

    logit_buffer: StagingBuffer

    @property
    def weights(self) -> list[Tensor]:
        """The other tensors that `compute_logits` reads and that may change between steps."""

    def select_logits(self, token_indices: Sequence[int]) -> None:
        """Write `logit_buffer` for these tokens of the last step."""


class LmHead:
    """Gathers the hidden states of selected tokens and computes their logits, in one graph."""

    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        device: Device,
        max_num_logits: int,
        peers: Peers,
        logit_input: LogitInput | None = None,
    ) -> None:
        """`peers` are the DP ranks that hold the other shards of the `lm_head`, if any do."""
        self._compute_logits, self._device, self._peers = compute_logits, device, peers
        self._max_num_logits = max_num_logits
        self._indices = StagingBuffer(
            "q", max(max_num_logits, MAX_TRACE_TOKENS), device.torch_device
        )
        self._logit_input = logit_input
        self._buffers = [self._indices, *([logit_input.logit_buffer] if logit_input else [])]
        self._staging = StagingGroup(self._buffers, device.copies)
        self._last_indices: Sequence[int] = ()
        # The graph, and the buffer from which it reads hidden states.
        self._captured: tuple[GraphedPass, Tensor] | None = None

    def capture(self, buffer: Tensor) -> GraphedPass:
        """Capture a graph that reads hidden states from `buffer` [max_num_tokens, hidden_size].

        Hidden states that start at the same address need no copy. Any others overwrite `buffer`.
        """
        inputs = [buffer, *(x.tensor for x in self._buffers)]
        inputs += self._logit_input.weights if self._logit_input else ()
        graph = GraphedPass(
            partial(self._run_eager, buffer), inputs, self._max_num_logits, self._device
        )
        self._captured = graph, buffer
        return graph

    def logits(self, hidden_states: HiddenStates) -> Tensor:
        """Return float32 logits [num_selected_tokens, vocab_size], valid until the next call.

        Within a step, `final_logits` must be the last call.
        """
        tensor, indices = hidden_states
        if not self._peers:
            return self._run(tensor, indices)
        count, _ = self._peers.all_reduce_max(len(indices), True)
        return self._run(tensor, [*indices, *[0] * (count - len(indices))])[: len(indices)]

    def final_logits(self, hidden_states: HiddenStates) -> Tensor | None:
        """Return the step's last logits, as `logits` does, or None if no token is selected.

        If DP ranks shard the `lm_head`, keep joining their passes until all have finished.
        """
        tensor, indices = hidden_states
        if not self._peers:
            return self._run(tensor, indices) if indices else None
        result, peers_continue = None, 1
        while peers_continue:
            count, peers_continue = self._peers.all_reduce_max(len(indices), False)
            if count:
                logits = self._run(tensor, [*indices, *[0] * (count - len(indices))])
                # A copy, which outlasts the further passes for the peers.
                result, indices = logits[: len(indices)].clone() if indices else result, ()
        return result

    def select(self, indices: Sequence[int]) -> None:
        """Write the inputs of a pass that computes the logits of the tokens at `indices`."""
        if self._logit_input:
            self._logit_input.select_logits(indices)
        # Decode steps mostly repeat them.
        if self._logit_input or indices != self._last_indices:
            self._indices.write(indices)
            self._staging.upload()
            self._last_indices = list(indices)

    def _run(self, tensor: Tensor, indices: Sequence[int]) -> Tensor:
        self.select(indices)
        count = len(indices)
        if self._captured:
            graph, buffer = self._captured
            if graph.covers(count):
                if tensor.data_ptr() != buffer.data_ptr():
                    buffer[: len(tensor)] = tensor
                return graph(count)
        return self._run_eager(tensor, count)

    def _run_eager(self, tensor: Tensor, count: int) -> Tensor:
        indices = self._indices.tensor[:count]
        return self._compute_logits(torch.embedding(tensor, indices)).float()
