"""Request boundaries and token order for SSM and encoder layers, which need whole sequences.

Under prefill context parallelism (PCP) every rank gathers all tokens, runs such a layer in full,
and keeps its own tokens of the output.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.parallel.group import Group


class TokenOrder(NamedTuple):
    """Converts between this PCP rank's tokens and all tokens of a step, request by request."""

    # The index of each request's first token, on the host. Each padding token counts as a request.
    query_start_loc: Tensor
    pcp_group: Group
    # For each token in step order, its index in the all-gather's result.
    gathered_indices: Tensor
    # For each token of this rank, its index in step order.
    local_indices: Tensor

    def gather(self, x: Tensor) -> Tensor:
        """All-gather `x` [num_tokens, ...] to [num_tokens * pcp_size, ...], in step order."""
        if self.pcp_group.size == 1:
            return x
        gathered = self.pcp_group.all_gather_tokens(x.flatten(1))
        return torch.embedding(gathered, self.gathered_indices).unflatten(1, x.shape[1:])

    def select_local(self, x: Tensor) -> Tensor:
        """Select this rank's tokens from `x` [num_tokens * pcp_size, ...], undoing `gather`."""
        if self.pcp_group.size == 1:
            return x
        return torch.embedding(x.flatten(1), self.local_indices).unflatten(1, x.shape[1:])


class TokenOrderBuilder:
    """Builds a step's `TokenOrder`."""

    def __init__(self, limits: BufferLimits, pcp_group: Group) -> None:
        self._pcp_group, max_gathered = pcp_group, limits.max_num_tokens * pcp_group.size
        self._query_start_loc = StagingBuffer("i", max_gathered + 1)
        self._gathered_indices = StagingBuffer("q", max_gathered, limits.device)
        self._local_indices = StagingBuffer("q", limits.max_num_tokens, limits.device)

    def fill(self, layout: TokenLayout) -> None:
        """Write the request boundaries and, with PCP, the indices that reorder the tokens."""
        num_actual = layout.step.num_tokens
        num_padded = layout.num_padded_tokens * layout.pcp_group.size
        starts = (span.first_index for span in layout.step.spans)
        self._query_start_loc.write([*starts, *range(num_actual, num_padded + 1)])
        if layout.pcp_group.size > 1:
            padding = [0] * (num_padded - num_actual)
            self._gathered_indices.write([*layout.gathered_indices[:num_actual], *padding])
            self._local_indices.write(layout.to_local(range(num_actual), 0))

    def view(self, num_tokens: int) -> TokenOrder:
        """Return views of the buffers, for a step of `num_tokens` padded tokens on this rank."""
        return TokenOrder(
            self._query_start_loc.tensor,
            self._pcp_group,
            self._gathered_indices.tensor[: num_tokens * self._pcp_group.size],
            self._local_indices.tensor[:num_tokens],
        )

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        buffers = self._query_start_loc, self._gathered_indices, self._local_indices
        return list(buffers)
