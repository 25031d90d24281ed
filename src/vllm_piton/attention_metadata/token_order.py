"""For layers that need all the rows of a step in their order, though ranks may share them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout, upload
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.parallel.group import Group


class TokenOrder(NamedTuple):
    # Each request's first row, on the host. A row of padding is a request too.
    query_starts: Tensor
    ranks: Group
    # Each row's place among the gathered ones, and which are this rank's own.
    places: Tensor
    own: Tensor

    def whole(self, x: Tensor) -> Tensor:
        """Each rank then runs all of the layer."""
        if self.ranks.size == 1:
            return x
        rows = torch.embedding(self.ranks.all_gather_tokens(x.flatten(1)), self.places)
        return rows.unflatten(1, x.shape[1:])

    def share(self, x: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return x
        return torch.embedding(x.flatten(1), self.own).unflatten(1, x.shape[1:])


class TokenOrderBuilder:
    def __init__(self, room: BufferLimits, ranks: Group) -> None:
        self._ranks, rows = ranks, room.max_num_tokens * ranks.size
        self._starts = StagingBuffer("i", rows + 1)
        self._places = StagingBuffer("q", rows, room.device)
        self._own = StagingBuffer("q", room.max_num_tokens, room.device)

    def fill(self, deal: TokenLayout) -> None:
        real, whole = deal.step.num_tokens, deal.num_padded_tokens * deal.pcp_group.size
        self._starts.write(
            [*(span.first_index for span in deal.step.spans), *range(real, whole + 1)]
        )
        if deal.pcp_group.size > 1:
            upload(self._places, [*deal.gathered_indices[:real], *[0] * (whole - real)])
            upload(self._own, deal.to_local(range(real), 0))

    def view(self, rows: int) -> TokenOrder:
        places = self._places.tensor[: rows * self._ranks.size]
        return TokenOrder(self._starts.tensor, self._ranks, places, self._own.tensor[:rows])

    def tensors(self) -> list[Tensor]:
        return [each.tensor for each in (self._starts, self._places, self._own)]
